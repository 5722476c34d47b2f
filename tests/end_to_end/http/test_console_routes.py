"""What the console's routes do, and for whom, with no browser."""

import httpx2
import pytest

from mcp_server.cli.operator import Operator
from sandbox_core.api.catalog import CONSOLE_PATH, ROUTES
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import CreateService, DestroyMachine
from sandbox_core.api.reports import OPERATORS_TOOLS, VIEWERS_TOOLS
from sandbox_core.api.runs import CreateRun
from sandbox_core.api.saving import Checkpoint
from tests.support.hosted import SMALL, audit, eventually, new_token, refusal, serve, set_policy
from tests.support.world import start_server

pytestmark = pytest.mark.slow

ONE = "/console/machines/one"
ABOUT_A_MACHINE = [r for r in ROUTES if r.path.startswith(CONSOLE_PATH) and r.path_names]


@pytest.fixture
def person(served, acme):
    return served.rest(new_token(served.sandbox, "acme", tools=OPERATORS_TOOLS))


def test_a_pause_holds_against_every_use_and_a_restart_until_it_is_resumed(served, acme):
    sandbox = served.sandbox
    set_policy(sandbox, "acme", more="[ingress]\nallow = true")
    machine = acme.create("one")
    acme.ok("POST", f"{machine}/checkpoints", name="saved")
    acme.run(machine, start_server("127.0.0.1", 8000))
    url = httpx2.URL(acme.ok("POST", f"{machine}/ports", port=8000)["url"])
    job = acme.ok("POST", f"{machine}/exec", command="echo begun; sleep 600", wait_s=0)["job"]
    eventually(lambda: acme.ok("GET", f"{ONE}/jobs/{job}/output")["stdout"] == "begun\n")

    def visit():
        address = url.copy_with(host="127.0.0.1")
        return httpx2.get(address, headers={"Host": url.netloc.decode()}, trust_env=False)

    def assert_it_holds(state):
        for method, path, body in (
            ("POST", "/exec", {"command": "true"}),
            ("GET", f"/jobs/{job}?wait_s=0", None),
            ("POST", f"/jobs/{job}/input?writer=w", None),
            ("GET", "/text?path=.profile", None),
            ("PUT", "/text", {"path": "new", "text": ""}),
            ("POST", "/forks", None),
            ("POST", "/checkpoints/saved/restore", None),
            ("POST", "/suspend", {"hibernate": True}),
            ("DELETE", "", None),
        ):
            answer = acme.request(method, machine + path, json=body)
            assert "A person has paused `one`" in answer.text, path
        assert not visit().is_success
        assert refusal(acme.post(f"{ONE}/resume"))[1] == "not_ready"
        assert acme.ok("GET", machine)["state"] == state

    sandbox.cli("machine", "pause", "one", "--tenant", "acme")
    assert_it_holds("paused")
    assert acme.ok("GET", f"{ONE}/jobs/{job}/output")["stdout"] == "begun\n"
    sandbox.kill_daemon()
    assert_it_holds("paused")
    sandbox.cli("daemon", "stop")
    assert_it_holds("hibernated")

    sandbox.cli("machine", "resume", "one", "--tenant", "acme")
    assert acme.ok("GET", f"{machine}/jobs/{job}?wait_s=0")["status"] == "running"
    acme.ok("POST", f"{machine}/suspend")
    assert visit().text == "hello from one\n"
    for event in ("machine_paused", "machine_resumed"):
        records = eventually(lambda: audit(sandbox, event=event, machine="one"))  # noqa: B023
        assert records[-1]["who"].startswith("cli:")


def test_only_a_caller_of_the_same_rank_or_higher_ends_a_pause(served, acme, person):
    machine = acme.create("one")
    narrow = served.rest(acme.ok("POST", f"{machine}/tokens")["token"])
    job = acme.ok("POST", f"{machine}/exec", command="sleep 600", wait_s=0)["job"]
    for lower, higher in ((narrow, acme), (acme, person)):
        lower.ok("POST", f"{ONE}/pause")
        higher.ok("POST", f"{ONE}/pause")
        for path in ("pause", "resume", f"jobs/{job}/stop"):
            assert refusal(lower.post(f"{ONE}/{path}"))[1] == "not_ready"
        assert higher.ok("POST", f"{ONE}/resume")["state"] == "running"
    person.ok("POST", f"{ONE}/pause")
    person.ok("POST", f"{ONE}/jobs/{job}/stop")
    assert acme.ok("GET", machine)["state"] == "paused"
    person.ok("POST", f"{ONE}/resume")
    assert acme.ok("GET", f"{machine}/jobs/{job}")["status"] == "killed"


@pytest.mark.parametrize("kind", [CreateService, CreateRun])
def test_only_a_console_token_of_its_tenant_reaches_a_service_or_a_run(served, acme, person, kind):
    sandbox, operator = served.sandbox, Operator(served.sandbox.home, "acme")
    own = acme.create("own")
    operator.call(kind(name="one", **SMALL))
    operator.call(Checkpoint(machine="one", name="saved"))
    job = operator.call(Exec(machine="one", command="echo private")).job

    def statuses(client):
        answers = {}
        for route in sorted(
            ABOUT_A_MACHINE, key=lambda r: (r.method == "DELETE", "pause" in r.path)
        ):
            path = route.path.format(machine="one", job=job, name="saved")
            answers[route.request.operation] = client.request(route.method, path).status_code
        return answers

    try:
        narrow = served.rest(acme.ok("POST", f"{own}/tokens")["token"])
        stranger = served.rest(new_token(sandbox, "globex", tools=OPERATORS_TOOLS))
        for client, closed in ((acme, ["one"]), (narrow, []), (stranger, [])):
            assert set(statuses(client).values()) == {404}
            overview = client.ok("GET", "/console/overview")
            assert [each["machine"] for each in overview["closed"]] == closed
            assert "one" not in [each["machine"] for each in overview["machines"]]
        assert refusal(acme.post(f"{own}/tokens", json={"tools": VIEWERS_TOOLS}))[0] == 400

        viewer = served.rest(new_token(sandbox, "acme", tools=VIEWERS_TOOLS))
        allowed = {name for name, status in statuses(viewer).items() if status != 403}
        assert allowed == {"get_timeline", "show_output", "diff_machine"}
        assert viewer.ok("GET", f"{ONE}/jobs/{job}/output")["stdout"] == "private\n"
        for method, path in (("GET", f"{own}/diff"), ("POST", "/mcp"), ("POST", f"{own}/tokens")):
            assert "only for the console" in person.request(method, path).text
        assert set(statuses(person).values()) == {200}
    finally:
        person.delete(ONE)


def test_without_auth_a_run_still_takes_a_console_token(served):
    operator = Operator(served.sandbox.home, "local")
    token = served.sandbox.cli("token", "create", "local", "--console").stdout.strip()
    operator.call(CreateRun(name="one", **SMALL))
    try:
        with serve(served.sandbox, "--no-auth") as server:
            answers = [server.rest(each).get(f"{ONE}/timeline") for each in (None, "wrong", token)]
            assert [each.status_code for each in answers] == [404, 401, 200]
    finally:
        operator.call(DestroyMachine(machine="one"))


def test_a_token_for_a_fork_reads_no_history_of_its_parent(served, acme):
    acme.create("other")
    acme.ok("POST", f"{acme.create('parent')}/forks", name="one")
    ids = {m["machine"]: m["machine_id"] for m in acme.ok("GET", "/console/overview")["machines"]}
    narrow = served.rest(acme.ok("POST", "/v1/machines/one/tokens")["token"])
    asked = ((acme, "parent"), (acme, "other"), (narrow, "parent"))
    answers = [client.get(f"{ONE}/timeline?ancestor={ids[name]}") for client, name in asked]
    assert [each.status_code for each in answers] == [200, 404, 404]
    assert ids["parent"] not in narrow.get("/console/overview").text
