"""Create, run, list and destroy, as a client on stdio does."""

import json
import platform
import time
from datetime import datetime

import pytest

from sandbox_core.system.process import host_boot
from tests.support.engines import BACKEND, KERNEL
from tests.support.mcp import connect

pytestmark = pytest.mark.anyio


@pytest.mark.lane(both_jails=True)
@pytest.mark.nested(both_jails=True)
async def test_a_command_runs_under_the_guests_own_kernel(tools, shared_home):
    created = await tools.call("create_isolated_machine", name="first", lifetime_s=3000)
    boundary = {"qemu": "emulated", "gvisor": "gvisor", "firecracker": "kvm"}[BACKEND]
    assert (created["backend"], created["boundary"]) == (BACKEND, boundary)
    assert (created["machine"], created["state"], created["egress"]) == ("first", "running", [])
    assert 2900 < datetime.fromisoformat(created["expires_at"]).timestamp() - time.time() <= 3000

    command = "uname -r; cat /proc/sys/kernel/{hostname,random/boot_id}; echo no >&2; exit 3"
    result = await tools.call("exec", machine="first", command=command)
    release, hostname, boot_id = result["stdout"].split()
    assert KERNEL in release
    assert hostname == "first" != platform.node()
    assert boot_id not in host_boot()
    assert (result["status"], result["exit_code"], result["stderr"]) == ("exited", 3, "no\n")

    assert (await tools.listed())["first"]["state"] == "running"
    vmm, bundle = shared_home.vmm("first"), shared_home.bundle("first")
    assert await tools.call("destroy_machine", machine="first") == {"machine": "first"}
    assert "first" not in await tools.names()
    assert not vmm.is_running()
    assert not bundle.exists()


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_both_protocol_eras_do_the_main_job(shared_home, mode, version):
    async with connect(shared_home, mode=mode) as tools:
        assert tools.client.protocol_version == version
        assert "create_isolated_machine" in tools.client.instructions
        machine = await tools.create()
        assert await machine.run("echo hello") == "hello\n"
        await machine.call("destroy_machine")


async def test_the_base_image_has_what_it_promises(machine):
    programs = "bash python3 pip git curl jq rg"
    assert await machine.run(f"for p in {programs}; do hash $p; done 2>&1; whoami; pwd") == (
        "agent\n/home/agent\n"
    )
    assert await machine.run("cut -d. -f1 /etc/debian_version") == "13\n"
    await machine.run("test -s /etc/ssl/certs/ca-certificates.crt; ! hash sudo")
    assert await machine.run("find /usr -type f -perm /6000") == ""
    assert (await machine.exec("touch /etc/x"))["exit_code"] == 1
    assert await machine.run("touch /etc/x; whoami", user="root") == "root\n"
    # A chroot would be refused this, and so would browsers and build tools that sandbox themselves.
    assert await machine.run("unshare -r id -u") == "0\n"


@pytest.mark.slow
async def test_a_bare_pip_install_works(machine):
    wheel = """
import zipfile
with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("tiny.py", "print('installed')")
    wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1")
    wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
    wheel.writestr("tiny-1.dist-info/RECORD", "")
"""
    command = 'python3 -c "$WHEEL" && pip -q install --no-index tiny*.whl && python3 -m tiny'
    assert await machine.run(command, env={"WHEEL": wheel}) == "installed\n"
    recompiled = "find /opt/venv -path '*/pip/*.pyc' -newer tiny*.whl"
    assert await machine.run(recompiled) == ""


async def test_output_is_bounded_and_free_of_terminal_controls(machine):
    result = await machine.exec(r"printf '\e[31mred\e[0m \e]0;title\a\n'; seq 200000")
    assert result["stdout"].startswith("red \n1\n2\n")
    assert result["stdout"].endswith("199999\n200000\n")
    assert len(result["stdout"]) <= 10_000
    assert result["sanitized"]["escape_sequences"] == 2


async def test_content_alone_is_complete(tools):
    result = await tools.client.call_tool("create_isolated_machine", {})
    assert json.loads(result.content[0].text) == result.structured_content


@pytest.mark.slow
async def test_tenants_do_not_see_each_other(machine, shared_home):
    async with connect(shared_home, "--tenant", "other") as other:
        assert await other.names() == set()
        assert (await other.error("destroy_machine", machine=machine.name)).startswith("not_found")
        twin = await other.create(name=machine.name)
        tenants = shared_home.query("SELECT DISTINCT tenant FROM templates ORDER BY 1")
        assert tenants == [("local",), ("other",)]
        await twin.call("destroy_machine")
    assert await machine.run("echo mine") == "mine\n"
