"""The `full` image. One machine serves all of these, since its boot is slow."""

import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.home import cache_directory
from sandbox_core.images import full
from sandbox_core.images.cache import Cache
from tests.support.homes import until
from tests.support.world import API, DOCS

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = {"user": "root", "wait_s": 300}
BUILD = """
mkdir app && cp /run/firecell/bin/busybox app/ && docker build -q -t app -f - app <<END
FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN echo built > /made
END
"""
UNIT = """
printf '[Service]\\nExecStart=/bin/sleep 1d\\n[Install]\\nWantedBy=multi-user.target\\n' \
  > /etc/systemd/system/mine.service
systemctl enable -q --now mine
"""


@pytest.fixture(scope="module")
async def computer(shared_world_tools):
    await full.ensure(Cache(cache_directory()), None, ignore_progress)
    machine = await shared_world_tools.create(image="full", egress=[API])
    await machine.run(BUILD, **ROOT)
    yield machine
    await machine.call("destroy_machine")


async def test_root_has_systemd_modules_and_toolchains(computer):
    assert (
        await computer.run("cat /proc/1/comm; systemctl is-system-running") == "systemd\nrunning\n"
    )
    main_pid = "systemctl show -P MainPID mine"
    first = await computer.run(UNIT + main_pid, **ROOT)
    assert await computer.run(f"systemctl restart mine && {main_pid}", **ROOT) not in (first, "0\n")
    assert "Started mine.service" in await computer.run("journalctl -b -u mine", **ROOT)
    await computer.run("! lsmod | grep -q ^dummy && modprobe dummy && lsmod | grep ^dummy", **ROOT)
    c = "echo 'int main() { return 42; }' | cc -x c - && ./a.out; node -p $?+1"
    assert await computer.run(c, wait_s=300) == "43\n"
    for command in ("systemctl restart mine", "docker ps", "modprobe -r dummy"):
        assert (await computer.exec(command))["exit_code"] in (1, 4)


async def test_effects_name_what_a_command_did_as_it_would(computer):
    result = await computer.exec("touch /etc/mine; sleep 60 & echo $!", **ROOT)
    assert result["effects"]["files"] == {"added": ["/etc/mine"]}
    assert result["effects"]["processes_left"] == [f"{result['stdout'].strip()} sleep 60"]


async def test_egress_binds_a_container(computer, world):
    script = f"cat /made; wget -qO- http://{API}/; wget -qO- http://{DOCS}/; nc -w 5 192.0.2.1 80"
    result = await computer.exec(f"docker run --rm app sh -c '{script}'", **ROOT)
    assert result["stdout"] == f"built\nhello from {API}\n"
    assert result["effects"]["hosts_reached"] == [API]
    assert set(result["effects"]["hosts_denied"]) == {DOCS, "192.0.2.1"}
    assert [seen.host for seen in world.servers.requests] == [API]


async def test_a_fork_has_the_running_container_and_a_reboot_keeps_the_disk(computer, world):
    start = "docker run -d --init --name kept --restart always --tmpfs /ram app sleep 1d"
    await computer.run(f"{UNIT}{start} && docker exec kept sh -c 'echo a > /ram/x'", **ROOT)
    child = await computer.fork()
    try:
        append = "docker exec kept sh -c 'echo {} >> /ram/x; cat /ram/x'"
        assert await child.run(append.format("child"), **ROOT) == "a\nchild\n"
        assert await computer.run(append.format("parent"), **ROOT) == "a\nparent\n"

        old = world.sandbox.bundle(child.name)
        await child.run("echo kept > /etc/note; reboot", **ROOT)
        await until(lambda: not old.exists(), timeout_s=300)
        after = "cat /etc/note; systemctl is-active mine; docker exec kept ls /ram /made"
        assert await child.run(after, **ROOT) == "kept\nactive\n/made\n\n/ram:\n"
    finally:
        await child.call("destroy_machine")
