"""copy_in and copy_out with a server. Each passes through a temporary file and a transfer URL."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import PurePosixPath
from typing import IO, Any, Protocol, TypeVar

from anyio import to_thread

from sandbox_core.api.base import MODEL, Request, ResultT
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.api.hosted import OfferDownload, OfferUpload
from sandbox_core.api.paths import StatFile
from sandbox_core.client.inputs import pieces_of
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import invalid_argument
from sandbox_core.home import Home, cache_directory
from sandbox_core.workspace import limits
from sandbox_core.workspace.branch.copy import bundle_to_branch
from sandbox_core.workspace.copy_out.copy import copy_out as unpack
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.own_paths import located
from sandbox_core.workspace.summary import MAX_LISTED_PATHS, CopySummary
from sandbox_core.workspace.tar.archive_host import ArchiveHost
from sandbox_core.workspace.tar.packing import pack
from sandbox_core.workspace.workspace import open_for_copy

_Account = TypeVar("_Account", Copied, CopiedOut)
# With room for the headers and the padding of each entry.
_MAX_DOWNLOAD_BYTES = limits.MAX_COPY_BYTES + 12 * 1024 * limits.MAX_ENTRIES


class Server(Protocol):
    async def call(self, request: Request[ResultT]) -> ResultT: ...

    async def upload(self, transfer_url: str, chunks: AsyncIterator[bytes]) -> Copied: ...

    def download(self, transfer_url: str) -> AbstractAsyncContextManager[AsyncIterator[bytes]]: ...


async def copy(server: Server, request: CopyIn | CopyOut) -> Copied | CopiedOut:
    top, request = await to_thread.run_sync(located, request)
    summary = CopySummary(ignore_progress)

    def open_tree() -> HostTree:
        own = (Home.from_environment().path, cache_directory())
        return HostTree(top, [path.resolve() for path in own])

    async with open_for_copy(open_tree, summary) as tree:
        with tempfile.NamedTemporaryFile(prefix="firecell-") as archive:
            if isinstance(request, CopyIn):
                return await _copy_in(server, request, tree, summary, archive)
            return await _copy_out(server, request, tree, summary, archive)


async def _copy_in(
    server: Server,
    request: CopyIn,
    tree: HostTree,
    summary: CopySummary,
    archive: IO[bytes],
) -> Copied:
    directory = await to_thread.run_sync(pack, request, tree, summary, archive)
    await to_thread.run_sync(archive.seek, 0)
    shared = request.model_dump(include={"machine", "user", "overwrite"})
    offer = await server.call(OfferUpload(**shared, destination=directory))
    return _together(await server.upload(offer.transfer_url, pieces_of(archive)), summary.copied())


async def _copy_out(
    server: Server,
    request: CopyOut,
    tree: HostTree,
    summary: CopySummary,
    archive: IO[bytes],
) -> CopiedOut:
    if request.delete:
        raise invalid_argument(
            "`delete` needs the machine to be on this host. Use `branch`, or remove what the "
            "result lists in `deleted`."
        )
    shared = {"machine", "source", "user", "branch", "changed_only", "exclude"}
    offer = await server.call(OfferDownload(**request.model_dump(include=shared)))
    size_bytes = 0
    async with server.download(offer.transfer_url) as chunks:
        async for chunk in chunks:
            if (size_bytes := size_bytes + len(chunk)) > _MAX_DOWNLOAD_BYTES:
                raise limits.over_limit(f"is over {limits.MAX_COPY_BYTES} bytes")
            await to_thread.run_sync(archive.write, chunk)
    await to_thread.run_sync(archive.seek, 0)
    # Its first note says how to download it.
    theirs = offer.model_copy(update={"notes": offer.notes[1:]})
    if request.branch is not None:
        summary.size_bytes = size_bytes
        ours = await to_thread.run_sync(
            bundle_to_branch, request.destination, request.branch, archive.name, tree, summary
        )
        return _together(ours, theirs.model_copy(update={"deleted": [], "more_deleted": 0}))
    host, source = await to_thread.run_sync(ArchiveHost, archive), "/"
    # The archive of a file is like that of a directory with just one file of the same name.
    if (name := host.only_file()) == PurePosixPath(request.source).name:
        stat = StatFile(machine=request.machine, path=request.source, user=request.user)
        source += name if (await server.call(stat)).entry.kind == "file" else ""
    whole = request.model_copy(update={"source": source, "changed_only": False, "exclude": []})
    guest = GuestTree(host, "", MODEL, request.machine, request.user)
    return _together(await unpack(whole, tree, guest, summary), theirs)


def _together(main: _Account, other: Copied | CopiedOut) -> _Account:
    """The account of the side that wrote, with what the side that read has left out."""
    fields: dict[str, Any] = {"notes": list(dict.fromkeys(main.notes + other.notes))}
    for name in ("skipped", "deleted"):
        paths = list(dict.fromkeys(getattr(other, name) + getattr(main, name)))
        more = sum(getattr(each, f"more_{name}") for each in (main, other))
        fields[name] = paths[:MAX_LISTED_PATHS]
        fields[f"more_{name}"] = more + len(paths[MAX_LISTED_PATHS:])
    return main.model_copy(update=fields)
