"""copy_out with `branch` on HTTP. The host writes a bundle's header, and so names its one ref.

The format is in gitformat-bundle(5).
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio import to_thread

from sandbox_core.api.copies import CopiedOut
from sandbox_core.api.hosted import OfferDownload
from sandbox_core.api.trees import MAX_BATCH_BYTES
from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import invalid_argument
from sandbox_core.workspace.branch import names
from sandbox_core.workspace.branch.copy import list_protected
from sandbox_core.workspace.branch.packing import packed
from sandbox_core.workspace.branch.quarantine import object_format, quarantined
from sandbox_core.workspace.compare.records import NO_HOST_PATH, BaseRecords
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.protection import ProtectionByName
from sandbox_core.workspace.streaming import Chunks
from sandbox_core.workspace.summary import CopySummary


async def describe(
    guest: GuestTree, request: OfferDownload, branch: str, progress: Progress
) -> CopiedOut:
    """By the machine's own account, since only the caller has the rest of the history."""
    names.check_form(branch)
    summary = CopySummary(progress)
    async with packed(guest, request.source, request.exclude, None) as work:
        if not (commits := await work.fields("commits")):
            raise invalid_argument(
                "The checkout has nothing that its remotes lack. Change it first."
            )
        await work.list_left_out(await BaseRecords.load(guest, work.source, NO_HOST_PATH), summary)
        summary.size_bytes = await work.size_bytes()
        paths = set(await work.fields("paths"))
    await to_thread.run_sync(list_protected, paths, ProtectionByName(), (), summary)
    summary.files = len(paths)
    return summary.branched(branch, commits)


@asynccontextmanager
async def open_bundle(
    guest: GuestTree, request: OfferDownload, branch: str
) -> AsyncIterator[Chunks]:
    async with packed(guest, request.source, request.exclude, None) as work:
        tip, _ = await work.tips()
        kind = object_format(tip)
        lines = (
            ["# v2 git bundle"] if kind == "sha1" else ["# v3 git bundle", f"@object-format={kind}"]
        )
        lines += [f"-{each}" for each in await work.object_ids("needs")]
        lines += [f"{tip} {names.HEADS}{branch}", "", ""]
        async with quarantined(work, tip) as objects:
            yield _chunks("\n".join(lines).encode(), objects)


async def _chunks(header: bytes, objects: Path) -> Chunks:
    yield header
    (pack,) = [each async for each in anyio.Path(objects).glob("pack/*.pack")]
    # A jail wrote there, so no link is followed.
    async with await anyio.open_file(pack, "rb", opener=_without_following) as file:
        while chunk := await file.read(MAX_BATCH_BYTES):
            yield chunk


def _without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW)
