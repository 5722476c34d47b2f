"""The small disk that holds the guest agent's source.

It is apart from the runtime so that a new firecell need not download Debian again.
"""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.images import debian
from sandbox_core.images.cache import Cache, entry_name

DISK = "agent.img"
_PACKAGE = Path(__file__).parent.parent / "guest" / "agent"


def sources() -> dict[str, bytes]:
    files = {f"agent/{path.name}": path.read_bytes() for path in sorted(_PACKAGE.glob("*.py"))}
    return {"__main__.py": b"from agent.main import main\n\nmain()\n", **files}


async def ensure(cache: Cache, files: Mapping[str, bytes], progress: Progress) -> Path:
    """`files` is a Python program; its `__main__.py` becomes the guest's first process."""

    async def build(directory: Path) -> None:
        archive = directory / "agent.tar"
        await to_thread.run_sync(_write_archive, archive, files)
        await debian.pack_disk(archive, directory / DISK)
        archive.unlink()

    return await cache.ensure(entry_name("agent", *files, *files.values()), build, progress)


def _write_archive(archive: Path, files: Mapping[str, bytes]) -> None:
    with tarfile.open(archive, "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
