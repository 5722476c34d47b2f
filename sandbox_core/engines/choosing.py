"""Which engine a host uses. A device that opens proves nothing, so a guest is really booted."""

import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import anyio
from anyio import to_thread

from policies.limits import Boundary
from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import Config
from sandbox_core.engines.bundle import Size
from sandbox_core.engines.catalog import CAPABILITIES, EngineName
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.engines import Engines
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import GUEST_FAULTS, Guest, describe_fault, remove_bundles
from sandbox_core.engines.vmm.firecracker_release import fetch_release, find_release
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.guest.client import Command
from sandbox_core.home import Home
from sandbox_core.images.kit import Kit
from sandbox_core.system import packages
from sandbox_core.system.locks import take_turn
from sandbox_core.system.probes import kvm_obstacle
from sandbox_core.system.process import host_boot

FALLBACK: EngineName = "qemu"

_REQUIREMENTS: dict[EngineName, list[packages.Requirement]] = {
    "firecracker": [],
    "gvisor": [packages.NSENTER, packages.QEMU],
    "qemu": [packages.QEMU],
}
_TRIAL_SIZE = Size(vcpus=1, memory_mib=256, disk_gib=1)
_TRIAL_BOOT_TIMEOUT_S: dict[EngineName, float] = {"firecracker": 20, "gvisor": 60, "qemu": 120}
_TRIAL_COMMAND_S = 30
_FAILURE_STANDS_S = 3600
_TRIAL_LOCK_WAIT_S = 600


@dataclass(frozen=True)
class Choice:
    engine: EngineName
    reason: str
    # If not, it may not even be installed.
    has_passed_trial: bool = False

    @property
    def boundary(self) -> Boundary:
        return CAPABILITIES[self.engine].boundary

    @property
    def has_fallback(self) -> bool:
        """Whether some machines need `FALLBACK` instead."""
        able = CAPABILITIES[self.engine]
        return not (able.runs_linux and able.keeps_disk)

    @property
    def requirements(self) -> list[packages.Requirement]:
        return _REQUIREMENTS[self.engine]


def lacks_kvm(config: Config) -> bool:
    """Blocks. Whether that is known before any trial."""
    return (
        kvm_obstacle() is not None if config.backend == "auto" else config.backend != "firecracker"
    )


def certain_requirements(config: Config) -> list[packages.Requirement]:
    """Blocks. Those of the engines that this host will use, if that is known before any trial."""
    return [packages.QEMU] if lacks_kvm(config) else []


async def choose(
    engines: Engines,
    kit: Kit,
    progress: Progress,
    *,
    afresh: bool = False,
    fetch: bool = True,
    get_gvisor: Callable[[], Awaitable[str | None]] | None = None,
) -> Choice:
    """Firecracker if it works here, else gVisor, else QEMU. Only `auto` ever moves on like that.

    With `afresh`, no earlier trial counts. Without `fetch`, Firecracker is never downloaded.
    Getting gVisor can take minutes, so only `setup` gives `get_gvisor`, which says what failed.
    """

    async def gvisor_obstacle() -> str | None:
        if get_gvisor and (failure := await get_gvisor()):
            return failure
        try:
            failure = await _remembered_trial(await engines.get("gvisor"), kit, progress, afresh)
        except FirecellError as error:
            return error.message
        return failure and f"A trial on gVisor failed: {failure}."

    wanted = engines.config.backend
    if wanted == "qemu":
        return Choice("qemu", "The backend is set to qemu.")
    if wanted == "gvisor":
        if not afresh:
            return Choice("gvisor", "The backend is set to gvisor.")
        if failure := await gvisor_obstacle():
            raise not_ready(f"The backend is set to gvisor. {failure}")
        return Choice("gvisor", "The backend is set to gvisor.", has_passed_trial=True)
    obstacle = await to_thread.run_sync(kvm_obstacle)
    if obstacle is None and engines.config.firecracker_directory is None:
        obstacle = await _release_obstacle(engines, progress, fetch)
    if obstacle is None:
        firecracker = await engines.get("firecracker")
        if wanted == "firecracker" and not afresh:
            return Choice("firecracker", "The backend is set to firecracker.")
        failure = await _remembered_trial(firecracker, kit, progress, afresh)
        if failure is None:
            reason = "KVM booted and restored a trial guest."
            return Choice("firecracker", reason, has_passed_trial=True)
        obstacle = f"A trial on KVM failed: {failure}."
    if wanted == "firecracker":
        raise not_ready(f"The backend is set to firecracker. {obstacle}")
    if failure := await gvisor_obstacle():
        return Choice("qemu", f"{obstacle}\n{failure}")
    return Choice("gvisor", obstacle, has_passed_trial=True)


async def _release_obstacle(engines: Engines, progress: Progress, fetch: bool) -> str | None:
    try:
        if fetch:
            await fetch_release(engines.cache, progress)
        elif await to_thread.run_sync(find_release, engines.cache) is None:
            return "KVM may work here, but Firecracker is not installed. Run `firecell setup`."
    except FirecellError as error:
        return f"KVM may work here, but Firecracker could not be had. {error.message}"
    return None


async def _remembered_trial(
    engine: Engine, kit: Kit, progress: Progress, afresh: bool
) -> str | None:
    """A success stands until the host reboots or the engine changes.

    A failure stands for an hour, and takes two tries: the host may only have been busy.
    """
    memo = anyio.Path(engine.home.path / f"{engine.capabilities.boundary}-trial.json")
    key = f"{await to_thread.run_sync(host_boot)} {engine.version}"
    if not afresh:
        with suppress(OSError, ValueError, LookupError, TypeError):
            failure, tried_at = json.loads(await memo.read_bytes())[key]
            if failure is None or time.time() - tried_at < _FAILURE_STANDS_S:
                return None if failure is None else str(failure)
    failure = await trial(engine, kit, progress)
    failure = failure and await trial(engine, kit, progress)
    await memo.write_text(json.dumps({key: (failure, time.time())}), encoding="utf-8")
    return failure


async def trial(engine: Engine, kit: Kit, progress: Progress) -> str | None:
    """Boot a guest, restore it, pause it, and restore it again. Returns what failed, if any."""
    await progress(f"Trying a boot and a restore on {engine.name} {engine.version}")
    # Apart from the daemon's bundles, since `setup` and `doctor` run beside a daemon.
    scratch = Home(engine.home.path / "trial")
    await to_thread.run_sync(scratch.create)
    async with take_turn(scratch.lock, _TRIAL_LOCK_WAIT_S, "trying a machine", progress):
        return await _trial(replace(engine, home=scratch), kit)


async def _trial(engine: Engine, kit: Kit) -> str | None:
    guest: Guest | None = None
    try:
        guest = await engine.boot(kit, _TRIAL_SIZE, _TRIAL_BOOT_TIMEOUT_S[engine.name])
        saved = engine.unused_bundle()
        await guest.save_as_template(saved)
        await guest.destroy()
        guest = await engine.restore(saved, guest.manifest)
        word = guest.new_name = os.urandom(4).hex()
        await guest.settle()
        await _expect(guest, "write", "echo $HOSTNAME | tee /dev/shm/word word", f"{word}\n")
        await guest.pause()
        await guest.settle()
        # A guest that was itself restored, so that only what changed since may be saved.
        saved = engine.unused_bundle()
        await guest.begin_save(saved, final=False)
        await guest.freeze(saved.name, [], sync=False)
        await guest.capture(saved, final=False)
        await guest.complete_save(saved)
        await guest.destroy()
        guest = await engine.restore(saved, guest.manifest)
        await guest.settle()
        await _expect(guest, "read", "cat /dev/shm/word word", f"{word}\n" * 2)
    except GUEST_FAULTS as error:
        return describe_fault(error)
    finally:
        if guest is not None:
            await guest.destroy()
        # Also whatever a trial that was killed left here.
        await remove_bundles(engine.home, keep=lambda _: False)
    return None


async def _expect(guest: Guest, job: str, command: str, output: str) -> None:
    report = await guest.agent.start(job, Command(command), _TRIAL_COMMAND_S)
    if report.stdout.head != output.encode():
        raise EngineError(f"a restored guest could not {job} its files and memory")
