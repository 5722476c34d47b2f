"""Reading a request's body, and noticing that its client has gone."""

import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from http import HTTPStatus
from itertools import islice
from typing import NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request

from mcp_server.http.allowances import BYTES_PER_REQUEST, Allowances
from mcp_server.http.auth.principal import Principal
from mcp_server.http.problems import HttpError
from sandbox_core.concurrency.tasks import first_of

MAX_JSON_BYTES = 4 * 1024 * 1024
# With room for the most that these take: 1 MiB of stdin, two texts of 1 Mi characters, or a file of
# 8 MiB. An escape in JSON is up to six bytes for a byte, and twelve for a character.
_LARGER_JSON_MIB = {
    "exec": 8,
    "start_job": 10,
    "start_cell": 10,
    "send_to_job": 8,
    "edit_file": 25,
    "write_file": 49,
}
LARGEST_JSON_BYTES = max(_LARGER_JSON_MIB.values()) * 1024 * 1024
TOO_LARGE_REMEDY = "Send a large file by copy_in, or PUT it to the route `file`."
# Parsing and validating cost by the part, and happen on the event loop.
MAX_JSON_PARTS = 4096
_JSON_PART = re.compile(rb'"[^"]*+"?|[{\[,]')

_T = TypeVar("_T")


def check_length(size_bytes: int | str, most_bytes: int, remedy: str) -> None:
    if int(size_bytes) > most_bytes:
        message = f"The body is over {most_bytes} bytes. {remedy}"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "invalid_argument", message)


def check_parts(body: bytes, most: int) -> None:
    """Texts, lists, objects and commas are counted, without being made."""
    # Much quicker than to have the pattern step over each escape.
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if next(islice(_JSON_PART.finditer(plain), most, None), None):
        message = f"The body has over {most} parts. Send fewer arguments, or shorter lists."
        raise HttpError(HTTPStatus.BAD_REQUEST, "invalid_argument", message)


def max_json_bytes(operation: str) -> int:
    return max(MAX_JSON_BYTES, _LARGER_JSON_MIB.get(operation, 0) * 1024 * 1024)


async def read_json_body(
    http: Request, allowances: Allowances, principal: Principal, most_bytes: int
) -> bytes:
    body = bytearray()
    check_length(http.headers.get("content-length", 0), most_bytes, TOO_LARGE_REMEDY)
    with ExitStack() as held:
        async for chunk in http.stream():
            if len(body) <= MAX_JSON_BYTES < len(body) + len(chunk):
                held.enter_context(allowances.hold(principal, "large_bodies"))
            body += chunk
            check_length(len(body), most_bytes, TOO_LARGE_REMEDY)
            if len(body) > BYTES_PER_REQUEST:
                allowances.spend_bytes(principal, len(chunk), most_bytes)
    check_parts(whole := bytes(body), MAX_JSON_PARTS)
    return whole


async def until_hung_up(http: Request, work: Callable[[], Awaitable[_T]]) -> _T:
    """Raises ClientDisconnect, having cancelled `work`, which must not read the body."""

    async def watch() -> NoReturn:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await watched(work, watch)


async def watched(
    work: Callable[[], Awaitable[_T]], watch: Callable[[], Awaitable[NoReturn]]
) -> _T:
    """The result of `work`, unless `watch` raises first, which cancels it."""
    results: list[_T] = []

    async def run() -> None:
        results.append(await work())

    await first_of(run, watch)
    return results[0]
