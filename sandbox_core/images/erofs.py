"""Disks in the one format that gVisor reads, made from the squashfs that every image is kept as.

The programs for that come from the guests' Debian, since many hosts' own are too old. They run in
a jail, because a guest may have chosen what is in an image.
"""

import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio import to_thread

from policies.output import clean_line
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import not_ready
from sandbox_core.images import debian
from sandbox_core.images.cache import Cache, entry_name
from sandbox_core.images.kit import file_identity
from sandbox_core.system import architecture
from sandbox_core.system.jail_users import jail_owner
from sandbox_core.system.jailed import Jail, jailed

_RECIPE = debian.Recipe("the disk converter", "extract", ("erofs-utils", "squashfs-tools-ng"), ())
_DISK = "disk.erofs"
_TIMEOUT_S = 1800
# mkfs.erofs keeps its scratch data 2 TiB into its sparse output. The jail watches the room.
_MAX_BYTES = 4 * 1024**4
_LIBRARIES = f"/tools/lib/{architecture.MACHINE}-linux-gnu"
_RUN = f"{_LIBRARIES}/{architecture.LOADER} --library-path {_LIBRARIES} /tools/bin"
# gVisor refuses a file with extended attributes, and can map one only if it is in whole blocks.
_SCRIPT = (
    f"set -o pipefail; {_RUN}/sqfs2tar --no-xattr --root-becomes . /source | "
    f"{_RUN}/mkfs.erofs --quiet --tar=f --sort=none -x-1 -b4096 -Enoinline_data /target"
)


@dataclass(frozen=True)
class Converter:
    cache: Cache
    mirror: str | None

    async def ensure_programs(self, progress: Progress) -> Path:
        async def build(directory: Path) -> None:
            await progress(f"Building {_RECIPE.title}")
            await debian.bootstrap(_RECIPE, directory / "root.tar", self.mirror)
            await to_thread.run_sync(_unpack_programs, directory / "root.tar")

        name = entry_name("converter", repr(_RECIPE), debian.SUITE, self.mirror or "")
        return await self.cache.ensure(name, build, progress) / "usr"

    async def cached(self, disk: Path) -> Path | None:
        """None for a disk that is not from the cache: an operator's image stays in its home."""

        async def build(directory: Path) -> None:
            await self.convert(disk, directory / _DISK)

        if not disk.is_relative_to(self.cache.path):
            return None
        name = entry_name("erofs", await to_thread.run_sync(file_identity, disk), _SCRIPT)
        return await self.cache.ensure(name, build, ignore_progress) / _DISK

    async def convert(self, disk: Path, target: Path) -> None:
        """If this fails, the caller removes `target`."""
        programs = await self.ensure_programs(ignore_progress)
        await anyio.Path(target).touch(0o600)
        await to_thread.run_sync(os.chown, target, *jail_owner())
        readable = {"/tools": programs, "/source": disk}
        jail = Jail(_MAX_BYTES, readable=readable, writable={"/target": target})
        with anyio.move_on_after(_TIMEOUT_S):
            async with jailed(jail, ("bash", "-c", _SCRIPT)) as program:
                status = await program.wait()
            if status == 0:
                await to_thread.run_sync(os.chown, target, os.geteuid(), os.getegid())
                await anyio.Path(target).chmod(0o444)
                return
            reason = clean_line(" ".join(program.lines))[0] or f"status {status}"
            raise not_ready(f"The image could not be converted for gVisor: {reason}")
        raise not_ready(f"Converting the image for gVisor took over {_TIMEOUT_S} s.")


def _unpack_programs(archive: Path) -> None:
    with tarfile.open(archive) as tar:
        wanted = [each for each in tar if each.name.startswith(("./usr/bin/", "./usr/lib/"))]
        tar.extractall(archive.parent, wanted, filter="tar")
    archive.unlink()
    for directory, _, _ in os.walk(archive.parent):
        Path(directory).chmod(0o755)  # A jail's own user reads them.
