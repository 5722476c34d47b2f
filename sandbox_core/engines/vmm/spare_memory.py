"""Copies of guests' base memory, made before they are needed.

Each save begins with such a copy, which without reflink is its slowest step. A base never changes,
and all the machines from one template have the same one. A spare is a file with no name, so it goes
with the daemon however that ends.
"""

import os
import shutil
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.engines.bundle import GIB, MIB, Bundle
from sandbox_core.engines.vmm.files import MEMORY
from sandbox_core.home import Home
from sandbox_core.system.files import clone_open, opened

MAX_SPARES = 4
IDLE_S = 30 * 60
# A spare is a luxury, and must never be what fills a disk.
MARGIN_BYTES = 4 * GIB
# It would otherwise compete with the first command after a save.
_DELAY_S = 0.3
_LOOK_S = 1

_Key = tuple[int, int]


class _Spare(NamedTuple):
    # Held open, so that no other file can get its inode's number.
    base: int
    copy: int
    made_at: float
    descriptors: ExitStack


def _key(file: Path | int) -> _Key:
    status = os.stat(file)
    return status.st_dev, status.st_ino


class SpareMemory:
    def __init__(self, home: Home, min_free_disk_mib: int) -> None:
        self._home = home
        self._min_free_bytes = min_free_disk_mib * MIB + MARGIN_BYTES
        # Oldest first. Whoever pops one owns it.
        self._spares: dict[_Key, _Spare] = {}
        self._wanted = deque[Bundle](maxlen=MAX_SPARES)
        self._news = anyio.Event()

    @property
    def count(self) -> int:
        return len(self._spares)

    def prepare_for(self, bundle: Bundle) -> None:
        self._wanted.append(bundle)
        self._news.set()

    def copy(self, source: Bundle, target: Bundle) -> None:
        """Blocks. Give `target` a copy of the memory of `source`."""
        if (spare := self._spares.pop(_key(source / MEMORY), None)) is not None:
            # Only with a directory does Python make the call that follows this link.
            with spare.descriptors, suppress(OSError), opened(target.path, os.O_PATH) as directory:
                os.link(f"/proc/self/fd/{spare.copy}", MEMORY, dst_dir_fd=directory)
                return
        target.clone_from(source, MEMORY)

    async def run(self) -> None:
        try:
            while True:
                with anyio.move_on_after(_LOOK_S if self.count else None):
                    await self._news.wait()
                    await anyio.sleep(_DELAY_S)
                self._news = anyio.Event()
                while self._wanted:
                    with suppress(OSError):  # Its machine has gone, most likely.
                        await to_thread.run_sync(self._make, self._wanted.popleft())
                await to_thread.run_sync(self._keep_at_most, MAX_SPARES)
        finally:
            await finish_in_thread(self._keep_at_most, 0)

    def _has_room(self, size_bytes: int) -> bool:
        return shutil.disk_usage(self._home.path).free > size_bytes + self._min_free_bytes

    def _make(self, bundle: Bundle) -> None:
        with ExitStack() as stack:
            base = stack.enter_context(opened(bundle / MEMORY, os.O_RDONLY))
            if _key(base) in self._spares or not self._has_room(os.fstat(base).st_blocks * 512):
                return
            copy = stack.enter_context(opened(self._home.path, os.O_TMPFILE | os.O_RDWR))
            clone_open(base, copy)
            self._spares[_key(base)] = _Spare(base, copy, time.monotonic(), stack.pop_all())

    def _keep_at_most(self, count: int) -> None:
        """And none that is old, or whose base has been removed."""
        for position, (key, spare) in enumerate(reversed(self._spares.copy().items())):
            with suppress(OSError):  # It has just been taken.
                is_fresh = time.monotonic() < spare.made_at + IDLE_S
                has_base = os.fstat(spare.base).st_nlink > 0
                if position < count and is_fresh and has_base and self._has_room(0):
                    continue
            if (dropped := self._spares.pop(key, None)) is not None:
                dropped.descriptors.close()
