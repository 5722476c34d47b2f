"""The cache: directories that are built once, published whole, and never changed.

Several homes share one cache. An entry is built beside its final place under a lock and then
renamed, so it either exists complete or not at all.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.errors import not_ready
from sandbox_core.system.files import sync_directory, sync_path
from sandbox_core.system.locks import take_turn

# For another process that is building the same entry.
LOCK_WAIT_S = 3600


def entry_name(kind: str, *inputs: str | bytes) -> str:
    """Name an entry after all that went into it, so that a changed recipe builds anew."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(hashlib.sha256(os.fsencode(item)).digest())
    return f"{kind}-{digest.hexdigest()[:16]}"


@dataclass(frozen=True)
class Cache:
    path: Path

    def find(self, name: str) -> Path | None:
        entry = self.path / name
        return entry if entry.is_dir() else None

    async def ensure(
        self, name: str, build: Callable[[Path], Awaitable[None]], progress: Progress
    ) -> Path:
        """Return the entry, first having `build` fill an empty directory if there is none."""
        try:
            if (entry := self.find(name)) is not None:
                return entry
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.path / f".{name}.lock"
            async with take_turn(lock, LOCK_WAIT_S, f"building {name}", progress):
                return self.find(name) or await self._build(name, build)
        except OSError as error:
            raise not_ready(
                f"Could not build {name} in {self.path}: {error}. Make room there, or set "
                "FIRECELL_CACHE to a directory that you can write, then run `firecell setup`."
            ) from error

    async def _build(self, name: str, build: Callable[[Path], Awaitable[None]]) -> Path:
        await to_thread.run_sync(self._remove_unfinished, name)
        # A new name each time: the programs of a builder that was killed may still be writing.
        staging = self.path / f".{name}.{secrets.token_hex(4)}.unfinished"
        staging.mkdir()
        try:
            await build(staging)
            await to_thread.run_sync(_publish, staging, self.path / name)
        finally:
            await finish_in_thread(self._remove_unfinished, name)
        return self.path / name

    def _remove_unfinished(self, name: str) -> None:
        for staging in self.path.glob(f".{name}.*.unfinished"):
            shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, entry: Path) -> None:
    for path in staging.iterdir():
        # Readable by all, because a jailed VMM runs under a uid of its own.
        path.chmod(0o755 if path.is_dir() else 0o555 if path.stat().st_mode & 0o100 else 0o444)
    staging.chmod(0o755)  # Whether `setup` built it or the daemon did, whose umask is strict.
    sync_directory(staging)
    staging.rename(entry)
    sync_path(entry.parent)
