"""What every engine must do. scripts/test runs it on each."""

import dataclasses
import functools
import hashlib
import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

import anyio
import psutil
import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.config import load_config
from sandbox_core.engines.bundle import SOCKETS, Size
from sandbox_core.engines.engines import open_engines
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.layers import client as layers
from sandbox_core.engines.layers.server import PROCESS_NAME
from sandbox_core.engines.vmm import files
from sandbox_core.guest import client
from sandbox_core.guest.agent.codec import SYNC, Frame, encode
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.guest.client import Command
from sandbox_core.home import cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit
from sandbox_core.machines.provisioning.templates import warm_up
from tests.support import processes
from tests.support.clock import scaled
from tests.support.engines import ABLE, DROP_CACHES, MEMORY, STATE, files_of, read_saved, stored_mib
from tests.support.homes import open_home

pytestmark = [pytest.mark.anyio, pytest.mark.lane(both_jails=True)]

job_numbers = itertools.count()


async def run(guest, command, user="root"):
    report = await guest.agent.start(f"j{next(job_numbers)}", Command(command, user), scaled(60))
    assert report.end.exit_code == 0, report.stderr.head
    return report.stdout.head.decode()


class Bench:
    """One booted and saved guest, from which each test restores its own."""

    def __init__(self, sandbox, engines, engine, template, manifest):
        self.sandbox = sandbox
        self.engines = engines
        self.engine = engine
        self.template = template
        self.manifest = manifest
        self.started = []

    async def start(self, saved=None, name="restored", engine=None):
        guest = await (engine or self.engine).restore(saved or self.template, self.manifest)
        self.started.append(guest)
        guest.new_name = name
        await guest.settle()
        return guest

    async def save(self, guest):
        saved = self.engine.unused_bundle()
        await guest.begin_save(saved, final=False)
        await guest.capture(saved, final=False)
        await guest.settle()
        await guest.complete_save(saved)
        return saved

    def bundles(self):
        return set(self.sandbox.home.bundles.iterdir())


@pytest.fixture(scope="module")
async def module_bench():
    with open_home() as sandbox:
        config, cache = load_config(sandbox.home), Cache(cache_directory())
        kit = await ensure_kit(cache, config.debian_mirror, ignore_progress)
        async with open_engines(sandbox.home, cache, config) as engines:
            engine = await engines.get(config.backend)
            guest = await engine.boot(kit, Size(vcpus=1, memory_mib=256, disk_gib=1))
            try:
                await warm_up(guest)
                template = engine.unused_bundle()
                await guest.save_as_template(template)
            finally:
                await guest.destroy()
            yield Bench(sandbox, engines, engine, template, guest.manifest)


@pytest.fixture
async def bench(module_bench):
    yield module_bench
    while module_bench.started:
        await module_bench.started.pop().destroy()
    assert module_bench.sandbox.vmms() == []


async def test_restored_guests_share_nothing_and_leave_the_template_unchanged(bench):
    def digest():
        return hashlib.sha1(read_saved(bench.template / MEMORY)).digest()

    before = digest()
    one, two = await bench.start(name="one"), await bench.start(name="two")
    identity = (
        "cat /proc/sys/kernel/random/{uuid,boot_id} /etc/machine-id /etc/hostname; "
        "od -An -N16 -tx1 /dev/urandom"
    )
    first, second = [(await run(guest, identity)).splitlines() for guest in (one, two)]
    assert (first[3], second[3]) == ("one", "two")
    assert len({*first, *second}) == 10

    await run(one, "echo one > /on-disk; echo one > /run/in-memory; sync")
    await run(two, "echo two > /on-disk; sync; test ! -e /run/in-memory")
    reread = f"{DROP_CACHES}; cat /on-disk"
    assert (await run(one, reread), await run(two, reread)) == ("one\n", "two\n")
    assert digest() == before


async def test_a_paused_guest_stands_still_and_its_clock_is_set_afterwards(bench):
    guest = await bench.start()
    await guest.pause()
    with pytest.raises(UnresponsiveError):
        await guest.agent.ping(timeout_s=3 / scaled(1))
    await guest.resume()
    if ABLE.runs_linux:
        await run(guest, "date -s 2001-01-01")
    before = time.time()
    await guest.agent.refresh(None)
    assert before <= float(await run(guest, "echo $EPOCHREALTIME")) <= time.time() + 1


async def test_each_save_has_the_memory_disk_and_jobs_of_its_moment(bench):
    guest = await bench.start()
    await run(guest, "mkfifo /run/go")
    waiting = Command("secret=$RANDOM$RANDOM; echo $secret; read < /run/go; echo $secret", "root")
    await guest.agent.start("waiting", waiting, 0)
    await run(guest, "echo first | tee /on-disk > /run/in-memory")
    first = await bench.save(guest)
    await run(guest, "echo second | tee -a /on-disk >> /run/in-memory")
    second = await bench.save(guest)

    outputs = set()
    both = "first\nsecond\n"
    for each, lines in (
        (guest, both),
        (await bench.start(first), "first\n"),
        (await bench.start(second), both),
    ):
        assert await run(each, "cat /on-disk /run/in-memory; echo > /run/go") == 2 * lines
        outputs.add((await each.agent.wait("waiting", scaled(30))).stdout.head)
    (output,) = outputs
    before, after = output.split()
    assert before == after


async def test_a_save_holds_only_used_memory_also_with_diff_snapshots_off(bench):
    home = bench.sandbox.home
    config = load_config(home).model_copy(update={"diff_snapshots": False})
    async with open_engines(home, Cache(cache_directory()), config) as engines:
        guest = await bench.start(engine=await engines.get(config.backend))
    await run(guest, "echo whole > /run/note")
    saved = await bench.save(guest)
    assert stored_mib(*files_of(saved / MEMORY)) < 0.75 * bench.manifest.size.memory_mib
    assert await run(await bench.start(saved), "cat /run/note") == "whole\n"


@pytest.mark.engine(runs_linux=True)
async def test_saves_are_right_after_one_that_was_left_unfinished(bench):
    guest = await bench.start()
    await run(guest, "echo first > /run/note")
    unfinished = bench.engine.unused_bundle()
    await guest.begin_save(unfinished, final=False)
    await guest.capture(unfinished, final=False)
    await guest.settle()
    unfinished.remove()
    # As if the daemon had died while Firecracker wrote. It then gives all of memory, once.
    for line, loses_track in (("second", False), ("third", True), ("fourth", False)):
        if loses_track:
            (guest.bundle / "tracking").unlink(missing_ok=True)
        await run(guest, f"echo {line} >> /run/note")
        saved = await bench.save(guest)
    assert (guest.bundle / "tracking").exists() == (ABLE.boundary == "kvm")
    assert await run(await bench.start(saved), "cat /run/note") == "first\nsecond\nthird\nfourth\n"


async def test_another_daemon_can_adopt_a_guest_that_was_left_in_mid_frame(bench):
    guest = await bench.start()
    await run(guest, "echo kept > /run/note")
    await guest.agent.aclose()
    async with await guest.connect_agent() as stream:
        await stream.send(SYNC + encode(Frame({"id": 1, "op": "ping"}, bytes(5000)))[:-4000])
    await guest.release()

    adopted = await bench.engines.adopt(guest.bundle, bench.manifest)
    bench.started.append(adopted)
    assert await run(adopted, "cat /run/note") == "kept\n"
    await adopted.stop()
    assert await bench.engines.adopt(guest.bundle, bench.manifest) is None


@pytest.mark.engine(runs_linux=True)
@pytest.mark.parametrize("has_fuse", [True, False])
@pytest.mark.nested(both_jails=True)
async def test_the_vmm_is_jailed(bench, has_fuse):
    guest = await bench.start(engine=dataclasses.replace(bench.engine, has_fuse=has_fuse))
    (vmm,) = processes.vmms(guest.bundle.path)
    proc = Path(f"/proc/{vmm.pid}")
    status = dict(line.split(":", 1) for line in (proc / "status").read_text().splitlines())

    assert 0 not in vmm.uids()
    assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
    assert (status["Seccomp"].strip(), status["NoNewPrivs"].strip()) == ("2", "1")
    assert set(vmm.environ()) <= {"PWD"}
    for kind in ("mnt", "net", "pid", *(["user"] if os.geteuid() else [])):
        assert os.readlink(proc / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    if os.geteuid() == 0:
        (other,) = processes.vmms((await bench.start()).bundle.path)
        assert other.uids().real != vmm.uids().real

    root = proc / "root"
    assert not {"etc", "home", "root", "proc", "sys", "var", "tmp"} & set(os.listdir(root))
    writable = {
        name
        for name in os.listdir(root / "vm")
        if not os.statvfs(root / "vm" / name).f_flag & os.ST_RDONLY
    }
    served = {name for name in files.LAYERED if layers.is_served(guest.bundle / name)}
    assert writable == {files.DISK, files.NEW_MEMORY, files.NEW_STATE, SOCKETS, *served}
    assert set(os.listdir(root / "vm")) == {*writable, *files.BOOT_FILES, *ABLE.layout.saved}
    descriptors = {os.readlink(each) for each in (proc / "fd").iterdir()}
    assert not any("sqlite" in each or "daemon" in each or "pipe" in each for each in descriptors)
    for each in (proc / "fd").iterdir():
        if os.readlink(each).endswith("/memory") and files.MEMORY not in served:
            assert not each.lstat().st_mode & 0o200, "the shared memory is open for writing"
            assert os.statvfs(each).f_flag & os.ST_RDONLY


@pytest.mark.engine(runs_linux=True)
async def test_a_layer_server_is_confined_and_its_guest_ends_with_it(bench):
    guest = await bench.start()
    servers = [p for p in psutil.Process(guest.process.pid).children() if p.name() == PROCESS_NAME]
    assert len(servers) == sum(layers.is_served(guest.bundle / name) for name in files.LAYERED) > 0
    (vmm,) = processes.vmms(guest.bundle.path)
    for server in servers:
        proc = Path(f"/proc/{server.pid}")
        status = dict(line.split(":", 1) for line in (proc / "status").read_text().splitlines())
        assert (int(status["CapPrm"], 16), status["NoNewPrivs"].strip()) == (0, "1")
        assert (proc / "root").samefile(guest.bundle.path)
        is_hidden = os.readlink(proc / "ns/pid") != os.readlink(f"/proc/{vmm.pid}/ns/pid")
        assert is_hidden or server.uids().real != vmm.uids().real
    with pytest.raises(PermissionError):
        os.truncate(f"/proc/{vmm.pid}/root/vm/{files.DISK}", 0)

    command = functools.partial(run, guest, "true")
    assert await first_of(guest.attend, command) is command
    servers[0].kill()
    with anyio.fail_after(scaled(10)):
        await guest.attend()


@pytest.mark.engine(runs_linux=True)
async def test_states_pass_between_hosts_with_fuse_and_without(bench):
    saved, expected = bench.template, ""
    for number, has_fuse in enumerate((False, False, True)):
        guest = await bench.start(
            saved, engine=dataclasses.replace(bench.engine, has_fuse=has_fuse)
        )
        for step in "ab" if number == 0 else "a":
            await run(guest, f"echo {number}{step} | tee -a /on-disk >> /run/in-memory; sync")
            saved, expected = await bench.save(guest), f"{expected}{number}{step}\n"
        assert (saved / files.DISK).exists() == (saved / files.MEMORY).exists() == (not has_fuse)
        await guest.destroy()
    reread = f"{DROP_CACHES}; cat /on-disk /run/in-memory"
    assert await run(await bench.start(saved), reread) == 2 * expected


@pytest.mark.engine(boundary="gvisor")
async def test_gvisor_is_jailed(bench):
    guest = await bench.start()
    (runsc,) = processes.vmms(guest.bundle.path)
    sandbox = next(each for each in runsc.children() if each.cmdline()[:1] == ["runsc-sandbox"])

    def status(process):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}

    for process in (runsc, *runsc.children(recursive=True)):
        assert 0 not in process.uids()
        assert (status(process)["Seccomp"], status(process)["NoNewPrivs"]) == ("2", "1")
        for kind in ("mnt", "net", "pid", "user", "ipc"):
            theirs = os.readlink(f"/proc/{process.pid}/ns/{kind}")
            assert theirs != os.readlink(f"/proc/self/ns/{kind}")
    assert int(status(sandbox)["CapEff"], 16) == int(status(sandbox)["CapPrm"], 16) == 0
    assert runsc.environ() == {}
    if os.geteuid() == 0:
        (other,) = processes.vmms((await bench.start()).bundle.path)
        assert other.uids().real != runsc.uids().real

    root = Path(f"/proc/{runsc.pid}/root")
    assert not {"etc", "home", "root", "usr", "var"} & set(os.listdir(root))
    is_writable = {
        name: not os.statvfs(root / name).f_flag & os.ST_RDONLY
        for name in (".", "runsc", "gvisor-bin", "vm", "vm/work")
    }
    assert [name for name in is_writable if is_writable[name]] == ["vm/work"]
    assert set(os.listdir(f"/proc/{sandbox.pid}/root")) <= {"etc", "proc"}
    opened = {os.readlink(each): each for each in Path(f"/proc/{sandbox.pid}/fd").iterdir()}
    assert not any("sqlite" in each or "daemon" in each for each in opened)
    disks = [path for name, path in opened.items() if name.endswith(".erofs")]
    assert [os.statvfs(each).f_flag & os.ST_RDONLY for each in disks] == [os.ST_RDONLY] * 3


async def test_files_outlive_the_release_that_saved_them(bench):
    guest = await bench.start()
    change = (
        "cd /root; echo kept > file; ln file hard; ln -s file soft; mkfifo pipe; chown 7:8 file; "
        "chmod 4711 file; truncate -s 100M sparse; echo end >> sparse; rm /etc/issue; "
        "rm -r /etc/apt; mkdir /etc/apt; touch $'bad\\xff' $(printf 'long%.0s' {1..60}); "
        'python3 -c \'import os; os.setxattr("file", "user.note", b"\\0\\xff")\'; sync'
    )
    look = (
        "cd /root; stat -c '%N %a %u %g %h %s %y' * | cat -v; cksum file sparse; ls -A /etc/apt; "
        'test ! -e /etc/issue && python3 -c \'import os; print(os.getxattr("file", "user.note"))\''
    )
    await run(guest, change)
    before, saved = await run(guest, look), await bench.save(guest)
    booted = await bench.engine.boot_from_disk(saved, bench.manifest, birth=None, consume=False)
    bench.started.append(booted)
    await booted.settle()
    assert await run(booted, look) == before


async def test_the_guest_reaches_its_namespace_and_no_further(bench):
    guest = await bench.start()
    (vmm,) = processes.vmms(guest.bundle.path)
    routes = processes.read_gateway_table(vmm, "route").splitlines()[1:]
    assert {route.split()[0] for route in routes} == {"tap0"}

    # The refusal comes from the far end of the tap, where our own listener is not to be found.
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        await (await anyio.connect_tcp("127.0.0.1", port)).aclose()
        output = await run(guest, f"! (: </dev/tcp/100.127.255.1/{port}) 2>&1")
    assert "Connection refused" in output


async def test_a_failed_restore_says_so_and_leaves_nothing(bench):
    broken = bench.engine.unused_bundle()
    broken.create_like(bench.template, bench.manifest)
    broken.link_from(bench.template, *bench.template.state_names() - {STATE})
    (broken / STATE).write_bytes(b"not a state" * 100)
    broken.seal(STATE)
    before = bench.bundles()
    with pytest.raises(EngineError):
        await bench.start(broken)
    assert bench.bundles() == before


async def test_a_restore_that_is_cancelled_at_any_point_leaves_nothing(bench):
    before = bench.bundles(), len(os.listdir("/proc/self/fd")), set(processes.descendants())
    cancelled = 0
    for delay_s in (0.0005 * 1.6**step for step in itertools.count()):
        with anyio.move_on_after(delay_s) as scope:
            await (await bench.engine.restore(bench.template, bench.manifest)).destroy()
        assert bench.bundles() == before[0]
        if not scope.cancelled_caught:
            break
        cancelled += 1
    assert cancelled >= 3
    assert len(os.listdir("/proc/self/fd")) == before[1]
    processes.assert_gone(set(processes.descendants()) - before[2])


@pytest.mark.engine(runs_linux=True)
async def test_the_clock_is_right_after_the_host_has_slept(bench, monkeypatch):
    async def guest_time(job):
        report = await guest.agent.start(job, Command("echo $EPOCHREALTIME"), scaled(30))
        return float(report.stdout.head)

    guest = await bench.start()
    assert abs(await guest_time("before") - time.time()) < scaled(5)
    slept = SimpleNamespace(
        time=lambda: time.time() + 3600,
        time_ns=lambda: time.time_ns() + 3600 * 10**9,
        monotonic=time.monotonic,
    )
    monkeypatch.setattr(client, "time", slept)
    assert abs(await guest_time("after") - slept.time()) < scaled(5)
