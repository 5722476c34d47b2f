"""One user's files in one machine. Answers are checked for shape and size, and not sanitized."""

import io
import itertools
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Protocol, TypeVar

import anyio
from pydantic import BaseModel, Field, ValidationError

from sandbox_core.api import Request, Result, paths, trees
from sandbox_core.api.base import ResultT
from sandbox_core.errors import FirecellError, limit_reached, not_ready
from sandbox_core.guest.agent.codec import Fields, Frame, ProtocolError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import Agent, Count, new_once, validate

_TIMEOUT_S = 30
_DISCARD_S = 5
_SLOW_TIMEOUT_S = 300
_SLOW = ("digest_files", "move_path", "remove_path")
_READING = (
    *("digest_files", "get_files", "list_directories", "list_directory", "read_window"),
    *("stat_file", "stat_path"),
)

_T = TypeVar("_T")
_Text = Annotated[str, Field(max_length=200)]
# Validation stops at the first fault, or a frame full of them would hold up the daemon.
_BATCH = Field(max_length=trees.MAX_BATCH_PATHS, fail_fast=True)


class Window(BaseModel):
    data: bytes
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


@dataclass(frozen=True)
class GuestFiles:
    _machine: Asker
    _user: str

    async def _ask(
        self, action: str, fields: Fields, parse: Callable[[Frame], _T], payload: bytes = b""
    ) -> _T:
        request = {**fields, "action": action, "user": self._user}
        timeout_s = _SLOW_TIMEOUT_S if action in _SLOW else _TIMEOUT_S

        async def ask(agent: Agent) -> _T:
            return parse(await agent.files(request, payload, timeout_s))

        try:
            return await self._machine.ask(ask, while_held=action in _READING)
        except RefusedError as error:
            if error.reason == "fault" and f"has no attribute '{action}'" in error.detail:
                raise RefusedError("old_agent") from None
            raise

    async def _change(self, action: str, fields: Fields, payload: bytes = b"") -> Result:
        if action != "discard_upload":  # That one can be repeated.
            fields = {**fields, "once": new_once()}
        return await self._ask(action, fields, lambda _: Result(), payload)

    async def do(self, step: trees.FileStep[Any]) -> Result:
        """A step is the agent's action of the same name, with the same fields and data apart."""
        action, fields = step.operation, step.model_dump(exclude={"machine", "user", "generation"})
        match step:
            case trees.StatPath():
                return await self._ask(action, fields, _status)
            case trees.ListDirectories():
                return await self._ask(action, fields, partial(_listings, len(step.paths)))
            case trees.DigestFiles():
                return await self._ask(action, fields, partial(_digests, len(step.paths)))
            case trees.GetFiles():
                spans = [(span.path, span.offset_bytes, span.length_bytes) for span in step.spans]
                return await self._ask(action, {"spans": spans}, partial(_pieces, step.spans))
            case trees.PutFiles():
                for part in fields["parts"]:
                    part["data_bytes"] = len(part.pop("data"))
                return await self._change(action, fields, b"".join(x.data for x in step.parts))
            case trees.WritePart():
                data = fields.pop("data")
                return await self._change("write_file", {**fields, "version": None}, data)
        return await self._change(action, fields)

    async def carry_out(self, request: Request[ResultT], *, once: bool) -> ResultT:
        """One of `api.paths`, which is the agent's action of the same name, fields and answer."""

        def parse(answer: Frame) -> ResultT:
            return validate(request.result_type(), {**answer.fields, "notes": []})

        fields = request.model_dump(exclude={"machine"}) | {"once": new_once() if once else None}
        return await self._ask(request.operation, fields, parse)

    async def start_watch(self, request: paths.CreateWatch, watch: str) -> None:
        await self._change(request.operation, request.model_dump() | {"watch": watch})

    async def read(
        self, path: str, offset_bytes: int, length_bytes: int, skip_lines: int = 0
    ) -> Window:
        def parse(answer: Frame) -> Window:
            _require(len(answer.payload) <= length_bytes)
            return validate(Window, {**answer.fields, "data": answer.payload})

        span = {"path": path, "offset_bytes": offset_bytes, "length_bytes": length_bytes}
        return await self._ask("read_window", {**span, "skip_lines": skip_lines}, parse)

    async def read_whole(self, path: str, max_bytes: int) -> Window:
        last = first = await self.read(path, 0, trees.MAX_BATCH_BYTES)
        data = bytearray(first.data)
        while max(len(data), first.size_bytes) <= max_bytes:
            if len(last.data) < trees.MAX_BATCH_BYTES:
                return first.model_copy(update={"data": bytes(data)})
            last = await self.read(path, len(data), trees.MAX_BATCH_BYTES)
            if last.version != first.version:
                raise not_ready("The file changed while it was read. Try again.")
            data += last.data
        raise limit_reached(f"The file is over {max_bytes} bytes. Work on it with exec.")

    async def write(self, path: str, content: bytes, version: str | None = None) -> None:
        """All or nothing. With a `version`, only if the file still has it."""
        file = {"upload": secrets.token_hex(8), "path": path}
        try:
            for offset in range(0, len(content) or 1, trees.MAX_BATCH_BYTES):
                end = offset + trees.MAX_BATCH_BYTES
                part = {"offset_bytes": offset, "last": end >= len(content), "version": version}
                await self._change("write_file", {**file, **part}, content[offset:end])
        except BaseException:
            if len(content) > trees.MAX_BATCH_BYTES:
                with (
                    anyio.move_on_after(_DISCARD_S, shield=True),
                    suppress(FirecellError, RefusedError),
                ):
                    await self._change("discard_upload", file)
            raise

    async def resolve(self, path: str) -> str:
        return await self._ask(
            "resolve", {"path": path}, lambda answer: validate(_Resolved, answer.fields).path
        )

    async def patch(self, path: str, old: bytes | None, max_bytes: int) -> bytes:
        fields = {"path": path, "existed": old is not None, "max_bytes": max_bytes}
        return await self._ask("patch", fields, lambda answer: answer.payload, old or b"")


def _status(answer: Frame) -> trees.PathStatus:
    return validate(trees.PathStatus, {**answer.fields, "notes": []})


def _listings(asked: int, answer: Frame) -> trees.Listings:
    ends = list(itertools.accumulate(validate(_Sizes, answer.fields).sizes))
    _require(1 <= len(ends) <= asked)
    texts = (answer.payload[start:end] for start, end in itertools.pairwise([0, *ends]))
    try:
        return trees.Listings(listings=list(map(trees.Listing.model_validate_json, texts)))
    except ValidationError:
        raise ProtocolError("a listing of the wrong shape") from None


def _digests(asked: int, answer: Frame) -> trees.Digests:
    result = validate(trees.Digests, {**answer.fields, "notes": []})
    _require(1 <= len(result.digests) <= asked)
    return result


def _pieces(spans: list[trees.Span], answer: Frame) -> trees.Pieces:
    answers = validate(_PiecesAnswer, answer.fields).pieces
    _require(len(answers) == len(spans))
    pieces, payload = [], io.BytesIO(answer.payload)
    for each, span in zip(answers, spans, strict=True):
        _require(each.data_bytes <= span.length_bytes)
        data = payload.read(each.data_bytes)
        _require(len(data) == each.data_bytes)
        pieces.append(trees.Piece(data=data, **each.model_dump(exclude={"data_bytes"})))
    return trees.Pieces(pieces=pieces)
