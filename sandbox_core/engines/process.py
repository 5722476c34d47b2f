"""The jailed process on the host that runs one guest, whatever the engine."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

import anyio
from anyio import to_thread

from policies.output import clean_line
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.engines import cgroups
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.launch_plan import Plan
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.listeners import Listeners
from sandbox_core.guest.agent import libc
from sandbox_core.guest.agent.protocol import REBOOT_LINE
from sandbox_core.system.jail_users import jail_uid
from sandbox_core.system.process import Process

START_TIMEOUT_S = 30

_PROCESS_FILE = "process"
_KILL_TIMEOUT_S = 30
_LOG_BYTES = 64 * 1024
_QUOTED_LOG_BYTES = 600
_OOPS_LINE = re.compile(rb"(?:Oops|BUG|RIP|RSP|CR2|Comm|Kernel panic)[: ][^\n]{0,150}")


class GuestProcess:
    """Begin with `launch` or `find`.

    End with `kill`, also if that failed, or with `release` to leave it for a later daemon.
    """

    def __init__(self, bundle: Bundle, process: Process | None = None) -> None:
        self.bundle = bundle
        self.listeners = Listeners()
        self._process = process
        self._cgroups: list[Path] = []
        self._log: int | None = None

    @classmethod
    def find(cls, bundle: Bundle) -> "GuestProcess":
        """Blocks. What an earlier daemon left in `bundle`, which may no longer be `alive`."""
        found = cls(bundle, Process.recorded_in(bundle / _PROCESS_FILE))
        found._cgroups = cgroups.of(bundle)
        return found

    async def launch(
        self,
        launcher: Launcher,
        size: Size,
        plan_for: Callable[[int], Plan],
        slot_kind: bytes,
        overhead: cgroups.Overhead,
    ) -> None:
        """`plan_for` gets the process's uid, in a worker thread. The caller sets the deadline."""

        def prepare(process: Process) -> Plan:
            process.record_in(self.bundle / _PROCESS_FILE)
            plan = plan_for(jail_uid(process.pid))
            self._cgroups = launcher.cgroups.paths(self.bundle)
            plan["cgroups"] = launcher.cgroups.make(self.bundle, size, overhead)
            return plan

        self._log = _bounded_log()
        async with launcher.slot(slot_kind, self.listeners) as slot:
            self._process = await slot.process()
            await slot.run(await to_thread.run_sync(prepare, self._process), self._log)

    async def listen(self) -> None:
        """After `launch`, which has the listeners made while the guest starts."""
        with self.step("get its network", START_TIMEOUT_S):
            await self.listeners.collect()

    async def adopt(self, launcher: Launcher, slot_kind: bytes) -> None:
        """After `find`. Take over its log and its network."""
        assert self._process is not None
        with suppress(OSError):  # Without its log, a reboot is taken for a crash.
            self._log = libc.pidfd_getfd(self._process.fileno(), 2)
        with self.step("get its network", START_TIMEOUT_S):
            await launcher.listen_again(slot_kind, self._process, self.listeners)
            await self.listeners.collect()

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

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
        """Wait until all of its jail is gone, even when cancelled."""
        self.kill_nowait()
        with anyio.move_on_after(_KILL_TIMEOUT_S, shield=True):
            await self.wait_ended()
        self.release()
        await finish_in_thread(self.remove_cgroups)

    def remove_cgroups(self) -> None:
        """Blocks. Once it has ended."""
        cgroups.remove(self._cgroups)

    def release(self) -> None:
        self.listeners.close()
        if self._process is not None:
            self._process.close()
        if self._log is not None:
            os.close(self._log)
        self._process = self._log = None

    def _written(self) -> bytes:
        return b"" if self._log is None else os.pread(self._log, _LOG_BYTES, 0).strip(b"\0")

    def keep_room_in_log(self) -> None:
        """Begin it again when it is half full. The engine writes at the offset that we share."""
        if self._log is not None and os.lseek(self._log, 0, os.SEEK_CUR) > _LOG_BYTES // 2:
            os.pwrite(self._log, bytes(_LOG_BYTES), 0)
            os.lseek(self._log, 0, os.SEEK_SET)

    def wants_reboot(self) -> bool:
        """By the guest's own account."""
        return REBOOT_LINE in self._written()[-_QUOTED_LOG_BYTES:]

    def last_words(self) -> str:
        """The end of what the engine and the guest's console printed."""
        written = self._written()
        # What led to a panic says more than the registers that follow it.
        if b"Oops:" in written:
            written = b" ".join(_OOPS_LINE.findall(written))
        written = re.sub(rb"(?s)(Kernel panic[^\n]*).*", rb"\1", written)
        return clean_line(b" ".join(written[-_QUOTED_LOG_BYTES:].split()), 2 * _QUOTED_LOG_BYTES)[0]

    @contextmanager
    def step(self, what: str, timeout_s: float) -> Iterator[None]:
        """Put a deadline on a step, and turn each way that it can fail into an `EngineError`."""
        try:
            with anyio.fail_after(timeout_s):
                yield
        except TimeoutError:
            raise EngineError(f"the engine did not {what} within {timeout_s:g} s") from None
        except (
            ConnectionError,
            anyio.BrokenResourceError,
            anyio.EndOfStream,
            anyio.IncompleteRead,
        ) as error:
            raise EngineError(f"the engine could not {what}: {self.last_words()}") from error


def _bounded_log() -> int:
    """A file in memory that cannot grow, so that a guest cannot fill the host by printing.

    Unlike a pipe it needs no reader, and the daemon may be gone for a while.
    """
    log = os.memfd_create("engine-log", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(log, _LOG_BYTES)
    fcntl.fcntl(log, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return log
