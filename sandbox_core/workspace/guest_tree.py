"""One machine's files as one user sees them, in requests of a size that the daemon takes."""

import shlex
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from sandbox_core.api import trees
from sandbox_core.api.base import Caller, Host, Request, ResultT, User
from sandbox_core.api.jobs import Exec
from sandbox_core.errors import FirecellError, machine_failed
from sandbox_core.guest.agent.protocol import NO_PROFILES
from sandbox_core.workspace.compare.three_way import file_fingerprint
from sandbox_core.workspace.limits import EntryCounter, over_limit
from sandbox_core.workspace.paths import Parts, below, can_name

_TELL_S = 10
_TOO_MANY_FOR_AN_OLD_AGENT = "Too many entries in one directory"

_T = TypeVar("_T")


def bad_answer(what: str) -> FirecellError:
    return machine_failed(
        f"The machine answered with {what}, which a sound one never does. Do not trust it."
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


@dataclass
class GuestTree:
    _host: Host
    _tenant: str
    caller: Caller
    machine: str
    _user: User
    generation: str | None = None
    _passed_bytes: int = 0

    async def begin(self, tool: str, source: str, destination: str, via: str) -> None:
        """Before all else: the daemon says whether this copy is allowed.

        From here on `caller` is bound to that machine, and not to its name.
        """
        copy = {"tool": tool, "source": source, "destination": destination, "via": via}
        where = {"machine": self.machine, "user": self._user}
        identity = await self.call(trees.BeginCopy.parse(where | copy))
        self.caller = self.caller.model_copy(update={"machine_id": identity.machine_id})
        # One file is known by its own version, and can be read during a dry run as by read_file.
        self.generation = None if via == "file" else identity.generation

    @asynccontextmanager
    async def copying(self, tool: str, source: str, target: str, via: str) -> AsyncIterator[None]:
        """Begins a copy, and puts on record how the block ends and what passed in it."""
        await self.begin(tool, source, target, via)
        outcome = "broken_off"
        try:
            yield
            outcome = "ok"
        except FirecellError as error:
            outcome = error.code
            raise
        finally:
            which: dict[str, Any] = {"machine": self.machine, "machine_id": self.caller.machine_id}
            await self._tell(trees.EndCopy(**which, outcome=outcome, size_bytes=self._passed_bytes))

    @property
    def _where(self) -> dict[str, Any]:
        return {"machine": self.machine, "user": self._user, "generation": self.generation}

    async def status(self, path: str) -> trees.PathStatus:
        found = await self.call(trees.StatPath(**self._where, path=path))
        if not found.path.startswith("/") or not can_name(found.path):
            raise bad_answer("a path that is not one")
        return found

    async def list_some(self, paths: Iterable[str]) -> list[trees.Listing]:
        """The whole listings of one or more of the first paths."""
        batch = _first_batch(paths)
        listings = await self._list(batch)
        for at, listing in enumerate(listings):
            if listing.problem == _TOO_MANY_FOR_AN_OLD_AGENT:
                raise over_limit("has a directory that is too large for this machine to list")
            if listing.more:
                return [*listings[:at], await self._list_rest(batch[at], listing)]
        return listings

    async def _list(self, paths: list[str], skip: int = 0) -> list[trees.Listing]:
        request = trees.ListDirectories(**self._where, paths=paths, skip=skip)
        return _for_some_of(paths, (await self.call(request)).listings)

    async def _list_rest(self, path: str, page: trees.Listing) -> trees.Listing:
        entries, counter = list[trees.Entry](), EntryCounter(path)
        while page.problem is None:
            for entry in page.entries:
                counter.count((entry.name,), entry.target or "")
            entries += page.entries
            if not page.more:
                return trees.Listing.model_construct(entries=entries)
            if not page.entries:
                raise bad_answer("a listing that does not end")
            (page,) = await self._list([path], skip=len(entries))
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
        waiting = deque(is_executable)
        while waiting:
            batch = _first_batch(below(root, path) for path in waiting)
            answer = await self.call(trees.DigestFiles(**self._where, paths=batch))
            for digest in _for_some_of(batch, answer.digests):
                path = waiting.popleft()
                yield path, digest and file_fingerprint(digest, is_executable[path])

    async def get(self, spans: list[trees.Span]) -> list[trees.Piece]:
        pieces = (await self.call(trees.GetFiles(**self._where, spans=spans))).pieces
        if len(pieces) != len(spans):
            raise bad_answer("the wrong number of files")
        self._passed_bytes += sum(len(piece.data) for piece in pieces)
        return pieces

    async def put(self, upload: str, parts: list[trees.Part]) -> None:
        await self.call(trees.PutFiles(**self._where, upload=upload, parts=parts))
        self._passed_bytes += sum(len(part.data) for part in parts)

    async def remove(self, versions: Mapping[str, str], keep: str) -> None:
        for batch in batches(versions.items(), lambda each: (len(each[0]), 0)):
            await self.call(trees.RemoveFiles(**self._where, versions=dict(batch), keep=keep))

    async def write(self, data: bytes, **part: Any) -> None:
        await self.call(trees.WritePart(**self._where, data=data, **part))
        self._passed_bytes += len(data)

    async def discard(self, upload: str, path: str) -> None:
        """Remove what has been sent of an unfinished file."""
        in_any_generation = self._where | {"generation": None}
        await self._tell(trees.DiscardUpload(**in_any_generation, upload=upload, path=path))

    async def run(
        self, script: str, cwd: str, variables: Mapping[str, str], stdin: str, timeout_s: float
    ) -> int | None:
        """As a job of the caller's, with no credentials. Returns its exit code, if it has one."""
        command = {
            "command": script,
            "cwd": cwd,
            "env": {**variables, **NO_PROFILES},
            "stdin": stdin,
        }
        limits = {"timeout_s": timeout_s, "wait_s": timeout_s + _TELL_S}
        who = {"machine": self.machine, "user": self._user}
        return (await self.call(Exec.parse(who | command | limits))).exit_code

    async def remove_directory(self, path: str) -> None:
        command = shlex.join(("rm", "-rf", "--", path))
        await self._tell(
            Exec(machine=self.machine, user=self._user, command=command, env=NO_PROFILES)
        )

    async def _tell(self, request: Request[ResultT]) -> None:
        """Also when cancelled. If it fails, whatever led here says more."""
        with anyio.move_on_after(_TELL_S, shield=True), suppress(FirecellError):
            await self.call(request)

    async def call(self, request: Request[ResultT]) -> ResultT:
        return await self._host.call(self._tenant, request, caller=self.caller)


def _first_batch(paths: Iterable[str]) -> list[str]:
    return next(batches(paths, lambda path: (len(path), 0)))


def _for_some_of(batch: list[str], answers: list[_T]) -> list[_T]:
    if not 0 < len(answers) <= len(batch):
        raise bad_answer("the wrong number of results")
    return answers
