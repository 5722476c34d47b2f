"""What only a real guest can show. Each protocol's details are in tests/sandbox_core/network."""

import socket

import pytest

from tests.support import processes
from tests.support.homes import until
from tests.support.world import API, DATABASE, DOCS, dial, get, reaches

pytestmark = pytest.mark.anyio

HOLD = f"{dial(DATABASE)} && read -r line <&3 && touch greeted && cat <&3"


async def hold_a_connection(machine):
    """A job that fails when its connection is reset."""
    job = (await machine.exec(HOLD, wait_s=0))["job"]
    await machine.run("until rm greeted 2>/dev/null; do sleep 0.05; done", wait_s=20)
    return job


async def assert_cut(machine, job):
    result = await machine.call("read_job", job=job, wait_s=60)
    assert (result["status"], result["exit_code"]) == ("exited", 1), result
    return result


@pytest.mark.lane(both_jails=True)
@pytest.mark.nested
async def test_an_allowed_host_is_reached_and_another_is_denied_also_in_a_fork(tools, world):
    parent = await tools.create(egress=[API])
    result = await parent.exec(f"curl -sS https://{API}/; {get(DOCS)}")
    assert result["stdout"] == f"hello from {API}\n"
    assert "Name or service not known" in result["stderr"]
    assert result["effects"] == {
        "hosts_reached": [API],
        "hosts_denied": [DOCS],
        "denials": [
            {
                "host": DOCS,
                "rule": "not in this machine's egress",
                "remedy": f'Call set_egress(machine="{parent.name}", allow=["{API}", "{DOCS}"]).',
            }
        ],
    }
    assert [seen.host for seen in world.servers.requests] == [API]

    child = await parent.fork()
    assert await reaches(child, API)
    await child.call("set_egress", allow=[DOCS])
    assert await reaches(child, DOCS)
    assert not await reaches(child, API)
    assert await reaches(parent, API)
    assert not await reaches(parent, DOCS)


async def test_a_denied_name_never_reaches_the_hosts_resolver(tools, world):
    machine = await tools.create()
    assert not await reaches(machine, API)
    await machine.call("set_egress", allow=["*.unpinned.test"])
    assert (await machine.exec("getent hosts data.denied.test"))["exit_code"] == 2
    await machine.run("getent hosts only-looked-up.unpinned.test")
    assert world.servers.lookups == []

    world.servers.names.add("inside.unpinned.test")
    result = await machine.exec(get("inside.unpinned.test"))
    assert "a loopback address" in result["effects"]["denials"][0]["rule"]
    assert set(world.servers.lookups) == {"inside.unpinned.test"}
    assert world.servers.requests == []


async def test_root_finds_no_other_way_out(tools, world):
    machine = await tools.create(egress=[API, DATABASE])
    fake_ip = (await machine.run(f"getent hosts {API}")).split()[0]
    spoof = f"echo '{fake_ip} {DOCS}' >> /etc/hosts; {get(DOCS)}"
    assert "Host must be the name" in await machine.run(spoof, user="root")
    # The island's own servers, by way of the tap's other end and of an address that it routes.
    for address in ("$(ip route | awk '/default/ {print $3}')", "10.1.2.3"):
        assert "hello" not in (await machine.exec(get(API, address), user="root"))["stdout"]
    (denial,) = (await machine.exec(f"{dial(f'{API}:5432')}; cat <&3"))["effects"]["denials"]
    assert denial["rule"] == "beyond egress.allow in the policy"
    assert world.servers.requests == []

    with world.island.listen(443, socket.SOCK_DGRAM) as quic:
        answers = await machine.run('python3 -c "$PROBE" ' + API, env={"PROBE": PROBE}, user="root")
        assert answers.split() == ["udp:refused", "icmp:silent", "ipv6:unreachable"]
        with pytest.raises(BlockingIOError):
            quic.recv(1, socket.MSG_DONTWAIT)
    assert await reaches(machine, API)


PROBE = """
import socket, sys
ping = bytes.fromhex("0800f7ff00000000")
def attempt(name, family, kind, protocol, address, packet):
    with socket.socket(family, kind, protocol) as probe:
        probe.settimeout(1)
        try:
            probe.connect(address)
            probe.send(packet)
            probe.recv(100)
            outcome = "answered"
        except OSError as error:
            outcome = {None: "silent", 111: "refused"}.get(error.errno, "unreachable")
        print(f"{name}:{outcome}")
attempt("udp", socket.AF_INET, socket.SOCK_DGRAM, 0, (sys.argv[1], 443), b"x")
attempt("icmp", socket.AF_INET, socket.SOCK_RAW, 1, (sys.argv[1], 0), ping)
attempt("ipv6", socket.AF_INET6, socket.SOCK_DGRAM, 0, ("2001:db8::1", 443), b"x")
"""


async def test_taking_a_host_away_closes_its_connections_and_no_other(tools):
    machine = await tools.create(egress=[API, DATABASE])
    job = await hold_a_connection(machine)
    await machine.call("set_egress", allow=[DATABASE])
    assert not await reaches(machine, API)
    assert (await machine.call("read_job", job=job, wait_s=0))["status"] == "running"
    assert (await machine.call("set_egress", allow=[]))["egress"] == []
    assert DATABASE in (await assert_cut(machine, job))["effects"]["hosts_denied"]


@pytest.mark.slow
async def test_a_tightened_policy_binds_a_running_machine_with_no_call(tools, world):
    machine = await tools.create(egress=["*.example.com", DATABASE])
    job = await hold_a_connection(machine)
    world.set_policy(allow=[API])
    await until(lambda: not world.servers.echoes)
    await assert_cut(machine, job)
    assert (await tools.listed())[machine.name]["egress"] == [API]
    assert await reaches(machine, API)
    (denial,) = (await machine.exec(get(DOCS)))["effects"]["denials"]
    assert denial["rule"] == "beyond egress.allow in the policy"
    assert f"firecell policy allow {DOCS}" in denial["remedy"]


@pytest.mark.slow
async def test_going_back_gives_back_no_egress_and_ends_old_connections(tools):
    machine = await tools.create(egress=[API, DOCS, DATABASE], egress_ceiling=[API, DOCS, DATABASE])
    job = await hold_a_connection(machine)
    child = await machine.fork()
    await assert_cut(child, job)
    assert (await machine.call("read_job", job=job, wait_s=0))["status"] == "running"
    await machine.call("send_to_job", job=job, signal="KILL")

    await machine.call("checkpoint", name="wide")
    await machine.call("save_snapshot", name="bounded")
    await machine.call("set_egress", allow=[API])
    await machine.call("restore_checkpoint", name="wide")
    assert await reaches(machine, API)
    assert not await reaches(machine, DOCS)
    dry_run = await machine.exec(get(API), rollback="always")
    assert dry_run["effects"]["hosts_reached"] == [API]
    await machine.call("suspend_machine", hibernate=True)
    assert await reaches(machine, API)

    heir = await tools.create(from_snapshot="bounded")
    assert not await reaches(heir, API)
    for each in (child, heir):
        assert "egress_ceiling" in await each.error("set_egress", allow=["other.example.com"])
        await each.call("set_egress", allow=[DOCS])
        assert await reaches(each, DOCS)
    await tools.call("delete_saved_state", name="bounded")


@pytest.mark.engine(runs_linux=False)
async def test_waking_ends_a_connection_whose_data_was_never_acknowledged(tools):
    """Without its address the guest gets no acknowledgement. It has that again when it wakes."""
    machine = await tools.create(egress=[DATABASE])
    cut_off = "ip addr del $(ip -4 -o addr show scope global | awk '{print $4, \"dev\", $2}')"
    script = HOLD.replace("touch greeted", f"{cut_off} && echo lost >&3 && touch /tmp/sent")
    job = (await machine.exec(script, user="root", wait_s=0))["job"]
    await machine.run("until [ -e /tmp/sent ]; do sleep 0.05; done", wait_s=20)
    await machine.call("suspend_machine", hibernate=True)
    assert "reset by peer" in (await assert_cut(machine, job))["stderr"]


@pytest.mark.slow
async def test_with_the_daemon_killed_a_guest_reaches_nothing(tools, world):
    machine = await tools.create(egress=[API, DATABASE])
    job = await hold_a_connection(machine)
    address = (await machine.run(f"getent hosts {API}")).split()[0]
    await machine.run(f"while :; do ({get(API, address)}); sleep 0.1; done >/dev/null 2>&1 &")
    await until(lambda: world.servers.requests)

    world.sandbox.kill_daemon()
    await until(lambda: not world.servers.echoes)
    refused = await until(lambda: resets_sent(world, machine))
    world.forget()
    await until(lambda: resets_sent(world, machine) >= refused + 3)
    assert world.servers.requests == []

    await assert_cut(machine, job)  # This starts another daemon, which adopts the machine.
    await until(lambda: world.servers.requests)
    assert not await reaches(machine, DOCS)


def resets_sent(world, machine):
    """By the kernel, in the machine's namespace, so the guest is known to be trying."""
    table = processes.read_gateway_table(world.sandbox.vmm(machine.name), "snmp")
    names, values = (line.split() for line in table.splitlines() if line.startswith("Tcp:"))
    return int(values[names.index("OutRsts")])


@pytest.mark.slow
async def test_uploads_and_half_close_arrive_whole_until_the_allowance_is_spent(tools, world):
    world.set_policy(egress="max_upload_mib = 12")
    machine = await tools.create(egress=[API, DATABASE])
    half_close = (
        "import socket; s = socket.create_connection(('db.example.com', 5432)); s.send(b'a\\n');"
        "s.shutdown(socket.SHUT_WR); print(s.makefile().read().split())"
    )
    assert await machine.run(f'python3 -c "{half_close}"') == "['ready', 'a', 'bye']\n"
    digest = await machine.run("head -c 8M /dev/urandom > big; sha256sum big")
    upload = f"curl -sS --data-binary @big https://{API}/"
    assert await machine.run(upload, rollback="always") == digest.split()[0]
    (denial,) = (await machine.exec(upload))["effects"]["denials"]
    assert "max_upload_mib (12)" in denial["rule"]


async def test_entries_are_tidied_and_a_bad_one_changes_nothing(tools):
    machine = await tools.create(egress=[" HTTPS://API.Example.com./ ", "bücher.example.com"])
    egress = [API, "xn--bcher-kva.example.com"]
    assert (await tools.listed())[machine.name]["egress"] == egress
    assert "allow.1" in await machine.error("set_egress", allow=[DOCS, "exa mple.com"])
    assert "@pip" in await machine.error("set_egress", allow=["@pipp"])
    assert (await tools.listed())[machine.name]["egress"] == egress
