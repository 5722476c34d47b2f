"""The `full` image. One machine serves all of these, since its boot is slow."""

import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.home import cache_directory
from sandbox_core.images import extra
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
# An image with curl and its libraries, and no authority of its own.
BUILD_OVER_HTTPS = f"""
mkdir web && cp --parents /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*') web/
docker build -q -t web -f - web >&2 <<END
FROM app
COPY . /
RUN curl -sS https://{API}/ > /fetched
END
"""
UNIT = """
printf '[Service]\\nExecStart=/bin/sleep 1d\\n[Install]\\nWantedBy=multi-user.target\\n' \
  > /etc/systemd/system/mine.service
systemctl enable -q --now mine
"""


@pytest.fixture(scope="module")
async def computer(shared_world_tools):
    await extra.ensure("full", Cache(cache_directory()), None, ignore_progress)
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


@pytest.mark.soak
async def test_containers_and_builds_trust_the_proxy_and_no_layer_keeps_that(computer, world):
    await computer.run(BUILD_OVER_HTTPS, **ROOT)
    hello, get = f"hello from {API}\n", f"curl -sS https://{API}/"
    start = "docker run -d --name web -u 1 --read-only --ulimit memlock=-1 web sleep 1d >&2"
    look = f"docker exec web sh -c 'cat /fetched; {get}'; docker rm -f web >&2"
    assert await computer.run(f"{start} && {look}", **ROOT) == hello * 2
    own = await computer.exec(f"docker run --rm -e CURL_CA_BUNDLE=/made web {get}", **ROOT)
    assert own["exit_code"] == 77  # Its own setting wins, and names no certificate.

    ours = '-e "$(sed -n 2p /run/firecell/ca.crt)" -e dev/firecell'
    saved = (
        f"docker save web > web.tar; grep -ac '{hello.strip()}' web.tar; grep -acF {ours} web.tar"
    )
    assert (await computer.exec(saved, **ROOT))["stdout"] == "1\n0\n"

    mirror = f"printf '[global]\\nindex-url = https://{API}/mirror/simple/' > /etc/pip.conf"
    system = "-v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro"
    # Debian's pip does not start without a bundle. This one lacks the proxy's authority.
    system += " -v /etc/ssl/certs/ISRG_Root_X1.pem:/etc/ssl/certs/ca-certificates.crt:ro"
    pip = f"{mirror} && docker run --rm {system} app pip index versions tiny"
    assert "tiny (1)" in await computer.run(pip, **ROOT)


@pytest.mark.soak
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
