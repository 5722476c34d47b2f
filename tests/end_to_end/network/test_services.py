"""Named networks: isolated machines reach the operator's services, and nothing else."""

import json

import pytest

from sandbox_core.guest.agent.protocol import GUEST_ADDRESS
from tests.support.mcp import connect
from tests.support.world import get, reaches, start_server

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def operator(world):
    def run(*arguments, **options):
        return world.sandbox.cli("machine", *arguments, **options)

    yield run
    for each in json.loads(run("list", "--json").stdout)["machines"]:
        run("remove", "-y", each["machine"])


def start_service(operator, name, network):
    operator("new", name, "--service", "--network", network)
    operator("exec", name, "--user", "root", "--", start_server("0.0.0.0", 80))


async def test_a_machine_reaches_exactly_the_services_on_its_networks(operator, tools, world):
    start_service(operator, "db", "data")
    start_service(operator, "redis", "cache")
    one, two = await tools.create(name="one"), await tools.create(name="two")
    await two.run(start_server("0.0.0.0", 80), user="root")
    assert await two.run(get("two", GUEST_ADDRESS)) == "hello from two\n"
    assert not await reaches(one, "db")
    for each in (one, two):
        assert (await each.call("set_networks", networks=["data"]))["peers"] == ["db"]
    assert await reaches(one, "db")
    assert not await reaches(one, "redis")
    assert not await reaches(one, "two")
    assert operator("exec", "db", "--", get("two"), check=False).returncode != 0
    assert "networks.allow" in await one.error("set_networks", networks=["data", "secret"])

    child = await one.fork()
    assert await reaches(child, "db")
    assert not await reaches(child, "one")

    hold = "exec 3<>/dev/tcp/db/80; printf 'Upgrade: websocket\\n\\n' >&3; read <&3 && touch held"
    job = (await one.exec(f"{hold}; cat <&3", wait_s=0))["job"]
    await one.run("until [ -e held ]; do sleep 0.05; done")
    await one.call("set_networks", networks=["cache"])
    assert (await one.call("read_job", job=job))["exit_code"] == 1
    assert await reaches(one, "redis")
    assert not await reaches(one, "db")

    operator("networks", "db", "--none")
    assert not await reaches(child, "db")
    world.sandbox.cli("daemon", "stop")
    assert await reaches(one, "redis")  # Which wakes it.


async def test_tools_see_a_service_only_as_a_peer_of_its_own_tenant(operator, tools, world):
    start_service(operator, "db", "data")
    machine = await tools.create()
    await machine.call("set_networks", networks=["data"])
    assert {name: each["peers"] for name, each in (await tools.listed()).items()} == {
        machine.name: ["db"]
    }
    for tool, arguments in {
        "exec": {"command": "true"},
        "set_networks": {"networks": []},
        "fork_before_risky_op": {},
        "destroy_machine": {},
    }.items():
        assert (await tools.error(tool, machine="db", **arguments)).startswith("not_found")
    assert "service" in await tools.error("create_isolated_machine", service=True)

    policy = world.sandbox.home.policy("other")
    policy.parent.mkdir(exist_ok=True)
    policy.write_text('[networks]\nallow = ["data"]\n')
    async with connect(world.sandbox, "--tenant", "other") as others:
        stranger = await others.create()
        assert (await stranger.call("set_networks", networks=["data"]))["peers"] == []
        assert not await reaches(stranger, "db")
        await stranger.call("destroy_machine")
    assert await reaches(machine, "db")

    operator("exec", "db", "--", start_server("127.0.0.1", 8000))
    (failure,) = (await machine.exec("cat </dev/tcp/db/8000"))["effects"]["hosts_failed"]
    assert failure.startswith("db:8000: nothing listens on port 8000")


async def test_the_operators_commands_work_on_a_machine(operator, tools):
    name = operator("new", "--egress", "api.example.com").stdout.strip()
    done = operator(
        "exec", name, "--", f"{get('api.example.com')}; echo no >&2; exit 7", check=False
    )
    assert (done.stdout, done.stderr, done.returncode) == (
        "hello from api.example.com\n",
        "no\n",
        7,
    )
    operator("egress", name, "--none")
    assert (
        "api.example.com"
        in operator("exec", name, "--", get("api.example.com"), check=False).stderr
    )
    assert (await tools.listed())[name]["egress"] == []
