"""A file that only takes up room, to be given back when its disk is full. Everything here blocks.

It gives no more than is asked for, since whatever has filled the disk may take that too.
"""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

_MIB = 1024 * 1024
RESERVE_BYTES = 128 * _MIB
# Enough for the store and the logs to go on, or for a daemon or a saved machine to start.
WORKING_BYTES = 8 * _MIB


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._resizing = threading.Lock()

    def spare_bytes(self) -> int:
        """What would be free if the reserve were whole. It can be negative."""
        with self._resizing:
            return self._free_bytes() + self._size_bytes() - RESERVE_BYTES

    def refill(self) -> None:
        with self._resizing, suppress(OSError):  # The room may have gone again.
            if self._size_bytes() < RESERVE_BYTES:
                with self._path.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)

    def make_room(self, wanted_bytes: int = WORKING_BYTES, *, keep_bytes: int = 0) -> int:
        """Shrink, to no less than `keep_bytes`, until that much is free. Returns what is free."""
        with self._resizing:
            size_bytes = self._size_bytes()
            left_bytes = max(keep_bytes, size_bytes + self._free_bytes() - wanted_bytes)
            if left_bytes < size_bytes:
                os.truncate(self._path, left_bytes)
            return self._free_bytes()

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def _size_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0
