"""The server's side of Connect RPC, with the JSON codec: https://connectrpc.com/docs/protocol

The library for it wants protobuf classes made from E2B's files, and reads a body by its own limits.
"""

import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import anyio
import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from mcp_server.http.allowances import BYTES_PER_REQUEST
from mcp_server.http.e2b.envd.exchange import Answer, Exchange
from mcp_server.http.e2b.errors import as_http, connect_error
from mcp_server.http.exchanges import (
    MAX_JSON_BYTES,
    MAX_JSON_PARTS,
    check_length,
    check_parts,
    read_json_body,
    until_hung_up,
)
from mcp_server.http.problems import HttpError
from policies.output import clean_line
from sandbox_core.api.streams import MAX_TIMEOUT_S
from sandbox_core.errors import FirecellError, invalid_argument
from sandbox_core.workspace.streaming import LimitedReader

JSON = "application/json"
STREAM = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")  # Flags, and the message's length.
_END_OF_STREAM = 2

Json = dict[str, Any]
Emit = Callable[..., Awaitable[None]]
"""Sends its arguments, which are messages, in one write."""


class Message(BaseModel):
    """Protobuf's JSON takes a field by either name. Newer SDKs send fields that we do not know."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="ignore")


_M = TypeVar("_M", bound=Message)


class DeadlineError(HttpError):
    def __init__(self) -> None:
        super().__init__(HTTPStatus.GATEWAY_TIMEOUT, "limit_reached", "The time has run out.")


def unary(kind: type[_M], handle: Callable[[Exchange, _M], Awaitable[Json]]) -> Answer:
    async def answer(exchange: Exchange) -> None:
        message = await read_message(exchange, kind)
        async with exchange.calling():
            with _deadline(exchange):
                result = await until_hung_up(exchange.http, partial(handle, exchange, message))
        await exchange.reply(result)

    return answer


def server_stream(
    kind: type[_M], handle: Callable[[Exchange, _M, Emit], Awaitable[None]]
) -> Answer:
    async def work(exchange: Exchange, emit: Emit) -> None:
        messages = _read_stream(exchange, kind)
        message = await anext(messages, None)
        if message is None or await anext(messages, None) is not None:
            raise invalid_argument("Send one message.")
        await until_hung_up(exchange.http, partial(handle, exchange, message, emit))

    return partial(_answer_with_stream, work)


def client_stream(
    kind: type[_M], handle: Callable[[Exchange, AsyncIterator[_M]], Awaitable[Json]]
) -> Answer:
    async def work(exchange: Exchange, emit: Emit) -> None:
        await emit(await handle(exchange, _read_stream(exchange, kind)))

    return partial(_answer_with_stream, work)


def timeout_s(exchange: Exchange) -> float:
    given = exchange.http.headers.get("connect-timeout-ms", "0")
    if not (given.isascii() and given.isdigit() and len(given) <= 10):
        raise invalid_argument("Connect-Timeout-Ms must be a number of up to ten digits.")
    return int(given) / 1000 or MAX_TIMEOUT_S


async def read_message(exchange: Exchange, kind: type[_M]) -> _M:
    _check_media_type(exchange, JSON)
    host = exchange.sandbox.host
    allowances = host.admission.allowances
    return _parse(
        kind, await read_json_body(exchange.http, allowances, host.principal, MAX_JSON_BYTES)
    )


async def _read_stream(exchange: Exchange, kind: type[_M]) -> AsyncIterator[_M]:
    _check_media_type(exchange, STREAM)
    body, host = LimitedReader(exchange.http.stream()), exchange.sandbox.host
    while header := await body.read(_ENVELOPE.size):
        flags, size_bytes = _ENVELOPE.unpack(_whole(header, _ENVELOPE.size))
        if flags:
            raise invalid_argument("Send messages with no compression and no other flag.")
        check_length(size_bytes, MAX_JSON_BYTES, "Send less in one message.")
        if size_bytes > BYTES_PER_REQUEST:
            host.admission.allowances.spend_bytes(host.principal, size_bytes, MAX_JSON_BYTES)
        check_parts(text := _whole(await body.read(size_bytes), size_bytes), MAX_JSON_PARTS)
        yield _parse(kind, text)
        await anyio.lowlevel.checkpoint()  # One chunk of a body may hold thousands.


def _whole(data: bytes, size_bytes: int) -> bytes:
    if len(data) < size_bytes:
        raise invalid_argument("The body ends in the middle of a message.")
    return data


def _check_media_type(exchange: Exchange, wanted: str) -> None:
    if exchange.http.headers.get("content-type", "").partition(";")[0].strip().lower() != wanted:
        message = f"Send the header `Content-Type: {wanted}`."
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "invalid_argument", message)


def _parse(kind: type[_M], text: bytes) -> _M:
    try:
        return kind.model_validate_json(text or b"{}")
    except ValidationError as error:
        problem = error.errors()[0]
        where, _ = clean_line(".".join(map(str, problem["loc"])) or "The message", 80)
        raise invalid_argument(f"{where} is not valid: {problem['msg']}.") from None


async def _answer_with_stream(
    work: Callable[[Exchange, Emit], Awaitable[None]], exchange: Exchange
) -> None:
    async def emit(*messages: Json) -> None:
        await exchange.write(b"".join(map(_enveloped, messages)), STREAM)

    end: Json = {}
    try:
        async with exchange.calling():
            with _deadline(exchange):
                await work(exchange, emit)
    except FirecellError as error:
        end = {"error": connect_error(failure := as_http(error))}
        if exchange.has_begun and failure.status == HTTPStatus.BAD_GATEWAY:
            # The SDKs say this themselves when a stream is reset, which takes HTTP/2.
            end["error"]["message"] = "The sandbox was killed or reached its end of life"
    await exchange.write(_enveloped(end, _END_OF_STREAM), STREAM, last=True)


@contextmanager
def _deadline(exchange: Exchange) -> Iterator[None]:
    with anyio.move_on_after(timeout_s(exchange)) as scope:
        yield
    if scope.cancelled_caught:
        raise DeadlineError


def _enveloped(message: Json, flags: int = 0) -> bytes:
    text = pydantic_core.to_json(message)
    return _ENVELOPE.pack(flags, len(text)) + text
