"""The engine that this run is on, and what tests must do differently there."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from sandbox_core.engines.catalog import CAPABILITIES
from sandbox_core.engines.gvisor import files as gvisor
from sandbox_core.engines.layers import forms
from sandbox_core.engines.vmm import files as vmm

# The Firecracker lane and scripts/test set this. KVM does not decide it, so that all are covered.
BACKEND = os.environ.setdefault("FIRECELL_BACKEND", "gvisor")
ABLE = CAPABILITIES[BACKEND]

if BACKEND == "gvisor":
    KERNEL = "-gvisor"
    # The files of a saved bundle that have its memory, the rest of its state, and its disk.
    MEMORY, STATE, DISK = "pages.img", "checkpoint.img", gvisor.SAVED_CONTENTS
    LIVE_DISK = gvisor.FILESTORE
    # There is no cache between a program and its files.
    DROP_CACHES = "true"
    # The guest ends with its first process, which this sends to address 0.
    CRASH = (
        "python3 -c 'import ctypes, os; ptrace = ctypes.CDLL(None).ptrace; ptrace(16, 1, 0, 0); "
        "os.waitpid(1, 0); ptrace(6, 1, 16 * 8, 0); ptrace(17, 1, 0, 0)'; sleep 60"
    )
else:
    KERNEL = "deb13-cloud"
    MEMORY, STATE, DISK = vmm.MEMORY, vmm.STATE, vmm.DISK
    LIVE_DISK = vmm.DISK
    DROP_CACHES = "sync; echo 3 > /proc/sys/vm/drop_caches"
    CRASH = "echo b > /proc/sysrq-trigger"


def read_saved(path):
    """The bytes of a saved bundle's file, in whichever form it has."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as directory:
        forms.copy_as_plain(path, Path(directory, "plain"))
        return Path(directory, "plain").read_bytes()


def files_of(path):
    """All that it is kept in."""
    names = forms.all_names(path.name)
    return sorted(each for each in path.parent.iterdir() if each.name in names)


def stored_mib(*paths):
    """Of these files and all that is in these directories. A file with many names counts once."""
    found = {}
    for path in paths:
        for each in (path, *path.rglob("*")):
            with suppress(FileNotFoundError):
                status = each.lstat()
                found[status.st_ino] = status.st_blocks * 512
    return sum(found.values()) / 2**20
