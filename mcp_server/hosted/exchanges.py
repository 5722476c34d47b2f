"""Reading a request's body, and noticing that its client has gone."""

import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from itertools import islice
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from mcp_server.auth.principal import Principal
from mcp_server.hosted.allowances import BYTES_PER_REQUEST, Allowances
from mcp_server.hosted.problems import HttpError
from sandbox_core.concurrency import first_of

MAX_JSON_BYTES = 4 * 1024 * 1024
# Parsing and validating cost by the part, and happen on the event loop.
MAX_JSON_PARTS = 4096
_JSON_PART = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{\[,]', re.DOTALL)

_T = TypeVar("_T")


def check_length(size_bytes: int | str, most_bytes: int, remedy: str) -> None:
    if int(size_bytes) > most_bytes:
        message = f"The body is over {most_bytes} bytes. {remedy}"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "invalid_argument", message)


def check_parts(body: bytes, most: int) -> None:
    """Texts, lists, objects and commas are counted, without being made."""
    if next(islice(_JSON_PART.finditer(body), most, None), None):
        message = f"The body has over {most} parts. Send fewer arguments, or shorter lists."
        raise HttpError(HTTPStatus.BAD_REQUEST, "invalid_argument", message)


async def read_json_body(http: Request, allowances: Allowances, principal: Principal) -> bytes:
    remedy, body = "Send a large file by copy_in, or PUT it to the route `file`.", bytearray()
    check_length(http.headers.get("content-length", 0), MAX_JSON_BYTES, remedy)
    async for chunk in http.stream():
        body += chunk
        check_length(len(body), MAX_JSON_BYTES, remedy)
        if len(body) > BYTES_PER_REQUEST:
            allowances.spend_bytes(principal, len(chunk), MAX_JSON_BYTES)
    check_parts(whole := bytes(body), MAX_JSON_PARTS)
    return whole


async def until_hung_up(http: Request, work: Callable[[], Awaitable[_T]]) -> _T:
    """Raises ClientDisconnect, having cancelled `work`, which must not read the body."""
    results: list[_T] = []

    async def run() -> None:
        results.append(await work())

    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    await first_of(run, watch)
    if not results:
        raise ClientDisconnect
    return results[0]
