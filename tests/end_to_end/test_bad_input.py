import anyio
import pytest

from tests.support.homes import until
from tests.support.mcp import connect

pytestmark = pytest.mark.anyio

CREATE = "create_isolated_machine"


@pytest.mark.parametrize(
    ("tool", "arguments", "code", "remedy"),
    [
        (CREATE, {"memory_mb": 512}, "invalid_argument", "Use `memory_mib`"),
        (CREATE, {"colour": None}, "invalid_argument", "It takes: name"),
        ("list_machines", {"all": True}, "invalid_argument", "It takes: labels"),
        (CREATE, {"name": "../x"}, "invalid_argument", "lower-case letters"),
        (CREATE, {"name": ""}, "invalid_argument", "1 to 48"),
        (CREATE, {"name": "a" * 49}, "invalid_argument", "1 to 48"),
        (CREATE, {"name": "a\n"}, "invalid_argument", "lower-case letters"),
        (CREATE, {"vcpus": 0}, "invalid_argument", "greater than or equal to 1"),
        (CREATE, {"vcpus": "many"}, "invalid_argument", "valid integer"),
        (CREATE, {"vcpus": 5}, "policy_denied", "Ask for at most 4"),
        (CREATE, {"memory_mib": 9000}, "policy_denied", "limits.max_memory_mib"),
        (CREATE, {"disk_gib": 101}, "policy_denied", "limits.max_disk_gib"),
        (CREATE, {"lifetime_s": 10**30}, "policy_denied", "limits.max_lifetime_s"),
        (CREATE, {"image": "alpine"}, "not_found", "base, full"),
        ("exec", {"machine": "nobody", "command": "true"}, "not_found", CREATE),
        ("exec", {"machine": "nobody"}, "invalid_argument", "`command` is required"),
        ("exec", {"machine": "m", "command": "a\0b"}, "invalid_argument", "NUL"),
        ("exec", {"machine": "m", "command": "é" * 60_000}, "invalid_argument", "in a file"),
        (
            "exec",
            {"machine": "m", "command": "x", "env": {"A=": ""}},
            "invalid_argument",
            "letters",
        ),
        ("exec", {"machine": "m", "command": "x", "user": "a b"}, "invalid_argument", "`agent`"),
        ("destroy_machine", {"machine": "nobody"}, "not_found", CREATE),
    ],
)
async def test_bad_input_gets_a_code_and_a_remedy(
    tools, shared_home, tool, arguments, code, remedy
):
    names = await tools.names()
    error = await tools.error(tool, **arguments)
    assert error.startswith(f"{code}: ")
    assert remedy in error
    assert await tools.names() == names
    assert shared_home.stray_bundles() == set()


async def test_one_name_goes_to_one_of_many_who_ask_at_once(tools):
    results = []

    async def create():
        results.append(await tools.client.call_tool(CREATE, {"name": "a" * 48, "vcpus": None}))

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(create)
    errors = [result.content[0].text for result in results if result.is_error]
    assert len(errors) == 3
    assert all(error.startswith("already_exists") and "another name" in error for error in errors)


@pytest.mark.slow
async def test_a_cancelled_create_leaves_nothing(home):
    async with connect(home) as tools:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: tools.create(name="halfway"))
            await until(home.vmms)
            tasks.cancel_scope.cancel()
        # The template is still made, so that a client whose patience is short gets there.
        await until(lambda: home.query("SELECT * FROM templates"), timeout_s=120)
        await until(lambda: not home.vmms() and not home.stray_bundles())
        assert await tools.names() == set()
        assert await (await tools.create(name="halfway")).run("echo whole") == "whole\n"


@pytest.mark.slow
async def test_a_create_whose_vmm_dies_leaves_nothing(home):
    async def kill_the_vmm():
        (await until(home.vmms))[0].kill()

    async with connect(home) as tools, anyio.create_task_group() as tasks:
        tasks.start_soon(kill_the_vmm)
        error = await tools.error(CREATE)
        assert error.startswith("machine_failed")
        assert "firecell doctor" in error
        assert (home.vmms(), list(home.home.bundles.iterdir())) == ([], [])
        assert await tools.names() == set()


@pytest.mark.slow
async def test_policy_edits_apply_at_once(home):
    home.set_policy("machines = 'one'")
    async with connect(home) as tools:
        error = await tools.error(CREATE)
        assert error.startswith("policy_denied")
        assert "line 3" in error

        home.set_policy("allow_emulated = false")
        assert "limits.allow_emulated" in await tools.error(CREATE)

        home.set_policy("machines = 1")
        machine = await tools.create()
        assert (await tools.error(CREATE)).startswith("limit_reached")
        assert await machine.run("whoami", user="root") == "root\n"

        home.set_policy("allow_root = false")
        assert "limits.allow_root" in await machine.error("exec", command="true", user="root")

        home.set_policy("allow_rot = true")
        assert "limits.allow_root" in await machine.error("exec", command="true", user="root")
        assert "allow_rot" in (await tools.call("list_machines"))["notes"][0]
        assert await machine.run("whoami") == "agent\n"
