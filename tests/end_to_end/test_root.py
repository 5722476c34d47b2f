"""`limits.allow_root`, in machines that have ways for `agent` to become root."""

import pytest

from sandbox_core.guest.agent.protocol import TOOLS
from tests.support import released_home
from tests.support.engines import ABLE
from tests.support.homes import until
from tests.support.mcp import Machine, connect

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(600)]

# What an image can bring: a setuid program as sudo is, a setgid one, a file capability, a device,
# and an account that has root's id and group.
PLANT = """
set -e
mkdir /ways && cd /ways
echo secret > private && chmod 640 private
for way in setuid setgid capability; do cp /usr/bin/cat $way; done
chmod u+s setuid && chmod g+s setgid
python3 -c 'import os, struct
os.setxattr("capability", "security.capability", struct.pack("<5I", 0x02000001, 4, 0, 0, 0))'
mknod -m 666 device c 1 3
sed -i 's/^agent:x:1000:1000/agent:x:0:0/' /etc/passwd
sed -i 's/^root:x:0:/&agent/' /etc/group
"""
# gVisor ignores `nodev`. It has no device, such as a disk, by which a user could gain anything.
_TRY_DEVICE = "cat device 2>/dev/null && echo device" if ABLE.runs_linux else ""
TRY = f"""
cd /ways
for way in setuid setgid capability; do ./$way private >/dev/null 2>&1 && echo $way; done
{_TRY_DEVICE}
cat private 2>/dev/null && echo account
true
"""
ALL_WAYS = "setuid\nsetgid\ncapability\n" + "device\n" * ABLE.runs_linux
UNTIL_REFUSED = "while /ways/setuid /ways/private >/dev/null; do sleep 0.2; done"


async def test_no_file_makes_agent_root_unless_the_policy_allows_root(home):
    async with connect(home) as tools:
        machine = await tools.create(memory_mib=256)
        await machine.run(PLANT, user="root")
        assert await machine.run(TRY) == ALL_WAYS
        await machine.call("checkpoint", name="open")
        await machine.call("save_snapshot", name="open")
        sleeper = await machine.fork()
        await sleeper.call("suspend_machine", hibernate=True)
        loop = f"({UNTIL_REFUSED}; exec 3<>/dev/tcp/refused.example.com/80) &>/dev/null &"
        await machine.run(loop)

        home.set_policy("allow_root = false")
        # No call is made, so the process that runs already tells of it through the audit log.
        await until(lambda: "refused.example.com" in home.cli("audit").stdout)
        assert await machine.run(TRY) == ""
        assert await machine.run(TRY, interactive=True) == ""
        assert "not do that" in await machine.error("read_file", path="/ways/private")
        await machine.call("restore_checkpoint", name="open")
        others = (sleeper, await machine.fork(), await tools.create(from_snapshot="open"))
        for each in (machine, *others):
            assert await each.run(TRY) == ""

        home.set_policy("allow_root = true")
        assert await machine.run(TRY) == ALL_WAYS


async def test_a_process_with_mounts_of_its_own_is_bound_too(home):
    async with connect(home) as tools:
        machine = await tools.create(memory_mib=256)
        await machine.run(PLANT, user="root")
        # As systemd starts a service that has `User=` and `PrivateTmp=`.
        service = "unshare --mount setpriv --reuid=1000 --regid=1000 --clear-groups bash"
        script = f"/ways/setuid /ways/private; {UNTIL_REFUSED}"
        job = await machine.exec(service, stdin=script, user="root", wait_s=0)
        while not job["stdout"]:
            job = await machine.call("read_job", job=job["job"], wait_s=1)
        assert (job["status"], job["stdout"]) == ("running", "secret\n")

        home.set_policy("allow_root = false")
        ended = await machine.call("read_job", job=job["job"], wait_s=30)
        assert ended["status"] == "exited"
        assert "Permission denied" in ended["stderr"]


@pytest.mark.engine(boundary="emulated")
async def test_a_machine_with_the_agent_of_the_first_release_is_bound_too(home):
    await released_home.unpack(released_home.DIRECTORY / "0.1.0.tar.gz", home)
    async with connect(home) as tools:
        machine = Machine(tools, "kept")
        await machine.run(PLANT, user="root")
        home.set_policy("allow_root = false")
        assert await machine.run(TRY) == ""
        home.set_policy("allow_root = true")
        assert await machine.run(TRY) == ALL_WAYS

        await machine.run(f"{TOOLS}/mount --bind /usr/bin/false {TOOLS}/mount", user="root")
        home.set_policy("allow_root = false")
        assert (await machine.error("exec", command=TRY)).startswith("machine_failed")
