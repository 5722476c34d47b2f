"""What users stored with any release opens whole in this one."""

import json

import pytest

from sandbox_core.api.paths import CreateWatch, StatFile
from sandbox_core.errors import FirecellError
from sandbox_core.rpc.client import SocketHost
from tests.support import released_home
from tests.support.mcp import Machine, connect

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ARCHIVES = sorted(released_home.DIRECTORY.glob("*.tar.gz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
async def test_a_released_home_opens(home, archive):
    await released_home.unpack(archive, home)
    assert "acme" in home.cli("token", "list").stdout
    policy = json.loads(home.cli("policy", "explain", "--tenant=acme", "--json").stdout)
    assert '"allow_root": false' in json.dumps(policy)
    async with connect(home) as tools:
        (listed,) = (await tools.listed()).values()
        assert (listed["state"], listed["persistent"]) == ("hibernated", True)
        assert (listed["egress"], listed["checkpoints"]) == (["api.example.com"], ["early"])

        machine = Machine(tools, "kept")
        assert await machine.run("cat file; rm file") == "late\n"
        assert await machine.run("echo late | tee file", request_id="the-last-command") == "late\n"
        left = await machine.exec("sleep 300 &")
        assert f"running under `{left['job']}`" in left["notes"][0]
        await machine.call("send_to_job", job=left["job"], signal="TERM")
        await machine.run("while pgrep -x sleep; do :; done")
        assert "Create a new machine" in await machine.error("run_code", code="touch file")
        await (await machine.fork()).run("test ! -e file")
        for request in (StatFile(machine="kept", path="."), CreateWatch(machine="kept", path=".")):
            with pytest.raises(FirecellError, match="comes from a release"):
                await SocketHost(home.home).call("local", request)
        await machine.call("restore_checkpoint", name="early")
        assert (await machine.call("read_file", path="file"))["text"] == "early\n"
        assert await (await tools.create(from_snapshot="middle")).run("cat file") == "middle\n"
        with_env = {"from_snapshot": "middle", "env": {"A": "b"}}
        assert "earlier release" in await tools.error("create_isolated_machine", **with_env)
    home.cli("daemon", "stop")
    home.cli("audit", "verify")
    assert "echo middle > file" in home.cli("audit", "--json").stdout
