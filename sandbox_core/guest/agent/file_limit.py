"""A limit on the number of files, which gVisor lacks. Each takes memory that is not the guest's."""

import os
from contextlib import suppress

from .protocol import GVISOR_FILES_PER_MIB
from .root import DISK

_PROBE = f"{DISK}/probe"


class FileLimit:
    """Counting is slow. Inodes are numbered in order, and so tell when it may be time for that."""

    def __init__(self, memory_bytes: int) -> None:
        self._max_files = GVISOR_FILES_PER_MIB * memory_bytes // 2**20
        self._counted = 0
        self._count_at_inode = self._max_files

    def is_being_passed(self) -> bool:
        """Not if there are too many and no more than before, so that a job can delete some."""
        with suppress(FileExistsError):
            os.mknod(_PROBE)
        inode = os.stat(_PROBE).st_ino
        os.unlink(_PROBE)
        if inode < self._count_at_inode:
            return False
        before, self._counted = self._counted, _count(DISK)
        self._count_at_inode = inode + max(self._max_files - self._counted, self._max_files // 20)
        return self._counted > max(self._max_files, before)


def _count(top: str) -> int:
    count, directories = 0, [top]
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                count += 1
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
    return count
