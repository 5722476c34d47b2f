"""A machine's pack is unpacked and checked in a jail, and kept apart from every repository."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio import to_thread

from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.errors import FirecellError, not_ready, policy_denied
from sandbox_core.system.jail_users import jail_owner
from sandbox_core.system.jailed import Jail, jailed
from sandbox_core.system.programs import find_program
from sandbox_core.workspace.branch.packing import MAX_PACK_BYTES, Packed, too_much
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from sandbox_core.workspace.streaming import Chunks

MAX_OBJECTS = 200_000
_TIMEOUT_S = 600
_OBJECT_COUNT = slice(8, 12)
_OBJECT_FORMATS = {40: "sha1", 64: "sha256"}


def object_format(object_id: str) -> str:
    return _OBJECT_FORMATS[len(object_id)]


def unsound() -> FirecellError:
    return policy_denied(
        "The machine's commits are damaged, unsafe or too large to check, so nothing was copied. "
        "Run `git fsck --strict` there to see why."
    )


@asynccontextmanager
async def quarantined(work: Packed, tip: str) -> AsyncIterator[Path]:
    """An object directory that has only this pack. Whether it has all of `tip` is not checked."""
    if await to_thread.run_sync(find_program, "git") is None:
        raise not_ready("`branch` needs git on the host. Ask the operator to install it.")
    directory = Path(await finish_in_thread(lambda: tempfile.mkdtemp(prefix="firecell-")))
    total_bytes = 0

    async def add_size(line: str) -> None:
        nonlocal total_bytes
        total_bytes += int(line) if line.isdecimal() else 0

    async def refuse_unchecked(line: str) -> None:
        """It prints the id of each `.gitmodules` that the pack lacks, and carries on."""
        if not line.startswith("pack"):
            raise unsound()

    try:
        await to_thread.run_sync(os.chown, directory, *jail_owner())
        await _git(directory, "init", "--template=", f"--object-format={object_format(tip)}")
        async with await work.pack() as chunks:
            await _git(
                directory,
                "index-pack",
                "--stdin",
                "--fsck-objects",
                "--threads=1",
                pack=chunks,
                on_line=refuse_unchecked,
            )
        listing = ("cat-file", "--batch-all-objects", "--batch-check=%(objectsize)")
        await _git(directory, *listing, on_line=add_size)
        if total_bytes > MAX_COPY_BYTES:
            raise too_much(f"The commits hold over {MAX_COPY_BYTES} bytes")
        yield directory / "objects"
    finally:
        await finish_in_thread(lambda: shutil.rmtree(directory, ignore_errors=True))


async def _git(
    directory: Path,
    *arguments: str,
    pack: Chunks | None = None,
    on_line: Progress = ignore_progress,
) -> None:
    jail = Jail(2 * MAX_PACK_BYTES, writable={"/repository": directory})
    command = ("git", "--bare", "--git-dir=/repository", *arguments)
    with anyio.move_on_after(_TIMEOUT_S):
        async with jailed(jail, command, on_line=on_line) as git:
            with suppress(anyio.BrokenResourceError):  # It has refused what it has had so far.
                if pack is not None:
                    first = await anext(pack, b"")
                    if int.from_bytes(first[_OBJECT_COUNT]) > MAX_OBJECTS:
                        raise too_much(f"The commits have over {MAX_OBJECTS} objects")
                    await git.stdin.send(first)
                    async for chunk in pack:
                        await git.stdin.send(chunk)
            if await git.wait() == 0:
                return
    raise unsound()
