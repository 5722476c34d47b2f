"""A filesystem of a test's own, so that it can be filled."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

MIB = 2**20


class SmallDisk:
    def __init__(self, path):
        self.path = path
        self._filler = path / "filler"

    def free_mib(self):
        return shutil.disk_usage(self.path).free / MIB

    def fill(self, leave_mib=0):
        """At a stroke. With nothing left, it also takes what the filesystem had promised."""
        with self._filler.open("ab") as file, suppress(OSError):
            more_bytes = shutil.disk_usage(self.path).free - leave_mib * MIB
            os.posix_fallocate(file.fileno(), file.tell(), more_bytes if leave_mib else 2**36)

    def free(self):
        self._filler.unlink(missing_ok=True)


@contextmanager
def open_small_disk(size_gib):
    if os.geteuid() != 0:
        pytest.skip("mounting needs root")
    parent = os.environ.get("TMPDIR", "/var/tmp")
    with tempfile.TemporaryDirectory(prefix="firecell-disk-", dir=parent) as directory:
        image, mounted = Path(directory, "image"), Path(directory, "mounted")
        mounted.mkdir()
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m", "0", image, f"{size_gib}G"], check=True)
        subprocess.run(["mount", "-o", "loop", image, mounted], check=True)
        try:
            yield SmallDisk(mounted)
        finally:
            subprocess.run(["umount", "--lazy", mounted], check=True)
