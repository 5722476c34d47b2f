"""The interface that Firecracker and QEMU share, and the process handling common to both."""

import fcntl
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import anyio
from anyio import to_thread
from anyio.abc import ByteStream, UNIXSocketStream

from policies.output import clean_line
from sandbox_core.engines import bundle as files
from sandbox_core.engines import cgroups, jail
from sandbox_core.engines.bundle import BackendName, Bundle, Size
from sandbox_core.engines.errors import VmmError
from sandbox_core.engines.launch_plan import Plan
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.listeners import Listeners
from sandbox_core.guest.agent import libc
from sandbox_core.system import unix
from sandbox_core.system.process import Process

Boundary = Literal["kvm", "emulated"]
BOUNDARIES: dict[BackendName, Boundary] = {"firecracker": "kvm", "qemu": "emulated"}

# What a guest has yet to write must fit in the reserve of a full host. The host caches it anyway.
_MAX_DIRTY_BYTES = 32 * files.MIB
KERNEL_ARGUMENTS = f"console=ttyS0 quiet panic=-1 pci=off sysctl.vm.dirty_bytes={_MAX_DIRTY_BYTES}"
START_TIMEOUT_S = 30
CONTROL_TIMEOUT_S = 10
SAVE_TIMEOUT_S = 300

_PROCESS_FILE = "process"
_KILL_TIMEOUT_S = 30
_SOCKET_POLL_S = 0.001
_MAX_SOCKET_POLL_S = 0.1
_MAX_STATE_BYTES = 16 * 1024 * 1024
_LOG_BYTES = 64 * 1024
_QUOTED_LOG_BYTES = 600
# What a kernel says when it is asked to restart, and not when it panics.
_REBOOT_LINE = b"reboot: Restarting system"
_OOPS_LINE = re.compile(rb"(?:Oops|BUG|RIP|RSP|CR2|Comm|Kernel panic)[: ][^\n]{0,150}")

_Backend = TypeVar("_Backend", bound="Backend")


class DiskUse(NamedTuple):
    """Of a guest's writable disk, by the host's account."""

    inode: int
    size_bytes: int
    # Also by a write that failed.
    touched_at_ns: int
    # Since its VMM started.
    written_bytes: int


class Vmm(ABC, Generic[_Backend]):
    """One jailed VMM process, running one live bundle.

    Begin with `boot`, `restore` or `adopt`. End with `kill`, also if that failed, or with
    `release` to leave the process for a later daemon.
    """

    # Where the VMM sees its bundle.
    _inside: ClassVar[Path] = jail.JAIL

    def __init__(
        self, bundle: Bundle, size: Size, means: tuple[_Backend, Launcher] | None = None
    ) -> None:
        """Adopting needs no `means`, so a machine outlives the removal of its VMM's program."""
        self.bundle = bundle
        self.size = size
        self.listeners = Listeners()
        self._means = means
        self._process: Process | None = None
        # The VMM's own, within its jail. Known once it has been spoken to.
        self._pid: int | None = None
        self._cgroups: list[Path] = []
        self._log: int | None = None

    @abstractmethod
    async def boot(self) -> None:
        """Start the kernel. The agent answers some time later."""

    @abstractmethod
    async def restore(self) -> None:
        """Load the bundle's memory and state, and stay paused."""

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    async def resume(self) -> None: ...

    async def is_stalled(self) -> bool:
        """Whether it has paused by itself, with a write for which the host had no room."""
        return False

    def disk_use(self) -> DiskUse:
        """Blocks. Raises OSError."""
        status, written_bytes = (self.bundle / files.DISK).stat(), 0
        with suppress(OSError):  # Not every kernel keeps this count.
            counts = Path(f"/proc/{self._pid}/io").read_text("ascii").split()
            written_bytes = int(counts[counts.index("write_bytes:") + 1])
        return DiskUse(status.st_ino, status.st_blocks * 512, status.st_mtime_ns, written_bytes)

    @abstractmethod
    async def save(self, target: Bundle) -> None:
        """While paused, capture the state and the changed memory for `complete_save`.

        `target`'s memory must start as a copy of this bundle's. Making the copy is the slow part,
        and needs no pause. Connections to the agent are of no use afterwards.
        """

    def complete_save(self, target: Bundle) -> None:
        """The rest of a save, for which the guest can run again. Blocks."""
        with (self.bundle / files.NEW_STATE).open("rb") as file:
            state = file.read(_MAX_STATE_BYTES + 1)
        if len(state) > _MAX_STATE_BYTES:
            raise VmmError("the VMM saved a state that is too large")
        (target / files.STATE).write_bytes(state)
        os.truncate(target / files.MEMORY, self.size.memory_mib * files.MIB)
        target.seal(files.STATE, files.MEMORY)

    @abstractmethod
    async def connect_agent(self) -> ByteStream:
        """Raises ConnectionError if it is worth trying again. The caller sets the deadline."""

    @abstractmethod
    def _plan(self, uid: int, *, restoring: bool) -> Plan:
        """Runs in a worker thread."""

    async def adopt(self) -> bool:
        """Take over the VMM that an earlier daemon started, if it still runs."""
        self._process = await to_thread.run_sync(find_process, self.bundle)
        if self._process is not None:
            self._cgroups = await to_thread.run_sync(cgroups.of, self.bundle)
            with suppress(OSError):  # Without its log, a reboot is taken for a crash.
                self._log = libc.pidfd_getfd(self._process.fileno(), 1)
        return self._process is not None

    async def listen(self) -> None:
        """After `boot` or `restore`, which have the listeners made in the meantime."""
        with self._step("get its network", START_TIMEOUT_S):
            await self.listeners.collect()

    async def listen_again(self, launcher: Launcher) -> None:
        """After `adopt`."""
        assert self._process is not None
        with self._step("get its network", START_TIMEOUT_S):
            await launcher.listen_again(self._process, self.listeners)
            await self.listeners.collect()

    @property
    def _backend(self) -> _Backend:
        assert self._means is not None
        return self._means[0]

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.alive

    async def wait_ended(self) -> None:
        if self._process is not None:
            await self._process.wait()

    def kill_nowait(self) -> None:
        if self._process is not None:
            self._process.send(SIGKILL)

    async def kill(self) -> None:
        if self._process is not None:
            await kill_process(self._process)
        self.release()
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(cgroups.remove, self._cgroups)

    def release(self) -> None:
        self.listeners.close()
        if self._process is not None:
            self._process.close()
        if self._log is not None:
            os.close(self._log)
        self._process = self._log = None

    def _written(self) -> bytes:
        return b"" if self._log is None else os.pread(self._log, _LOG_BYTES, 0).rstrip(b"\0")

    def keep_room_in_log(self) -> None:
        """Begin it again when it is half full. The VMM writes at the offset that we share."""
        if self._log is not None and os.lseek(self._log, 0, os.SEEK_CUR) > _LOG_BYTES // 2:
            os.pwrite(self._log, bytes(_LOG_BYTES), 0)
            os.lseek(self._log, 0, os.SEEK_SET)

    def ended_by_reboot(self) -> bool:
        """By the guest's own account."""
        return not self.alive and _REBOOT_LINE in self._written()[-_QUOTED_LOG_BYTES:]

    def last_words(self) -> str:
        """The end of what the VMM and the guest's console printed."""
        written = self._written()
        # What led to a panic says more than the registers that follow it.
        if b"Oops:" in written:
            written = b" ".join(_OOPS_LINE.findall(written))
        written = re.sub(rb"(?s)(Kernel panic[^\n]*).*", rb"\1", written)
        return clean_line(b" ".join(written[-_QUOTED_LOG_BYTES:].split()), 2 * _QUOTED_LOG_BYTES)[0]

    @contextmanager
    def _step(self, what: str, timeout_s: float) -> Iterator[None]:
        """Put a deadline on a step, and turn each way that it can fail into a `VmmError`."""
        try:
            with anyio.fail_after(timeout_s):
                yield
        except TimeoutError:
            raise VmmError(f"the VMM did not {what} within {timeout_s:g} s") from None
        except (
            ConnectionError,
            anyio.BrokenResourceError,
            anyio.EndOfStream,
            anyio.IncompleteRead,
        ) as error:
            raise VmmError(f"the VMM could not {what}: {self.last_words()}") from error

    async def _launch(self, *, restoring: bool) -> None:
        self._log = _bounded_log()
        assert self._means is not None
        async with self._means[1].slot(self.listeners) as slot:
            self._process = await slot.process()
            plan = await to_thread.run_sync(self._prepare, self._process, restoring)
            await slot.run(plan, self._log)

    def _prepare(self, process: Process, restoring: bool) -> Plan:
        process.record_in(self.bundle / _PROCESS_FILE)
        for name in (files.SOCKETS, jail.STAGE):
            (self.bundle / name).mkdir(mode=0o700)
        for name in (files.NEW_MEMORY, files.NEW_STATE):
            (self.bundle / name).touch(mode=0o600)
        uid = jail.vmm_uid(process.pid)
        for name in jail.WRITABLE:
            os.chown(self.bundle / name, uid, -1)
        plan = self._plan(uid, restoring=restoring)
        assert self._means is not None
        self._cgroups = self._means[1].cgroups.paths(self.bundle)
        plan["cgroups"] = self._means[1].cgroups.make(self.bundle, self.size)
        return plan

    async def _connect(self, name: str) -> UNIXSocketStream:
        delay_s = _SOCKET_POLL_S
        while self.alive:
            try:
                stream = await unix.connect(self.bundle / files.SOCKETS / name)
            except OSError:
                # No event marks the moment when a starting VMM begins to listen. One that has
                # spoiled its socket meets the caller's deadline, like any other that hangs.
                await anyio.sleep(delay_s)
                delay_s = min(1.1 * delay_s, _MAX_SOCKET_POLL_S)
            else:
                self._pid = unix.peer_pid(stream)
                return stream
        raise VmmError(f"the VMM has ended: {self.last_words() or 'it gave no reason'}")


class Backend(ABC):
    """An installed VMM program."""

    name: ClassVar[BackendName]
    version: str

    @property
    def boundary(self) -> Boundary:
        return BOUNDARIES[self.name]

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with anything that could change how a guest boots, or is saved."""

    @abstractmethod
    def vmm(self, bundle: Bundle, size: Size, launcher: Launcher) -> Vmm[Any]: ...


def find_process(bundle: Bundle) -> Process | None:
    return Process.recorded_in(bundle / _PROCESS_FILE)


async def kill_process(process: Process) -> None:
    """Kill a jail and wait until it is gone, even when cancelled."""
    process.send(SIGKILL)
    with anyio.move_on_after(_KILL_TIMEOUT_S, shield=True):
        await process.wait()


def _bounded_log() -> int:
    """A file in memory that cannot grow, so that a guest cannot fill the host by printing.

    Unlike a pipe it needs no reader, and the daemon may be gone for a while.
    """
    log = os.memfd_create("vmm-log", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(log, _LOG_BYTES)
    fcntl.fcntl(log, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return log
