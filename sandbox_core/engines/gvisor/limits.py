"""How much of the host's memory a gVisor guest may take.

gVisor holds a guest to no size. The agent does, and saves the machine by ending one process. Root
in a guest can stop the agent from doing so, and so the host also looks, and ends the whole guest.
"""

import os
from contextlib import suppress
from pathlib import Path

from sandbox_core.engines.bundle import MIB, Bundle, Size
from sandbox_core.engines.cgroups import Overhead
from sandbox_core.engines.gvisor import files
from sandbox_core.engines.launch_plan import WHOLE_PROC
from sandbox_core.guest.agent.procfs import field

# What its programs may take beyond its size before the agent has acted.
_SLACK_MIB = 512
_MEMORY_FILE = "/memfd:runsc-memory"


def overhead(size: Size) -> Overhead:
    """gVisor has a few threads for each process in a guest, and memory for each file."""
    return Overhead(memory_mib=_SLACK_MIB + 2 * size.memory_mib, tasks=512 + 4 * size.memory_mib)


class Gauge:
    """Of one running guest. Everything here blocks, and raises OSError once it has ended."""

    def __init__(self, bundle: Bundle, jail_pid: int, size: Size) -> None:
        pid = int((bundle / files.PID).read_bytes())
        self._proc = Path(f"/proc/{jail_pid}/root{WHOLE_PROC}/{pid}")
        self._size = size
        self._memory_file: Path | None = None

    def is_over(self) -> bool:
        if self._memory_file is None:
            self._memory_file = self._find_memory_file()
        programs_mib = self._memory_file.stat().st_blocks * 512 / MIB
        own_mib = field((self._proc / "status").read_bytes(), b"RssAnon:") / 1024
        size_mib = self._size.memory_mib
        return (
            programs_mib > size_mib + _SLACK_MIB
            or programs_mib + own_mib > size_mib + overhead(self._size).memory_mib
        )

    def _find_memory_file(self) -> Path:
        for path in (self._proc / "fd").iterdir():
            with suppress(FileNotFoundError):  # It has just been closed.
                if os.readlink(path).startswith(_MEMORY_FILE):
                    return path
        raise FileNotFoundError(_MEMORY_FILE)
