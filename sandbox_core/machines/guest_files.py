"""One user's files in one machine. Answers are checked for shape and size, and not sanitized."""

import itertools
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple, Protocol, TypeVar

import anyio
from pydantic import BaseModel, Field, ValidationError

from sandbox_core.api import trees
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.codec import Fields, Frame, ProtocolError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import Agent, Count, new_once, validate

_TIMEOUT_S = 30
_DISCARD_S = 5
_DIGEST_TIMEOUT_S = 300
_READING = ("digest_files", "get_files", "list_directories", "read_window", "stat_path")

_T = TypeVar("_T")
_Text = Annotated[str, Field(max_length=200)]
# Validation stops at the first fault, or a frame full of them would hold up the daemon.
_BATCH = Field(max_length=trees.MAX_BATCH_PATHS, fail_fast=True)


class Window(NamedTuple):
    data: bytes
    offset_bytes: int
    size_bytes: int
    version: str


class _WindowAnswer(BaseModel):
    offset_bytes: Count
    size_bytes: Count
    version: _Text


class _Sizes(BaseModel):
    sizes: Annotated[list[Count], _BATCH]


class _Resolved(BaseModel):
    path: str


class _PieceAnswer(BaseModel):
    data_bytes: Count = 0
    size_bytes: Count = 0
    version: _Text = ""
    problem: _Text | None = None


class _PiecesAnswer(BaseModel):
    pieces: Annotated[list[_PieceAnswer], _BATCH]


def _require(condition: bool) -> None:
    if not condition:
        raise ProtocolError("an answer that does not fit its request")


class Asker(Protocol):
    async def ask(
        self, call: Callable[[Agent], Awaitable[_T]], *, while_held: bool = False
    ) -> _T: ...


class GuestFiles:
    def __init__(self, machine: Asker, user: str) -> None:
        self._machine = machine
        self._user = user

    async def _ask(
        self,
        action: str,
        fields: Fields,
        parse: Callable[[Frame], _T],
        payload: bytes = b"",
        timeout_s: float = _TIMEOUT_S,
    ) -> _T:
        async def ask(agent: Agent) -> _T:
            request = {**fields, "action": action, "user": self._user}
            return parse(await agent.files(request, payload, timeout_s))

        return await self._machine.ask(ask, while_held=action in _READING)

    async def read(
        self, path: str, offset_bytes: int, length_bytes: int, skip_lines: int = 0
    ) -> Window:
        def parse(answer: Frame) -> Window:
            _require(len(answer.payload) <= length_bytes)
            return Window(answer.payload, **dict(validate(_WindowAnswer, answer.fields)))

        where = {
            "offset_bytes": offset_bytes,
            "length_bytes": length_bytes,
            "skip_lines": skip_lines,
        }
        return await self._ask("read_window", {"path": path, **where}, parse)

    async def read_whole(self, path: str, max_bytes: int) -> Window:
        last = first = await self.read(path, 0, trees.MAX_BATCH_BYTES)
        data = bytearray(first.data)
        while (
            len(last.data) == trees.MAX_BATCH_BYTES
            and max(len(data), first.size_bytes) <= max_bytes
        ):
            last = await self.read(path, len(data), trees.MAX_BATCH_BYTES)
            if last.version != first.version:
                raise FirecellError("not_ready", "The file changed while it was read. Try again.")
            data += last.data
        if max(len(data), first.size_bytes) > max_bytes:
            raise FirecellError(
                "limit_reached", f"The file is over {max_bytes} bytes. Work on it with exec."
            )
        return first._replace(data=bytes(data))

    async def write(self, path: str, content: bytes, version: str | None = None) -> None:
        """All or nothing. With a `version`, only if the file still has it."""
        upload = secrets.token_hex(8)
        try:
            for offset in range(0, len(content) or 1, trees.MAX_BATCH_BYTES):
                end = offset + trees.MAX_BATCH_BYTES
                part, last = content[offset:end], end >= len(content)
                await self.write_part(upload, path, offset, part, last, version)
        except BaseException:
            if len(content) > trees.MAX_BATCH_BYTES:
                with (
                    anyio.move_on_after(_DISCARD_S, shield=True),
                    suppress(FirecellError, RefusedError),
                ):
                    await self.discard(upload, path)
            raise

    async def write_part(
        self,
        upload: str,
        path: str,
        offset_bytes: int,
        data: bytes,
        last: bool,
        version: str | None,
    ) -> None:
        fields = {"path": path, "upload": upload, "version": version, "once": new_once()}
        of_part = {**fields, "offset_bytes": offset_bytes, "last": last}
        await self._ask("write_file", of_part, lambda _: None, data)

    async def resolve(self, path: str) -> str:
        return await self._ask(
            "resolve", {"path": path}, lambda answer: validate(_Resolved, answer.fields).path
        )

    async def patch(self, path: str, old: bytes | None, max_bytes: int) -> bytes:
        fields = {"path": path, "existed": old is not None, "max_bytes": max_bytes}
        return await self._ask("patch", fields, lambda answer: answer.payload, old or b"")

    async def discard(self, upload: str, path: str) -> None:
        await self._ask("discard_upload", {"upload": upload, "path": path}, lambda _: None)

    async def stat(self, path: str) -> trees.PathStatus:
        def parse(answer: Frame) -> trees.PathStatus:
            return validate(trees.PathStatus, {**answer.fields, "notes": []})

        return await self._ask("stat_path", {"path": path}, parse)

    async def list_directories(self, paths: Sequence[str], skip: int = 0) -> trees.Listings:
        def parse(answer: Frame) -> trees.Listings:
            ends = list(itertools.accumulate(validate(_Sizes, answer.fields).sizes))
            _require(1 <= len(ends) <= len(paths))
            try:
                listings = [
                    trees.Listing.model_validate_json(answer.payload[start:end])
                    for start, end in itertools.pairwise([0, *ends])
                ]
            except ValidationError:
                raise ProtocolError("a listing of the wrong shape") from None
            return trees.Listings(listings=listings)

        return await self._ask("list_directories", {"paths": paths, "skip": skip}, parse)

    async def digest(self, paths: Sequence[str]) -> trees.Digests:
        def parse(answer: Frame) -> trees.Digests:
            result = validate(trees.Digests, {**answer.fields, "notes": []})
            _require(1 <= len(result.digests) <= len(paths))
            return result

        return await self._ask("digest_files", {"paths": paths}, parse, timeout_s=_DIGEST_TIMEOUT_S)

    async def get(self, spans: Sequence[trees.Span]) -> trees.Pieces:
        def parse(answer: Frame) -> trees.Pieces:
            answers = validate(_PiecesAnswer, answer.fields).pieces
            _require(len(answers) == len(spans))
            pieces, start = [], 0
            for each, span in zip(answers, spans, strict=True):
                data = answer.payload[start : start + each.data_bytes]
                _require(len(data) == each.data_bytes <= span.length_bytes)
                start += len(data)
                pieces.append(trees.Piece(data=data, **each.model_dump(exclude={"data_bytes"})))
            return trees.Pieces(pieces=pieces)

        wanted = [(span.path, span.offset_bytes, span.length_bytes) for span in spans]
        return await self._ask("get_files", {"spans": wanted}, parse)

    async def remove(self, versions: Mapping[str, str], keep: str) -> None:
        fields = {"versions": versions, "keep": keep, "once": new_once()}
        await self._ask("remove_files", fields, lambda _: None)

    async def put(self, upload: str, parts: Sequence[trees.Part]) -> None:
        described = [
            {**part.model_dump(exclude={"data"}), "data_bytes": len(part.data)} for part in parts
        ]
        fields = {"upload": upload, "parts": described, "once": new_once()}
        await self._ask("put_files", fields, lambda _: None, b"".join(part.data for part in parts))
