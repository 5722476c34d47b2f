"""The service `filesystem.Filesystem`. Watches are kept in the guest."""

import posixpath
import stat
from contextlib import ExitStack, suppress

from pydantic import Field

from mcp_server.http.e2b.envd import connect
from mcp_server.http.e2b.envd.connect import Emit, Json, Message
from mcp_server.http.e2b.envd.exchange import E2B_USER, OUR_USER, Exchange
from sandbox_core.api import paths
from sandbox_core.errors import FirecellError, limit_reached

# E2B keeps a file's metadata in the extended attributes whose names start with this.
METADATA_PREFIX = "user.e2b."
# A listing is answered whole.
MAX_LISTING_CHARS = 16 * 1024 * 1024
_SHORT_LISTING_CHARS = 1024 * 1024
_LEAST_PAGE_CHARS = 16 * 1024
_TYPES = {"file": "FILE", "directory": "DIRECTORY", "link": "SYMLINK", "other": "UNSPECIFIED"}
_FORMATS = {"directory": stat.S_IFDIR, "link": stat.S_IFLNK}


class _Path(Message):
    path: str = ""


class _Move(Message):
    source: str = Field(min_length=1)
    destination: str = Field(min_length=1)


class _Removal(Message):
    # An empty one would be the user's home.
    path: str = Field(min_length=1)


class _Listing(_Path):
    depth: int = 1


class _Watching(_Path):
    recursive: bool = False
    include_entry: bool = False


class _Watcher(Message):
    watcher_id: str


def _described(entry: paths.FileInfo) -> Json:
    described: Json = {
        "name": entry.name,
        "type": f"FILE_TYPE_{_TYPES[entry.target_kind or entry.kind]}",
        "path": entry.path,
        "size": str(entry.size_bytes),
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(_FORMATS.get(entry.kind, stat.S_IFREG) | entry.mode),
        "owner": E2B_USER if entry.owner == OUR_USER else entry.owner,
        "group": E2B_USER if entry.group == OUR_USER else entry.group,
        "modifiedTime": entry.modified_at.isoformat(),
        "metadata": {
            name.removeprefix(METADATA_PREFIX): value
            for name, value in entry.attributes.items()
            if name.startswith(METADATA_PREFIX)
        },
    }
    if entry.target is not None:
        target = posixpath.join(posixpath.dirname(entry.path), entry.target)
        described["symlinkTarget"] = posixpath.normpath(target)
    return described


async def _stat(exchange: Exchange, message: _Path) -> Json:
    where = exchange.where(message.path)
    found = await exchange.call(paths.StatFile, **where, follow_links=False)
    return {"entry": _described(found.entry)}


async def _make_directory(exchange: Exchange, message: _Path) -> Json:
    made = await exchange.call(paths.MakeDirectory, **exchange.where(message.path))
    if made.existed:
        raise FirecellError("already_exists", "The directory exists.", "exists")
    return {"entry": _described(made.entry)}


async def _move(exchange: Exchange, message: _Move) -> Json:
    moved = await exchange.call(
        paths.MovePath,
        source=exchange.path(message.source),
        destination=exchange.path(message.destination),
        overwrite=True,
        user=exchange.user,
    )
    return {"entry": _described(moved.entry)}


async def _remove(exchange: Exchange, message: _Removal) -> Json:
    try:
        await exchange.call(paths.RemovePath, **exchange.where(message.path), recursive=True)
    except FirecellError as error:
        if error.reason != "no_such_file":
            raise
    return {}


async def _list(exchange: Exchange, message: _Listing) -> Json:
    where, depth = exchange.where(message.path), min(message.depth or 1, paths.MAX_DEPTH)
    entries: list[Json] = []
    offset: int | None = 0
    chars = 0
    with ExitStack() as held:
        while offset is not None:
            page = await exchange.call(paths.ListDirectory, **where, depth=depth, offset=offset)
            # An empty page counts too, or a guest could send them for ever.
            before, chars = chars, chars + max(len(page.model_dump_json()), _LEAST_PAGE_CHARS)
            if chars > MAX_LISTING_CHARS:
                raise limit_reached("The listing is too long. Lower `depth`, or run `find`.")
            if before <= _SHORT_LISTING_CHARS < chars:
                held.enter_context(exchange.hold("large_bodies"))
            entries += map(_described, page.entries)
            offset = page.next_offset
    return {"entries": entries}


async def _create_watcher(exchange: Exchange, message: _Watching) -> Json:
    """The id ends with the directory if its events are to be described, so we keep nothing."""
    where = exchange.where(message.path)
    made = await exchange.call(paths.CreateWatch, **where, recursive=message.recursive)
    return {"watcherId": f"{made.watch}:{where['path'] if message.include_entry else ''}"}


async def _events(exchange: Exchange, directory: str, read: paths.WatchEvents) -> list[Json]:
    if read.overflowed:
        raise limit_reached("Some events were lost, since too many came. List the directory again.")
    events = []
    for event in read.events:
        events.append(each := Json(name=event.name, type=f"EVENT_TYPE_{event.kind.upper()}"))
        if directory and event.kind not in ("remove", "rename"):
            with suppress(FirecellError):  # It may have gone since.
                each |= await _stat(exchange, _Path(path=f"{directory}/{event.name}"))
    return events


async def _get_watcher_events(exchange: Exchange, message: _Watcher) -> Json:
    watch, _, directory = message.watcher_id.partition(":")
    read = await exchange.call(paths.ReadWatch, watch=watch)
    return {"events": await _events(exchange, directory, read)}


async def _remove_watcher(exchange: Exchange, message: _Watcher) -> Json:
    await exchange.call(paths.RemoveWatch, watch=message.watcher_id.partition(":")[0])
    return {}


async def _watch(exchange: Exchange, message: _Watching, emit: Emit) -> None:
    watch, _, directory = (await _create_watcher(exchange, message))["watcherId"].partition(":")
    read = paths.WatchEvents(events=[], next_offset=0)
    try:
        await emit({"start": {}})
        while not read.ended:
            read = await exchange.call(
                paths.ReadWatch, watch=watch, offset=read.next_offset, wait_s=paths.MAX_WATCH_WAIT_S
            )
            messages = [{"filesystem": each} for each in await _events(exchange, directory, read)]
            await emit(*messages or [{"keepalive": {}}])
    finally:
        await exchange.tell(paths.RemoveWatch, watch=watch)


METHODS = {
    "Stat": connect.unary(_Path, _stat),
    "MakeDir": connect.unary(_Path, _make_directory),
    "Move": connect.unary(_Move, _move),
    "Remove": connect.unary(_Removal, _remove),
    "ListDir": connect.unary(_Listing, _list),
    "WatchDir": connect.server_stream(_Watching, _watch),
    "CreateWatcher": connect.unary(_Watching, _create_watcher),
    "GetWatcherEvents": connect.unary(_Watcher, _get_watcher_events),
    "RemoveWatcher": connect.unary(_Watcher, _remove_watcher),
}
