"""Turning Debian packages into a tar archive, and an archive into a read-only disk.

Neither step needs root, and neither unpacks anything where the user's files live.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.system import architecture
from sandbox_core.system.packages import debian_keyring
from sandbox_core.system.programs import run_program

SUITE = "trixie"
_BOOTSTRAP_TIMEOUT_S = 3600
_PACK_TIMEOUT_S = 600

SQFSTAR_OPTIONS = (
    *("-quiet", "-no-progress", "-mem", "256M"),
    *("-root-mode", "755", "-root-uid", "0", "-root-gid", "0"),
    # Uncompressed, since every guest would otherwise pay to unpack what it reads. Small blocks
    # and no fragments keep it from reading, and caching, more than it asked for.
    *("-noI", "-noD", "-noF", "-noX", "-no-fragments", "-b", "32K"),
)


@dataclass(frozen=True)
class Recipe:
    """What to install. `commands` are constants of ours, never input; $1 is the new root."""

    title: str
    variant: str
    packages: Sequence[str]
    commands: Sequence[str]
    # These run before `packages` are installed.
    early_commands: Sequence[str] = ()


async def build_disk(
    recipe: Recipe,
    disk: Path,
    mirror: str | None,
    progress: Progress,
    extract: Callable[[Path, Path], None] | None = None,
) -> None:
    """`extract` gets the root's tar archive and the disk's directory, in a worker thread."""
    await progress(f"Building {recipe.title}")
    archive = disk.with_name("root.tar")
    await bootstrap(recipe, archive, mirror)
    await pack_disk(archive, disk)
    if extract is not None:
        await to_thread.run_sync(extract, archive, disk.parent)
    await anyio.Path(archive).unlink()


async def bootstrap(recipe: Recipe, archive: Path, mirror: str | None) -> None:
    hook = "extract" if recipe.variant == "extract" else "customize"
    keyring = debian_keyring()
    await run_program(
        [
            "mmdebstrap",
            # Also as root: its mounts are then private, and go away however it ends.
            "--mode=unshare",
            "--format=tar",
            f"--architectures={architecture.DEBIAN}",
            f"--variant={recipe.variant}",
            f"--include={','.join(recipe.packages)}",
            *(f"--essential-hook={command}" for command in recipe.early_commands),
            *(f"--{hook}-hook={command}" for command in recipe.commands),
            '--aptopt=Acquire::Retries "3"',
            *([f"--keyring={keyring}"] if keyring else []),
            SUITE,
            archive,
            *([mirror] if mirror else []),
        ],
        # It works under subordinate uids, which cannot enter a private TMPDIR. /tmp is often
        # small, or mounted noexec.
        environment={"TMPDIR": "/var/tmp", "LC_ALL": "C.UTF-8"},  # noqa: S108
        timeout_s=_BOOTSTRAP_TIMEOUT_S,
    )


async def pack_disk(archive: Path, disk: Path) -> None:
    """Make a squashfs disk from a tar archive."""
    await run_program(["sqfstar", *SQFSTAR_OPTIONS, disk], stdin=archive, timeout_s=_PACK_TIMEOUT_S)
