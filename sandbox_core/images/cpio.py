"""The one archive format that a kernel unpacks by itself.

https://docs.kernel.org/driver-api/early-userspace/buffer-format.html
"""

import stat
from collections.abc import Iterable, Mapping


def pack_cpio(directories: Iterable[str], files: Mapping[str, bytes]) -> bytes:
    """An archive in which everything belongs to root and is executable."""
    members = [(name, stat.S_IFDIR, b"") for name in directories]
    members += [(name, stat.S_IFREG, content) for name, content in files.items()]
    members.append(("TRAILER!!!", 0, b""))
    archive = bytearray()
    for inode, (name, kind, content) in enumerate(members, start=1):
        fields = (inode, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode("ascii"), content):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
