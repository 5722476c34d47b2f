"""Whether layers can be served on this host. A security module can refuse the mount alone."""

import os
import sys
from pathlib import Path

from sandbox_core.engines.layers import fuse
from sandbox_core.guest.agent import libc


def main() -> None:
    """Prints what stands in the way. There is no way back, so it needs a process of its own."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        libc.unshare(libc.CLONE_NEWNS | (libc.CLONE_NEWUSER if uid else 0))
        if uid != 0:
            ids = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
            for name, text in ids.items():
                Path("/proc/self", name).write_text(text, encoding="ascii")
        libc.mount("", "/", flags=libc.MS_REC | libc.MS_PRIVATE)
        fuse.mount(__file__)
    except OSError as error:
        what = "opened" if error.filename == fuse.DEVICE else "mounted"
        sys.stdout.write(f"{fuse.DEVICE} cannot be {what}: {error.strerror}")


if __name__ == "__main__":
    main()
