"""How much of the host's memory a gVisor guest may take.

gVisor holds a guest to no size. The agent does, and saves the machine by ending processes. Root
in a guest can stop the agent, and so the host also looks, saves the guest's files and ends it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandbox_core.engines.bundle import MIB, Size
from sandbox_core.engines.cgroups import Overhead
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.launch_plan import WHOLE_PROC
from sandbox_core.guest.agent.procfs import field

# What its programs may take beyond its size before the agent has acted.
_SLACK_MIB = 512
_SANDBOX = b"runsc-sandbox\0"
_MEMORY_FILE = "/memfd:runsc-memory"


def overhead(size: Size) -> Overhead:
    """gVisor has a few threads for each process in a guest, and memory for each file."""
    return Overhead(memory_mib=_SLACK_MIB + 2 * size.memory_mib, tasks=512 + 4 * size.memory_mib)


class Gauge:
    """Of one running guest. Everything here blocks.

    It raises EngineError if the guest cannot be measured, and OSError for a fault of ours.
    """

    def __init__(self, jail_pid: int, size: Size) -> None:
        with _measuring():
            self._proc = _find_sandbox(Path(f"/proc/{jail_pid}/root{WHOLE_PROC}"))
            self._memory_file = _find_memory_file(self._proc)
        self._size = size

    def programs_bytes(self) -> int:
        with _measuring():
            return self._memory_file.stat().st_blocks * 512

    def is_over(self) -> bool:
        programs_mib = self.programs_bytes() / MIB
        with _measuring():
            own_mib = field((self._proc / "status").read_bytes(), b"RssAnon:") / 1024
        size_mib = self._size.memory_mib
        return (
            programs_mib > size_mib + _SLACK_MIB
            or programs_mib + own_mib > size_mib + overhead(self._size).memory_mib
        )


@contextmanager
def _measuring() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ProcessLookupError, PermissionError, ValueError) as error:
        raise EngineError(f"gVisor's memory cannot be measured: {error}") from error


def _find_sandbox(proc: Path) -> Path:
    for pid in sorted(map(int, filter(str.isdigit, os.listdir(proc)))):
        with suppress(FileNotFoundError, ProcessLookupError):
            if (proc / str(pid) / "cmdline").read_bytes().startswith(_SANDBOX):
                return proc / str(pid)
    raise ProcessLookupError(_SANDBOX)


def _find_memory_file(process: Path) -> Path:
    for path in (process / "fd").iterdir():
        with suppress(FileNotFoundError):  # It has just been closed.
            if os.readlink(path).startswith(_MEMORY_FILE):
                return path
    raise FileNotFoundError(_MEMORY_FILE)
