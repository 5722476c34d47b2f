"""Finding the processes that the tests started, however they have detached themselves."""

import ctypes
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from sandbox_core.engines.launch_plan import TAP_DESCRIPTOR
from sandbox_core.system.jail_users import owner_of
from tests.support.clock import scaled

_PR_SET_CHILD_SUBREAPER = 36
VMM_NAMES = ("qemu-system-x86", "firecracker")


def adopt_orphans():
    """From now on a daemon that we start stays our descendant, so a leak cannot hide."""
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants():
    return [each for each in psutil.Process().children(recursive=True) if is_running(each)]


def with_argument(word, home):
    """Our processes that have it on their command line, and are of that home."""
    found = []
    for process in descendants():
        with suppress(psutil.Error):
            if word in process.cmdline() and process.environ().get("FIRECELL_HOME") == str(home):
                found.append(process)
    return found


def _is_runsc(process):
    arguments = process.cmdline()
    return arguments[:1] == ["/runsc"] and not {"run", "restore"}.isdisjoint(arguments)


def vmms(directory):
    """Our VMM processes that have files from `directory` in their jail."""
    found = []
    for process in descendants():
        with suppress(psutil.NoSuchProcess, OSError):
            mounts = Path(f"/proc/{process.pid}/mountinfo").read_text()
            # Of gVisor's processes, only the first counts. The others end with it.
            is_vmm = process.name().startswith(VMM_NAMES) or _is_runsc(process)
            if is_vmm and f"/{directory.name}/" in mounts:
                found.append(process)
    return found


def gateway_namespace(vmm):
    """The one that the daemon listens in. gVisor is at the far end of a veth, and holds it open."""
    return f"/proc/{vmm.pid}/" + (f"fd/{TAP_DESCRIPTOR}" if _is_runsc(vmm) else "ns/net")


def read_gateway_table(vmm, name):
    if not _is_runsc(vmm):
        return Path(f"/proc/{vmm.pid}/net/{name}").read_text()
    with open(gateway_namespace(vmm)) as network, open(owner_of(network.fileno())) as owner:
        user = f"--user=/proc/{os.getpid()}/fd/{owner.fileno()}"
        as_owner = [user, "--preserve-credentials"] if os.geteuid() else []
        command = ["nsenter", *as_owner, f"--net={network.name}", "cat", f"/proc/net/{name}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_gone(processes, timeout_s=3):
    """Fail if any is still there after a moment to end. It is killed, to spare later tests."""
    _, left = psutil.wait_procs(processes, timeout=scaled(timeout_s))
    leaked = []
    for process in filter(is_running, left):
        with suppress(psutil.NoSuchProcess):
            leaked.append(" ".join(process.cmdline())[:200])
            process.kill()
    assert not leaked, f"processes were left running: {leaked}"
