"""All the read-only files that one kind of guest boots from."""

from dataclasses import dataclass
from pathlib import Path

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.images import agent, base, runtime
from sandbox_core.images.cache import Cache


@dataclass(frozen=True)
class Kit:
    image: str
    kernel: Path
    initramfs: Path
    runtime_disk: Path
    agent_disk: Path
    image_disk: Path

    @property
    def files(self) -> tuple[Path, ...]:
        return self.kernel, self.initramfs, self.runtime_disk, self.agent_disk, self.image_disk

    def identity(self) -> str:
        """Blocks. Raises OSError if the cache has been cleared."""
        return " ".join(file_identity(path) for path in self.files)


def file_identity(path: Path) -> str:
    """Changes when a cached file is built anew, though its name does not."""
    status = path.stat()
    return f"{path.name}-{status.st_size}-{status.st_mtime_ns}"


async def ensure_kit(cache: Cache, mirror: str | None, progress: Progress) -> Kit:
    """Find the kit of the base image in the cache, and build whatever is missing."""
    runtime_entry = await runtime.ensure(cache, mirror, progress)
    agent_entry = await agent.ensure(cache, await to_thread.run_sync(agent.sources), progress)
    image_entry = await base.ensure(cache, mirror, progress)
    return Kit(
        image=base.NAME,
        kernel=runtime_entry / runtime.KERNEL,
        initramfs=runtime_entry / runtime.INITRAMFS,
        runtime_disk=runtime_entry / runtime.DISK,
        agent_disk=agent_entry / agent.DISK,
        image_disk=image_entry / base.DISK,
    )


def is_built(cache: Cache, mirror: str | None) -> bool:
    """Whether `ensure_kit` would need no download. Blocks."""
    return all(cache.find(name) for name in (runtime.entry(mirror), base.entry(mirror)))
