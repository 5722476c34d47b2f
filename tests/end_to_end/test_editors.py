"""`firecell mcp` as editors and other clients start it, and with what they send."""

import json
import os
from contextlib import asynccontextmanager
from copy import copy
from itertools import count

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types

from tests.support.mcp import Machine, connect

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def name(shared_tools):
    machine = await shared_tools.create()
    yield machine.name
    await machine.call("destroy_machine")


@pytest.fixture
def user(shared_home, tmp_path):
    """The shared home, for a user with projects. Each directory's file `which` has its name."""
    user = copy(shared_home)
    user.directory = tmp_path / "me"
    user.environment = shared_home.environment | {"HOME": str(user.directory)}
    user.one, user.other = user.directory / "caf\xe9, 100%", user.directory / "other"
    for directory in (user.directory, user.one, user.other):
        directory.mkdir()
        (directory / "which").write_text(directory.name)
    return user


def showing(folders):
    async def list_roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=each.as_uri()) for each in folders])

    return {"list_roots_callback": list_roots}


_numbers = count()


async def copied(machine, source="which"):
    destination = f"which-{next(_numbers)}"
    await machine.call("copy_in", source=str(source), destination=destination)
    return await machine.run(f"cat {destination}")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_workspace_is_the_project_that_is_open(user, name, mode):
    folders = [user.one]
    async with connect(user, mode=mode, cwd=user.directory, **showing(folders)) as tools:
        machine = Machine(tools, name)
        assert await copied(machine) == user.one.name
        await machine.call("copy_out", source="/etc/passwd", destination="back")
        assert (user.one / "back").exists()
        outside = {"source": str(user.other / "which"), "destination": "outside"}
        assert (await machine.error("copy_in", **outside)).startswith("policy_denied")

        folders.append(user.other)
        assert await copied(machine) == user.one.name
        assert await copied(machine, user.other / "which") == "other"
        del folders[0]
        assert await copied(machine) == "other"


async def test_roots_never_open_the_home_directory(user, name):
    (link := user.one / "link").symlink_to(user.directory)
    folders = [user.directory, user.directory.parents[-1], user.directory.parent, link]
    secret = {"source": str(user.directory / "which"), "destination": "secret"}
    async with connect(user, cwd=user.directory, **showing(folders)) as tools:
        machine = Machine(tools, name)
        assert "no project open" in await machine.error("copy_in", **secret)
        folders.append(user.other)
        assert (await machine.error("copy_in", **secret)).startswith("policy_denied")
        assert await copied(machine) == "other"


async def test_a_workspace_that_the_user_chose_wins(user, name):
    for flags, cwd in ((["--workspace", str(user.one)], user.directory), ([], user.one)):
        async with connect(user, *flags, cwd=cwd, **showing([user.other])) as tools:
            assert await copied(Machine(tools, name)) == user.one.name


async def test_without_roots_a_variable_names_the_project(user, name):
    user.environment["FIRECELL_PROJECT"] = "${workspaceFolder}"  # A client may leave it so.
    user.environment["WORKSPACE_FOLDER_PATHS"] = f"{user.one},{user.other}"
    async with connect(user, cwd=user.other) as tools:
        assert await copied(Machine(tools, name)) == user.one.name


@asynccontextmanager
async def by_hand(user, client_name, roots=()):
    """A client that sends what the SDK's would not. Yields a function that calls a tool."""
    command = [*user.command, "mcp"]
    options = {"env": user.environment, "cwd": user.directory, "stderr": None}
    async with await anyio.open_process(command, **options) as server:
        lines = BufferedByteReceiveStream(server.stdout)

        async def send(**message):
            await server.stdin.send(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

        async def ask(method, **params):
            await send(id=next(_numbers), method=method, params=params)
            with anyio.fail_after(90):
                while "method" in (message := json.loads(await lines.receive_until(b"\n", 2**20))):
                    await send(id=message["id"], result={"roots": [{"uri": r} for r in roots]})
            return message["result"]

        info = {"name": client_name, "version": "1"}
        await ask(
            "initialize", protocolVersion="2025-11-25", capabilities={"roots": {}}, clientInfo=info
        )
        await send(method="notifications/initialized")
        yield lambda tool, **arguments: ask("tools/call", name=tool, arguments=arguments)
        await server.stdin.aclose()


async def test_roots_may_be_plain_paths_as_cursor_sends_them(user, name, shared_tools):
    async with by_hand(user, "cursor-vscode", [os.fspath(user.one)]) as call:
        await call("copy_in", machine=name, source="which", destination="plain")
    assert await Machine(shared_tools, name).run("cat plain") == user.one.name


async def test_what_gemini_adds_to_a_call_is_dropped_and_nothing_else_is(shared_tools):
    assert await shared_tools.call("list_machines", wait_for_previous=True)
    assert "no argument" in await shared_tools.error("list_machines", wait_for_next=True)
