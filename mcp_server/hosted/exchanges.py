"""Reading a request's body, and noticing that its client has gone."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from mcp_server.hosted.problems import HttpError
from sandbox_core.network.tunnels import first_of

MAX_JSON_BYTES = 4 * 1024 * 1024

_T = TypeVar("_T")


def check_length(size_bytes: int | str, most_bytes: int, remedy: str) -> None:
    if int(size_bytes) > most_bytes:
        message = f"The body is over {most_bytes} bytes. {remedy}"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "invalid_argument", message)


async def read_body(http: Request) -> bytes:
    remedy, body = "Send a large file by copy_in, or PUT it to the route `file`.", bytearray()
    check_length(http.headers.get("content-length", 0), MAX_JSON_BYTES, remedy)
    async for chunk in http.stream():
        body += chunk
        check_length(len(body), MAX_JSON_BYTES, remedy)
    return bytes(body)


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
