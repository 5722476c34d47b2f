"""The code interpreter: /execute and /contexts. A context's id is its language and its name."""

import codecs
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing
from functools import partial
from secrets import token_hex

import anyio
import pydantic_core

from mcp_server.http.e2b.envd.connect import Json, Message, read_message
from mcp_server.http.e2b.envd.exchange import E2B_HOME, OUR_USER, Exchange
from mcp_server.http.exchanges import MAX_JSON_BYTES, check_parts, until_hung_up
from sandbox_core.api import code as api
from sandbox_core.api.streams import MAX_TIMEOUT_S
from sandbox_core.errors import FirecellError, invalid_argument, machine_failed, not_found

_LINES = "application/x-ndjson"
# A short cell is over by then, and costs one request.
_FIRST_OUTPUT_S = 1
# Events are parsed on the event loop, at a cost for each part. The largest table fits in this.
MAX_EVENT_PARTS = 250_000
_TOO_MANY_PARTS = api.DisplayEvent(
    type="display",
    data={"text/plain": "(This has too many parts to show. Write it to a file.)"},
    is_result=False,
)
# E2B has these from the start. Ours are made by their first cell.
_DEFAULTS = tuple(
    api.ContextInfo(context=api.DEFAULT_CONTEXT, language=language, user=OUR_USER, cwd=E2B_HOME)
    for language in ("python", "javascript")
)
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    api.TABLE: "data",
    api.CHART: "chart",
}


class _NewContext(Message):
    language: str | None = None
    cwd: str | None = None


class _Cell(Message):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


def _described(context: api.ContextInfo) -> Json:
    identifier = f"{context.language}-{context.context}"
    return {"id": identifier, "language": context.language, "cwd": context.cwd}


async def _contexts(exchange: Exchange) -> dict[str, api.ContextInfo]:
    listed = (await exchange.call(api.ListContexts)).contexts
    return {_described(each)["id"]: each for each in (*_DEFAULTS, *listed) if each.user == OUR_USER}


async def _find(exchange: Exchange, identifier: str) -> Json:
    if (found := (await _contexts(exchange)).get(identifier)) is None:
        raise not_found("There is no such context. list_code_contexts() shows those that exist.")
    return {"language": found.language, "context": found.context}


async def list_contexts(exchange: Exchange) -> None:
    async with exchange.calling():
        contexts = await _contexts(exchange)
    await exchange.reply([_described(each) for each in contexts.values()])


async def create_context(exchange: Exchange) -> None:
    wanted = await read_message(exchange, _NewContext)
    cwd, name = exchange.path(wanted.cwd or E2B_HOME), token_hex(8)
    async with exchange.calling():
        made = await exchange.call(
            api.CreateContext, language=wanted.language, context=name, cwd=cwd
        )
    await exchange.reply(_described(made.contexts[0]))


async def _change_context(
    kind: type[api.RestartContext | api.RemoveContext], exchange: Exchange
) -> None:
    async with exchange.calling():
        found = await _find(exchange, exchange.http.path_params["id"])
        try:
            await exchange.call(kind, **found)
        except FirecellError as error:  # A default one that has run no cell is empty already.
            if error.reason != "unknown_context":
                raise
    await exchange.reply(None)


restart_context = partial(_change_context, api.RestartContext)
remove_context = partial(_change_context, api.RemoveContext)


async def execute(exchange: Exchange) -> None:
    """A client that hangs up, as the SDKs do at their timeout, interrupts its cell."""
    cell = await read_message(exchange, _Cell)
    if cell.context_id and cell.language:
        raise invalid_argument("Give `context_id` or `language`, not both.")
    async with exchange.calling():
        await until_hung_up(exchange.http, partial(_run, exchange, cell))
    await exchange.write(_line(type="end_of_execution"), _LINES, last=True)


async def _run(exchange: Exchange, cell: _Cell) -> None:
    reader, translator = token_hex(8), _Translator()
    started = await exchange.call(
        api.StartCell,
        **await _find(exchange, cell.context_id)
        if cell.context_id
        else {"language": cell.language},
        code=cell.code,
        cwd=E2B_HOME,
        env=exchange.variables | (cell.env_vars or {}),
        timeout_s=MAX_TIMEOUT_S,
        wait_s=_FIRST_OUTPUT_S,
        reader=reader,
        unread="hang_up",
        charts=True,
    )
    async with aclosing(exchange.follow(started, reader)) as outputs:
        with ExitStack() as held:
            async for output in outputs:
                if (
                    translator.held_bytes
                    <= MAX_JSON_BYTES
                    < translator.held_bytes + len(output.stdout)
                ):
                    held.enter_context(exchange.hold("large_bodies"))
                lines = [line async for line in translator.feed(output.stdout)]
                await exchange.write(b"".join(lines), _LINES)
                if translator.held_bytes <= MAX_JSON_BYTES:
                    held.close()
    if not translator.has_ended:
        raise machine_failed("The cell ended without a result.")


class _Translator:
    """From a cell's events to E2B's lines."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in ("stdout", "stderr")}
        self._events = api.CellEvents(_screened)
        # Of an event that is not yet whole.
        self.held_bytes = 0
        self.has_ended = False

    async def feed(self, data: bytes) -> AsyncIterator[bytes]:
        self.held_bytes += len(data)
        for event, size_bytes in self._events.feed(data):
            self.held_bytes -= size_bytes + 1
            yield b"".join(self._lines(event))
            await anyio.lowlevel.checkpoint()  # One piece of output may hold thousands.

    def _lines(self, event: api.CellEvent) -> Iterator[bytes]:
        match event:
            case api.StreamEvent():
                yield from self._text(event.type, event.data)
            case api.DisplayEvent():
                yield _result(event)
            case api.EndEvent():
                self.has_ended = True
                for stream in self._decoders:
                    yield from self._text(stream, b"")
                if event.execution_count is not None:
                    yield _line(type="number_of_executions", execution_count=event.execution_count)
                if (error := event.error) is not None:
                    yield _line(
                        type="error", name=error.name, value=error.value, traceback=error.traceback
                    )

    def _text(self, stream: str, data: bytes) -> Iterator[bytes]:
        if text := self._decoders[stream].decode(data, final=self.has_ended):
            yield _line(type=stream, text=text, timestamp=time.time_ns())


def _screened(line: bytes) -> bytes:
    try:
        check_parts(line, MAX_EVENT_PARTS)
    except FirecellError:
        return _TOO_MANY_PARTS.model_dump_json().encode()
    return line


def _result(event: api.DisplayEvent) -> bytes:
    known = {_FORMATS[kind]: value for kind, value in event.data.items() if kind in _FORMATS}
    extra = {kind: value for kind, value in event.data.items() if kind not in _FORMATS}
    # E2B shows a string without its quotes.
    if (
        isinstance(text := known.get("text"), str)
        and text[:1] in ("'", '"')
        and text[0] == text[-1]
    ):
        known["text"] = text[1:-1]
    return _line(type="result", is_main_result=event.is_result, **known, extra=extra)


def _line(**fields: object) -> bytes:
    # In ASCII, since httpx also ends a line at U+2028 and the like.
    return pydantic_core.to_json(fields, ensure_ascii=True, inf_nan_mode="null") + b"\n"
