"""One machine's files as one user sees them, in requests of a size that the daemon takes."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio

from sandbox_core.api import trees
from sandbox_core.api.base import Caller, Host, Request, Result, ResultT, User
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.compare.three_way import file_fingerprint
from sandbox_core.workspace.limits import EntryCounter, over_limit
from sandbox_core.workspace.paths import Parts, below, can_name

_TELL_S = 10
_TOO_MANY_FOR_AN_OLD_AGENT = "Too many entries in one directory"

_T = TypeVar("_T")


def bad_answer(what: str) -> FirecellError:
    return FirecellError(
        "machine_failed",
        f"The machine answered with {what}, which a sound one never does. Do not trust it.",
    )


def fits_in_batch(paths: int, path_chars: int, size_bytes: int) -> bool:
    has_room = paths <= trees.MAX_BATCH_PATHS and path_chars < trees.MAX_BATCH_PATH_CHARS
    return has_room and size_bytes <= trees.MAX_BATCH_BYTES


def batches(items: Iterable[_T], cost: Callable[[_T], tuple[int, int]]) -> Iterator[list[_T]]:
    """Group items by their `cost`, in characters of paths and in bytes of data."""
    batch: list[_T] = []
    all_chars = all_bytes = 0
    for item in items:
        chars, size_bytes = cost(item)
        if batch and not fits_in_batch(len(batch) + 1, all_chars + chars, all_bytes + size_bytes):
            yield batch
            batch, all_chars, all_bytes = [], 0, 0
        batch.append(item)
        all_chars += chars
        all_bytes += size_bytes
    if batch:
        yield batch


class GuestTree:
    def __init__(self, host: Host, tenant: str, caller: Caller, machine: str, user: User) -> None:
        self._host = host
        self._caller = caller
        self._tenant = tenant
        self._machine = machine
        self._user = user
        self._generation: str | None = None
        self._passed_bytes = 0

    async def begin(self, tool: str, source: str, destination: str, via: str) -> Caller:
        """Before all else: the daemon says whether this copy is allowed.

        From here on it is bound to that machine, and not to its name. Returns the caller so bound.
        """
        copy = {"tool": tool, "source": source, "destination": destination, "via": via}
        identity = await self._call(
            trees.BeginCopy.parse({"machine": self._machine, "user": self._user, **copy})
        )
        self._caller = self._caller.model_copy(update={"machine_id": identity.machine_id})
        # One file is known by its own version, and can be read during a dry run as by read_file.
        self._generation = None if via == "file" else identity.generation
        return self._caller

    @asynccontextmanager
    async def ending(self) -> AsyncIterator[None]:
        """For a copy that has begun: puts on record how the block ends, and what passed in it."""
        outcome = "broken_off"
        try:
            yield
            outcome = "ok"
        except FirecellError as error:
            outcome = error.code
            raise
        finally:
            await self._tell(
                trees.EndCopy(
                    machine=self._machine,
                    machine_id=self._caller.machine_id,
                    outcome=outcome,
                    size_bytes=self._passed_bytes,
                )
            )

    @property
    def _where(self) -> dict[str, Any]:
        return {"machine": self._machine, "user": self._user, "generation": self._generation}

    async def status(self, path: str) -> trees.PathStatus:
        found = await self._call(trees.StatPath(**self._where, path=path))
        if not found.path.startswith("/") or not can_name(found.path):
            raise bad_answer("a path that is not one")
        return found

    async def list_some(self, paths: Iterable[str]) -> list[trees.Listing]:
        """The whole listings of one or more of the first paths."""

        async def ask(batch: list[str]) -> list[trees.Listing]:
            listings = await self._list(batch)
            for at, (path, listing) in enumerate(zip(batch, listings, strict=False)):
                if listing.problem == _TOO_MANY_FOR_AN_OLD_AGENT:
                    raise over_limit("has a directory that is too large for this machine to list")
                if listing.more:
                    return [*listings[:at], await self._list_rest(path, listing)]
            return listings

        return await _ask_for_some(ask, paths)

    async def _list(self, paths: list[str], skip: int = 0) -> list[trees.Listing]:
        request = trees.ListDirectories(**self._where, paths=paths, skip=skip)
        return (await self._call(request)).listings

    async def _list_rest(self, path: str, page: trees.Listing) -> trees.Listing:
        entries, counter = list[trees.Entry](), EntryCounter(path)
        while page.problem is None:
            for entry in page.entries:
                counter.count((entry.name,), entry.target or "")
            entries += page.entries
            if not page.more:
                return trees.Listing.model_construct(entries=entries)
            pages = await self._list([path], skip=len(entries))
            if not page.entries or len(pages) != 1:
                raise bad_answer("a listing that does not end")
            (page,) = pages
        return page

    async def list_all(
        self, root: str, directories: Iterable[Parts]
    ) -> AsyncIterator[tuple[Parts, trees.Listing]]:
        waiting = deque(directories)
        while waiting:
            for listing in await self.list_some(below(root, path) for path in waiting):
                yield waiting.popleft(), listing

    async def fingerprints(
        self, root: str, is_executable: Mapping[Parts, bool]
    ) -> AsyncIterator[tuple[Parts, str | None]]:
        """Of the files that `is_executable` has as keys. None for one that cannot be read."""

        async def ask(batch: list[str]) -> list[str | None]:
            return (await self._call(trees.DigestFiles(**self._where, paths=batch))).digests

        waiting = deque(is_executable)
        while waiting:
            for digest in await _ask_for_some(ask, (below(root, path) for path in waiting)):
                path = waiting.popleft()
                yield path, digest and file_fingerprint(digest, is_executable[path])

    async def get(self, spans: list[trees.Span]) -> list[trees.Piece]:
        request = trees.GetFiles(**self._where, spans=spans)
        pieces = (await self._call(request)).pieces
        if len(pieces) != len(spans):
            raise bad_answer("the wrong number of files")
        self._passed_bytes += sum(len(piece.data) for piece in pieces)
        return pieces

    async def put(self, upload: str, parts: list[trees.Part]) -> None:
        await self._call(trees.PutFiles(**self._where, upload=upload, parts=parts))
        self._passed_bytes += sum(len(part.data) for part in parts)

    async def remove(self, versions: Mapping[str, str], keep: str) -> None:
        for batch in batches(versions.items(), lambda each: (len(each[0]), 0)):
            await self._call(trees.RemoveFiles(**self._where, versions=dict(batch), keep=keep))

    async def write(
        self, upload: str, path: str, offset_bytes: int, data: bytes, last: bool
    ) -> None:
        request = trees.WritePart(
            **self._where, upload=upload, path=path, offset_bytes=offset_bytes, data=data, last=last
        )
        await self._call(request)
        self._passed_bytes += len(data)

    async def discard(self, upload: str, path: str) -> None:
        """Remove what has been sent of an unfinished file."""
        await self._tell(
            trees.DiscardUpload(machine=self._machine, user=self._user, upload=upload, path=path)
        )

    async def records(self) -> trees.Baseline:
        return await self._call(trees.GetBaseline(machine=self._machine))

    async def update_records(
        self, records: dict[str, str | None], deliveries: dict[str, str | None]
    ) -> None:
        await self._call(
            trees.UpdateBaseline(
                machine=self._machine,
                generation=self._generation,
                records=records,
                deliveries=deliveries,
            )
        )

    async def _tell(self, request: Request[Result]) -> None:
        """Also when cancelled. If it fails, whatever led here says more."""
        with anyio.move_on_after(_TELL_S, shield=True), suppress(FirecellError):
            await self._call(request)

    async def _call(self, request: Request[ResultT]) -> ResultT:
        return await self._host.call(self._tenant, request, caller=self._caller)


async def _ask_for_some(
    ask: Callable[[list[str]], Awaitable[list[_T]]], paths: Iterable[str]
) -> list[_T]:
    batch = next(batches(paths, lambda path: (len(path), 0)))
    answers = await ask(batch)
    if not 0 < len(answers) <= len(batch):
        raise bad_answer("the wrong number of results")
    return answers
