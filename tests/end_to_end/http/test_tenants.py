"""One tenant against another, and a narrowed token against the rest of its own."""

import json

import pytest

from mcp_server.http import transfers
from sandbox_core.api.catalog import HOSTED_TOOLS, ROUTES
from sandbox_core.credentials.logins import SavedLogins
from tests.support.hosted import audit, eventually, new_token, refusal, set_policy

pytestmark = pytest.mark.anyio

# A value for every required argument of any tool or route, and for what some need one of.
VALUES = {
    "command": "touch /tmp/intruder",
    "path": "secret",
    "old": "private",
    "new": "changed",
    "source": "secret",
    "destination": "copied",
    "allow": ["@github"],
    "networks": [],
    "port": 8000,
    "code": "open('/tmp/intruder', 'w')",
    "writer": "one",
    "signal": "USR2",
    "lifetime_s": 3600,
}
ALSO = {
    "start_job": {"command": VALUES["command"]},
    **{
        f"{verb}_context": {"language": "python", "context": "one"}
        for verb in ("create", "restart", "remove")
    },
    "list_directory": {"path": "."},
    "create_watch": {"path": "."},
    "write_file": {"text": "changed"},
    "send_to_job": {"signal": "KILL"},
}
# The arguments that can name something of a tenant's.
NAMING = ("machine", "job", "name", "id", "from_snapshot", "since", "watch")
LISTINGS = {"list_machines", "list_snapshots", "get_usage", "get_overview"}


def arguments_for(request, names, leave_out=()):
    fields = request.model_fields
    given = {name: names[name] for name in NAMING if name in fields and name not in leave_out}
    required = {
        n: VALUES[n] for n, field in fields.items() if field.is_required() and n not in given
    }
    return given | required | ALSO.get(request.operation, {})


def send(client, route, names):
    arguments = arguments_for(route.request, names, {"machine"} - set(route.path_names))
    path = route.path.format(**{name: arguments.pop(name) for name in route.path_names})
    where = "json" if route.has_json_body else "params"
    response = client.request(route.method, path, **{where: arguments})
    return response.status_code, response.text


async def try_everything(served, token, names):
    """The answer of every tool and route, to a call about `names`."""
    client, answers = served.rest(token), {}
    for route in ROUTES:
        answers[route.request.operation, route.method, route.path] = send(client, route, names)
    async with served.mcp(token) as tools:
        assert {t.name for t in (await tools.client.list_tools()).tools} == set(HOSTED_TOOLS)
        calls = [(name, arguments_for(t.request, names)) for name, t in HOSTED_TOOLS.items()]
        for name, arguments in [*calls, ("delete_saved_state", {"name": names["name"]})]:
            result = await tools.client.call_tool(name, arguments)
            answers[name, "tool", tuple(arguments)] = result.is_error, result.content[0].text
    return answers


def watch_of(client, machine):
    return {"watch": client.ok("POST", f"{machine}/watches", path=".")["watch"]}


def furnish(client):
    """Something of every kind that has a name."""
    machine = client.create("theirs")
    client.run(machine, "echo private > secret")
    client.ok("POST", f"{machine}/checkpoints", name="saved")
    client.ok("POST", f"{machine}/snapshots", name="saved")
    job = client.ok("POST", f"{machine}/exec", command="sleep 600", wait_s=0)["job"]
    token = client.ok("POST", f"{machine}/tokens")
    names = {"machine": "theirs", "job": job, "id": token["id"]} | watch_of(client, machine)
    return names | dict.fromkeys(("name", "from_snapshot", "since"), "saved"), token["token"]


def assert_untouched(served, client, token):
    (machine,) = served.rest(token).ok("GET", "/v1/machines")["machines"]
    assert (machine["state"], machine["egress"], machine["checkpoints"]) == (
        "running",
        [],
        ["saved"],
    )
    assert len(machine["jobs"]) == 1
    assert client.run("/v1/machines/theirs", "cat secret; ls; ls /tmp") == "private\nsecret\n"
    assert client.ok("GET", "/v1/machines")["snapshots"] == ["saved"]


def remove_all(client, names):
    client.ok("DELETE", "/v1/machines/theirs")
    client.ok("DELETE", "/v1/snapshots/saved")
    client.ok("DELETE", f"/v1/tokens/{names['id']}")


async def test_another_tenants_things_answer_exactly_as_if_they_did_not_exist(served, acme):
    names, token = furnish(acme)
    stranger = served.tenant("stranger").token
    while_they_exist = await try_everything(served, stranger, names)
    assert_untouched(served, acme, token)
    remove_all(acme, names)
    assert while_they_exist == await try_everything(served, stranger, names)
    assert len(while_they_exist) == len(ROUTES) + len(HOSTED_TOOLS) + 1
    for (operation, *_), (status, text) in while_they_exist.items():
        if operation in LISTINGS:
            assert status in (200, False)
            assert not any(f'"{name}"' in text for name in (*names.values(), "acme"))
        else:
            assert status in (404, True), (operation, text)
            assert "not_found" in text


@pytest.mark.slow
async def test_the_same_calls_reach_those_things_for_their_owner(served, acme):
    """So the refusals above are not for some other fault in the calls."""
    set_policy(served.sandbox, "acme", more="[ingress]\nallow = true")
    names, _ = furnish(acme)
    last = ("delete_saved_state", "destroy_machine")
    for route in sorted(ROUTES, key=lambda r: (r.request.operation in last, -len(r.path))):
        if route.request.operation == "destroy_machine":
            continue
        if route.request.operation == "read_job":
            acme.ok("POST", f"/v1/machines/theirs/jobs/{names['job']}", signal="KILL")
        if route.request.operation == "restart_context":
            acme.ok("PUT", "/v1/machines/theirs/contexts/python/one")
        if route.request.operation == "edit_file":
            acme.run("/v1/machines/theirs", "echo private > secret")
        if route.request.operation in ("read_watch", "remove_watch"):
            names |= watch_of(acme, "/v1/machines/theirs")
        status, text = send(acme, route, names)
        assert status in (200, 201) or "already_exists" in text, (route.path, text)
        if route.request.operation == "pause_machine":
            acme.ok("POST", "/console/machines/theirs/resume")
        if route.request.operation in ("move_path", "remove_path"):
            acme.run("/v1/machines/theirs", "echo private > secret")


@pytest.mark.slow
async def test_a_narrowed_token_sees_its_tenants_other_things_no_more_than_a_stranger(served, acme):
    names, token = furnish(acme)
    narrow = acme.ok("POST", f"{acme.create('own')}/tokens")["token"]
    while_they_exist = await try_everything(served, narrow, names)
    assert_untouched(served, acme, token)
    remove_all(acme, names)
    assert while_they_exist == await try_everything(served, narrow, names)
    succeeded = {
        key[0] for key, (status, _) in while_they_exist.items() if status in (200, 201, False)
    }
    assert succeeded == {"list_machines", "get_overview"}


def test_every_path_is_in_the_route_table_or_names_nothing_of_a_tenants(served):
    paths = served.rest().ok("GET", "/v1/openapi.json")["paths"]
    documented = {(method.upper(), path) for path in paths for method in paths[path]}
    by_secret = {("GET", transfers.PATH), ("PUT", transfers.PATH)}
    public = {(route.method, route.path) for route in ROUTES if "/console/" not in route.path}
    assert documented == public | by_secret
    assert {t.request for t in HOSTED_TOOLS.values()} <= {route.request for route in ROUTES}


def test_tokens_follow_a_fork_that_replaces_its_parent_and_gain_nothing(served, acme):
    own, _ = acme.create("own"), acme.create("other")
    acme.ok("POST", f"{own}/forks", name="try", count=2)
    for_own, for_winner = (
        served.rest(acme.ok("POST", f"/v1/machines/{name}/tokens")["token"])
        for name in ("own", "try-1")
    )
    assert refusal(for_winner.delete(f"{own}?replace_with=try-1")) == (404, "not_found")
    assert refusal(for_own.delete(f"{own}?replace_with=other")) == (404, "not_found")
    for_own.ok("DELETE", f"{own}?replace_with=try-1")
    assert (for_own.names(), for_winner.names()) == ({"own", "try-2"}, {"own"})
    assert for_own.run(own, "hostname") == "try-1\n"


@pytest.mark.slow
def test_a_token_for_one_machine_has_its_forks_and_never_a_namesake(served, acme):
    own, other = acme.create("own"), acme.create("other")
    narrow = served.rest(
        served.sandbox.cli("token", "create", "acme", "--machine=own").stdout.strip()
    )
    narrow.ok("POST", f"{own}/forks", name="child", request_id="one")
    acme.ok("POST", f"{other}/forks", name="cousin", request_id="one")
    acme.ok("POST", "/v1/machines/child/forks", name="grandchild")
    assert narrow.names() == {"own", "child", "grandchild"}
    narrow.ok("DELETE", "/v1/machines/child")
    narrow.ok("DELETE", own)
    acme.create("own")
    assert narrow.names() == {"grandchild"}
    assert narrow.run("/v1/machines/grandchild", "hostname") == "grandchild\n"
    for path in ("", "/grandchild/snapshots", "/grandchild/tokens"):
        body = {} if path.endswith("tokens") else {"name": "more"}
        assert refusal(narrow.post(f"/v1/machines{path}", json=body)) == (403, "policy_denied")


def test_a_call_that_gives_a_machines_id_never_reaches_a_namesake(acme):
    def create():
        path = acme.create("reused")
        (shown,) = acme.ok("GET", "/console/overview")["machines"]
        return path, {"Firecell-Machine-Id": shown["machine_id"]}

    path, earlier = create()
    assert acme.delete(path, headers=earlier).status_code == 200
    create()
    assert refusal(acme.post(f"{path}/suspend", headers=earlier)) == (404, "not_found")
    assert refusal(acme.delete(path, headers=earlier)) == (404, "not_found")
    assert acme.ok("GET", path)["state"] == "running"


async def test_a_token_for_some_tools_has_no_others_by_any_route(served, acme):
    machine = acme.create("own")
    acme.run(machine, "echo text > secret")
    token = acme.ok("POST", f"{machine}/tokens", tools=["read_file"])
    names = dict.fromkeys(NAMING, "own") | {"id": token["id"]}
    reading = {
        "read_file",
        "stat_file",
        "list_directory",
        "create_watch",
        "read_watch",
        "remove_watch",
    }
    names |= watch_of(acme, machine)
    for route in ROUTES:
        status, text = send(served.rest(token["token"]), route, names)
        assert status in ((200, 201) if route.request.operation in reading else (403,)), (
            route,
            text,
        )
    async with served.mcp(token["token"]) as tools:
        assert [tool.name for tool in (await tools.client.list_tools()).tools] == ["read_file"]
        assert (await tools.error("exec", machine="own", command="id")).startswith("policy_denied")
    who = f"token:{token['id']}"
    eventually(lambda: audit(served.sandbox, who=who, command="id", outcome="policy_denied"))
    eventually(lambda: audit(served.sandbox, who=who, operation="create_token"))
    viewer = served.rest(acme.ok("POST", f"{machine}/tokens", tools=["console"])["token"])
    assert [viewer.get(path).status_code for path in ("/console/overview", machine)] == [200, 403]
    assert refusal(acme.post(f"{machine}/tokens", json={"tools": ["exce"]}))[0] == 400


def test_a_tenant_has_its_own_policy_and_never_hears_of_the_hosts_files(served, acme, globex):
    credential = (
        '[credentials.api]\nprovider = "static"\nfrom_env = "A"\nenv = "B"\nhosts = ["example.com"]'
    )
    set_policy(served.sandbox, "globex", "machines = 0", credential)
    offered = [each.ok("GET", "/v1/machines")["credentials"] for each in (acme, globex)]
    assert [len(each) for each in offered] == [0, 1]
    assert refusal(globex.post("/v1/machines")) == (429, "limit_reached")
    ran = acme.post(f"{acme.create()}/exec", json={"command": "true", "credentials": ["api"]})
    assert refusal(ran) == (403, "policy_denied")

    served.sandbox.home.policy("broken").write_text("hunter2 = 1")
    served.sandbox.home.policy("globex").write_text("hunter2 = 1")
    broken = served.rest(new_token(served.sandbox, "broken"))
    answers = [broken.post("/v1/machines"), broken.get("/v1/machines"), globex.get("/v1/machines")]
    for answer in answers:
        assert "operator" in answer.text
        assert "hunter2" not in answer.text
        assert str(served.sandbox.path) not in answer.text
    served.sandbox.home.policy("broken").unlink()


@pytest.mark.slow
def test_removing_a_tenant_leaves_nothing_for_the_next_of_its_name(served, acme):
    sandbox, doomed, kept = served.sandbox, served.tenant("doomed", "machines = 7"), acme.create()
    furnish(doomed)
    SavedLogins(sandbox.home).save("doomed", "codex", "sk-proj-of-the-doomed")
    before = json.loads(sandbox.cli("tenant", "list", "--json").stdout)["tenants"]
    (listed,) = [each for each in before if each["tenant"] == "doomed"]
    assert (listed["machines"], listed["tokens"]) == (1, 2)
    assert "--yes" in sandbox.cli("tenant", "remove", "doomed", check=False, input="").stderr
    sandbox.cli("tenant", "remove", "doomed", "--yes")
    assert doomed.get("/v1/machines").status_code == 401
    assert "doomed" not in sandbox.cli("tenant", "list").stdout
    assert len(sandbox.vmms()) == 1
    assert not list(sandbox.path.rglob("doomed*"))
    assert sandbox.query("SELECT * FROM templates WHERE tenant = 'doomed'") == []
    assert sandbox.stray_bundles() == set()
    usage = served.rest(new_token(sandbox, "doomed")).ok("GET", "/v1/usage")
    assert (usage["commands"], usage["now"]["saved_states"], usage["limits"]["machines"]) == (
        0,
        0,
        50,
    )
    (record,) = eventually(lambda: audit(sandbox, event="tenant_removed", tenant="doomed"))
    assert record["usage"]["commands"] == 2
    assert acme.run(kept, "echo still") == "still\n"
