"""Each limit on a call's size holds to the byte, by every way in, for the worst text for JSON."""

import base64
import hashlib

import pytest

from sandbox_core import AsyncFirecell, FirecellError
from tests.support.hosted import SMALL
from tests.support.mcp import Machine, connect

pytestmark = pytest.mark.anyio

MIB = 2**20
# In JSON, six bytes for one.
CONTROL = "\x01"
ROUTES = {"exec": ("POST", "exec"), "write_file": ("PUT", "text"), "edit_file": ("PATCH", "text")}


class ByRest(Machine):
    def _send(self, tool, arguments):
        method, path = ROUTES[tool]
        return self.tools.request(method, f"/v1/machines/{self.name}/{path}", json=arguments)

    async def call(self, tool, /, **arguments):
        response = self._send(tool, arguments)
        assert response.is_success, response.text
        return response.json()

    async def error(self, tool, /, **arguments):
        return self._send(tool, arguments).json()["error"]["message"]


@pytest.fixture(params=["stdio", "mcp", "rest"])
async def machine(request, served, acme):
    name = acme.create().rpartition("/")[2]
    if request.param == "rest":
        yield ByRest(acme, name)
        return
    on_stdio = request.param == "stdio"
    way = connect(served.sandbox, "--tenant", "acme") if on_stdio else served.mcp(acme.token)
    async with way as tools:
        yield Machine(tools, name)


def digest(data):
    return f"{hashlib.sha1(data, usedforsecurity=False).hexdigest()}  -\n"


async def test_the_largest_command_takes_the_largest_stdin(machine):
    command, env = "sha1sum #".ljust(100_000, CONTROL), {"A": CONTROL * (50_000 - 3)}
    for stdin in (CONTROL * MIB, "\U0001f600" * (MIB // 4)):
        assert await machine.run(command, stdin=stdin, env=env) == digest(stdin.encode())
        assert "over 1048576 bytes" in await machine.error("exec", command=":", stdin=stdin + "x")
    assert "over 100000 bytes" in await machine.error("exec", command=command + "x")
    assert "over 50000 bytes" in await machine.error("exec", command=":", env={"AB": env["A"]})


@pytest.mark.slow
async def test_the_largest_file_is_written(machine):
    text, too_large = CONTROL * 8 * MIB, base64.b64encode(bytes(8 * MIB + 1)).decode()
    await machine.call("write_file", path="a", text=text)
    assert await machine.run("sha1sum <a") == digest(text.encode())
    assert "over 8388608" in await machine.error("write_file", path="a", base64=too_large)


@pytest.mark.slow
async def test_the_largest_file_takes_the_largest_edit(machine):
    old, new = "\U0001f600" * MIB, "\U0001f601" * MIB
    await machine.call("write_file", path="a", text=old + "x" * 4 * MIB)
    await machine.call("edit_file", path="a", old=old, new=new)
    assert await machine.run("sha1sum <a") == digest(new.encode() + b"x" * 4 * MIB)
    await machine.run("echo >>a")
    assert "over 8388608" in await machine.error("edit_file", path="a", old=new, new=old)


@pytest.mark.slow
def test_a_terminal_takes_the_largest_stdin_as_one_line(acme):
    machine = acme.create()
    command = "stty -echo; echo ready; wc -c"
    job = acme.ok("POST", f"{machine}/exec", command=command, interactive=True)["job"]
    result = acme.ok("POST", f"{machine}/jobs/{job}", stdin="x" * MIB, close_stdin=True)
    while result["status"] == "running":
        result = acme.ok("GET", f"{machine}/jobs/{job}")
    assert result["stdout"].split()[-1] == str(MIB)


async def test_a_program_gives_the_largest_stdin(where):
    async with await AsyncFirecell(**where).create(**SMALL) as machine:
        result = await machine.exec("sha1sum", stdin=CONTROL * MIB)
        assert result.stdout == digest(CONTROL.encode() * MIB)
        with pytest.raises(FirecellError, match="over 1048576 bytes"):
            await machine.exec(":", stdin=CONTROL * MIB + "x")
