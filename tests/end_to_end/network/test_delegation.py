"""A run that delegates. Every call here is made from inside its machine."""

import json
from urllib.parse import urlencode

import pytest

from mcp_server.http.delegation import TOOLS
from policies.delegation import MAX_DELEGATED_MACHINES
from sandbox_core.api import Caller
from sandbox_core.api.catalog import HOSTED_TOOLS, ROUTES
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.api.machines import CreateMachine, CreateService, DestroyMachine, GetMachine
from sandbox_core.api.networks import SetEgress
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import FORWARD_ADDRESS
from tests.end_to_end.http.test_tenants import NAMING, arguments_for
from tests.support import processes
from tests.support.homes import until
from tests.support.hosted import UNHURRIED, audit
from tests.support.mcp import Machine
from tests.support.servers import ECHO_PORT
from tests.support.world import API, DOCS, dial, reaches

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


def servers_of(sandbox):
    return [x for x in sandbox.daemon().children() if "mcp_server.http.delegation" in x.cmdline()]


async def test_it_makes_forks_and_uses_machines_by_the_command_line(operator):
    run = await operator.create_run("run", delegate=True)
    script = """
        set -e
        mkdir project && cd project && git init -q && echo one > file && chmod +x file
        git add . && git -c user.name=a -c user.email=a@example.com commit -qm one
        firecell machine new build > /dev/null
        firecell machine cp . build:work
        firecell machine fork build try > /dev/null
        echo two | firecell machine exec try -- 'cat >> work/file; exit 3' || echo status $?
        firecell machine exec build -- cat work/file
        firecell machine cp try:work/file ../single && test -x ../single && cat ../single
        firecell machine cp ../single build:renamed
        firecell machine cp try:work ../whole && cat ../whole/file
        firecell machine cp try:work . --branch attempt && git show attempt:file
        firecell call read_file '{"machine": "build", "path": "renamed"}' | jq -j .text
        firecell machine remove try
        firecell machine list | cut -d- -f1
        firecell tools | grep -c ^checkpoint
        firecell machine exec try -- id 2>&1 | cut -d: -f1
    """
    lines = ["status 3", "one", *["one", "two"] * 4, "build", "1", "not_found"]
    assert (await run.run(script)).splitlines() == lines


async def test_its_machines_stay_within_its_own(world, operator, tmp_path):
    (secret := tmp_path / "secret").write_text("the-real-secret")
    table = f"provider = 'static'\nfrom_file = '{secret}'\nenv = 'KEY'\nhosts = ['{API}']\n"
    more = f"[credentials.given]\n{table}[credentials.kept]\n{table}"
    world.set_policy(more=more, limits="allow_persistent = true")
    with pytest.raises(FirecellError, match="only the policy's"):
        await operator.create_run("run", delegate=True, delegated_credentials=["login-claude"])
    given = {"egress": [API], "delegated_credentials": ["given"], "forwards": [ECHO_PORT]}
    run = await operator.create_run("run", delegate=True, lifetime_s=3600, **given)
    its = await operator.call(GetMachine(machine="run"))
    async with run.mcp(mode="legacy") as tools:
        assert {each.name for each in (await tools.client.list_tools()).tools} == set(TOOLS)
        for beyond in (
            {"egress": [DOCS]},
            {"egress": ["unlisted.example.org"]},
            {"memory_mib": its.memory_mib + 1},
            {"vcpus": its.vcpus + 1},
            {"persistent": True},
            {"image": "private"},
        ):
            refusal = await tools.error("create_isolated_machine", **beyond)
            assert refusal.startswith("policy_denied"), refusal
        made = await tools.call("create_isolated_machine", egress=[API])
        own = Machine(tools, made["machine"])
        extended = await own.call("extend_machine", lifetime_s=7200)
        ends = its.model_dump(mode="json")["expires_at"]
        assert (made["expires_at"], extended["expires_at"]) == (ends, ends)
        for tool, arguments in (
            ("set_egress", {"allow": [DOCS]}),
            ("set_networks", {"networks": ["data"]}),
            ("expose_port", {"port": 80}),
            ("save_snapshot", {"name": "kept"}),
            ("exec", {"command": "id", "credentials": ["kept"]}),
            ("exec", {"command": "id", "credentials": ["login-claude"]}),
            ("run_code", {"code": "1", "credentials": ["kept"]}),
        ):
            assert (await own.error(tool, **arguments)).startswith("policy_denied")
        listed = await tools.call("list_machines")
        assert [each["name"] for each in listed["credentials"]] == ["given"]
        await own.run(f'curl -sf -H "Authorization: $KEY" https://{API}/', credentials=["given"])
        assert world.servers.requests[-1].headers["Authorization"] == "the-real-secret"

        # It has neither the run's tools nor its ports.
        targets = ["firecell.internal", f"{FORWARD_ADDRESS}:{ECHO_PORT}"]
        tried = await own.exec(f"({dial(f'{targets[0]}:80')}); {dial(targets[1])}; cat <&3")
        assert tried["effects"]["hosts_denied"] == targets

        child = await own.fork()
        too_many = await own.error("fork_before_risky_op", count=MAX_DELEGATED_MACHINES - 1)
        assert too_many.startswith("limit_reached: A run can have")
        assert await reaches(child, API)
        await operator.call(SetEgress(machine="run", allow=[]))
        assert not await reaches(child, API)
        await operator.call(SetEgress(machine="run", allow=[API, DOCS]))
        assert await reaches(child, API)
        assert not await reaches(child, DOCS)

    await until(lambda: audit(world.sandbox, who="run:run", operation="fork_before_risky_op"))
    (server,) = servers_of(world.sandbox)
    await operator.call(DestroyMachine(machine="run"))
    await until(lambda: len(audit(world.sandbox, reason="its run has ended")) == 2)
    assert await operator.names() == set()
    await until(lambda: not server.is_running())


# In one command, since a job for each request would take minutes.
SEND_ALL = """
import http.client, json, sys
connection, answers = http.client.HTTPConnection("firecell.internal"), []
headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
for method, path, body in json.load(sys.stdin):
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    answers.append((response.status, response.read().decode()))
json.dump(answers, sys.stdout)
"""


async def send_all(run, *requests):
    return json.loads(await run.output(["python3", "-c", SEND_ALL], json.dumps(requests)))


async def try_everything(run, names):
    requests = {}
    for route in ROUTES:
        arguments = arguments_for(route.request, names, {"machine"} - set(route.path_names))
        path = route.path.format(**{name: arguments.pop(name) for name in route.path_names})
        in_query = route.method, f"{path}?{urlencode(arguments)}", None
        in_body = route.method, path, arguments or None
        requests[route.request.operation, route.path] = in_body if route.has_json_body else in_query
    for name, tool in HOSTED_TOOLS.items():
        params = {"name": name, "arguments": arguments_for(tool.request, names)}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        requests[name, "tool"] = "POST", "/mcp", message
    return dict(zip(requests, await send_all(run, *requests.values()), strict=True))


async def test_all_that_it_did_not_make_answers_as_if_it_did_not_exist(world, operator, tools):
    world.set_policy(limits=UNHURRIED)
    run = await operator.create_run("run", delegate=True)
    await operator.create_run("other", delegate=True)
    other_id = (await operator.call(IdentifyMachine(machine="other"))).machine_id
    of_other = (await operator.call(CreateMachine(), Caller(delegate_of=other_id))).machine
    await operator.call(CreateService(name="database"))
    theirs = await tools.create(name="theirs")
    await theirs.call("checkpoint", name="saved")
    await theirs.call("save_snapshot", name="saved")
    job = (await theirs.exec("echo private > secret; sleep 600", wait_s=0))["job"]
    names = dict.fromkeys(NAMING, "saved") | dict.fromkeys(("id", "watch"), "0" * 16)
    names |= {"machine": "theirs", "job": job}

    while_they_exist = await try_everything(run, names)
    answered = {
        key
        for key, (_, text) in while_they_exist.items()
        if "not_found" not in text and "policy_denied" not in text
    }
    assert answered == {("list_machines", "/v1/machines"), ("list_machines", "tool")}
    assert await theirs.run("cat secret; ls /tmp") == "private\n"
    assert await tools.names() == {"theirs"}
    hidden = ("run", "other", of_other, "database")
    *refused, made, ran, removed = await send_all(
        run,
        *(("POST", f"/v1/machines/{name}/exec", {"command": "id"}) for name in hidden),
        *(("GET", path, None) for path in ("/", "/metrics", "/healthz", "/v2/sandboxes")),
        # A name that is another's is free, or trying it would tell.
        ("POST", "/v1/machines", {"name": "theirs"}),
        ("POST", "/v1/machines/theirs/exec", {"command": "test ! -e secret"}),
        ("DELETE", "/v1/machines/theirs", None),
    )
    assert {status for status, _ in refused} == {404}
    assert (made[0], json.loads(ran[1])["exit_code"], removed[0]) == (201, 0, 200)

    await tools.call("delete_saved_state", name="saved")
    for name in ("theirs", "database", of_other, "other"):
        await operator.call(DestroyMachine(machine=name))
    assert while_they_exist == await try_everything(run, names)


async def test_it_goes_on_after_its_server_or_the_daemon_has_died(world, operator):
    run = await operator.create_run("run", delegate=True, egress=[API])
    await run.run(f"firecell machine new own --egress {API}")
    (server,) = servers_of(world.sandbox)
    server.kill()
    await until(lambda: not server.is_running())
    assert await run.run("firecell machine exec own -- echo here") == "here\n"

    (server,) = servers_of(world.sandbox)
    world.sandbox.kill_daemon()
    processes.assert_gone([server])
    operator.start_daemon()
    (listed,) = json.loads(await run.run("firecell machine list --json"))["machines"]
    assert listed["egress"] == [API]
    assert await run.run(f"firecell machine exec own -- curl -s {API}") == f"hello from {API}\n"


async def test_it_is_held_to_a_share_of_the_tenants_rate(world, operator):
    world.set_policy(limits="requests_per_s = 1")
    run = await operator.create_run("run", delegate=True)
    urls = "http://firecell.internal/v1/machines/none-[1-60]"
    statuses = (await run.run(f"curl -s -o /dev/null -w '%{{http_code}} ' '{urls}'")).split()
    assert statuses[0] == "404"
    assert "429" in statuses
    await run.run("firecell machine list && firecell machine list")  # Each waits for its turn.
