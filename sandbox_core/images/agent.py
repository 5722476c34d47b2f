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
_GUEST = Path(__file__).parent.parent / "guest"
_PATTERNS = ("agent/*.py", "interpreters/*.py", "interpreters/*.js")


def sources() -> dict[str, bytes]:
    paths = sorted(path for pattern in _PATTERNS for path in _GUEST.glob(pattern))
    files = {str(path.relative_to(_GUEST)): path.read_bytes() for path in paths}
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
