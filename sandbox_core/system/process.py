"""A hold on a process that need not be our child, safe against the reuse of its pid."""

import os
import select
import signal
from contextlib import suppress
from pathlib import Path

import anyio


def host_boot() -> str:
    """Differs each time the host starts."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()


def _birth(pid: int) -> str:
    """What tells this process from every other that ever has its pid."""
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    return f"{host_boot()}:{int(after_name.split()[19])}"


def _place(record: Path) -> str:
    directory = record.parent.stat()
    return f"{directory.st_dev}:{directory.st_ino}"


class Process:
    """Owns a pidfd until `close`."""

    def __init__(self, pid: int, pidfd: int) -> None:
        self.pid = pid
        self._pidfd: int | None = pidfd

    @classmethod
    def find(cls, identity: str) -> "Process | None":
        """The process that `identity()` described, if it still runs."""
        number, _, birth = identity.partition(" ")
        try:
            process = cls(int(number), os.pidfd_open(int(number)))
        except (OSError, ValueError):
            return None
        with suppress(FileNotFoundError, ProcessLookupError):
            # In this order: the pidfd is known to be the process whose birth was just read.
            if _birth(process.pid) == birth and process.alive:
                return process
        process.close()
        return None

    @classmethod
    def recorded_in(cls, record: Path) -> "Process | None":
        """Blocks. A record that has been copied, as with a backup of a home, names no process."""
        try:
            identity, _, place = record.read_text("ascii", "replace").partition("\n")
            return cls.find(identity) if place in ("", _place(record)) else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def record_in(self, record: Path) -> None:
        """Blocks."""
        record.write_text(f"{self.identity()}\n{_place(record)}", encoding="ascii")

    def fileno(self) -> int:
        assert self._pidfd is not None
        return self._pidfd

    def identity(self) -> str:
        return f"{self.pid} {_birth(self.pid)}"

    @property
    def alive(self) -> bool:
        if self._pidfd is None:
            return False
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return not poller.poll(0)

    def send(self, number: signal.Signals) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    async def wait(self) -> None:
        """Return when the process has ended. The caller sets the deadline."""
        if self._pidfd is None:
            return
        # An event loop allows one waiter for each descriptor, and there may be several.
        descriptor = os.dup(self._pidfd)
        try:
            await anyio.wait_readable(descriptor)
        finally:
            anyio.notify_closing(descriptor)
            os.close(descriptor)

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
