"""Whether this host has room for more guests. It says no at once, and never queues."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from sandbox_core.config import Config
from sandbox_core.engines.host_memory import HostMemory
from sandbox_core.errors import HostFullError
from sandbox_core.home import Home
from sandbox_core.machines.host_disk import HostDisk

# Guests share their template's pages and touch few others, so most never use their size.
DEFAULT_OVERCOMMIT = 4
# About what one takes of the host once it has run a command.
_STARTING_GUEST_MIB = 64


class Capacity:
    def __init__(self, home: Home, config: Config) -> None:
        self._memory = HostMemory()
        total_mib = self._memory.total_mib
        most_mib = config.max_awake_memory_mib
        self.max_awake_mib = DEFAULT_OVERCOMMIT * total_mib if most_mib is None else most_mib
        self._min_free_mib = config.min_free_memory_mib
        # The memory of the machines that have a guest.
        self.awake_mib: Callable[[], int] = lambda: 0
        self.disk = HostDisk(home, config.min_free_disk_mib)
        self._starting = 0
        self._starting_mib = 0

    def starting(self, memory_mib: int, count: int = 1) -> AbstractContextManager[None]:
        """As `waking`, for new machines, which also need disks."""
        self.disk.check()
        return self.waking(memory_mib, count)

    @contextmanager
    def waking(self, memory_mib: int, count: int = 1) -> Iterator[None]:
        """Hold room for guests until they are machines'. It never waits, so it cannot race."""
        wanted_mib = memory_mib * count
        if self.awake_mib() + self._starting_mib + wanted_mib > self.max_awake_mib:
            raise _full("max_awake_memory_mib")
        needed_mib = (self._starting + count) * _STARTING_GUEST_MIB + self._min_free_mib
        if self._memory.available_mib() < needed_mib:
            raise _full("min_free_memory_mib")
        self._starting += count
        self._starting_mib += wanted_mib
        try:
            yield
        finally:
            self._starting -= count
            self._starting_mib -= wanted_mib


def _full(setting: str) -> HostFullError:
    # With no figures, which would tell one tenant about the others.
    return HostFullError(
        "limit_reached",
        f"This host is full, by {setting} in its settings. Destroy or hibernate a machine, ask "
        "for less memory, or try again later.",
    )
