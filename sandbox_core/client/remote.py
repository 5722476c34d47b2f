"""The transport to a `firecell serve`, by its REST routes. It works on any operating system."""

import copy
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import httpx2
from anyio import to_thread
from pydantic import ValidationError

from policies.urls import is_safe_url
from sandbox_core.api.base import Request, ResultT, User
from sandbox_core.api.catalog import ROUTES, RestRoute
from sandbox_core.api.hosted import DownloadFile, ErrorBody, UploadFile
from sandbox_core.api.streams import WriteInput
from sandbox_core.client.transport import check_read_size
from sandbox_core.errors import ErrorCode, FirecellError, HostFaultError, invalid_argument

# REST sends no progress, and a large fork or a tenant's first boot can be silent for minutes.
_TIMEOUT = httpx2.Timeout(600, connect=30)


def _route_for(request: Request[Any]) -> RestRoute:
    """Of a request's two routes, one is for when it names a machine."""
    has_machine = getattr(request, "machine", None) is not None
    return next(
        route
        for route in ROUTES
        if route.request is type(request) and ("machine" in route.path_names) == has_machine
    )


class RemoteTransport:
    def __init__(self, url: str, token: str | None) -> None:
        if not re.fullmatch(r"https?://[^\s/@?#]+/?", url) or not is_safe_url(url):
            raise invalid_argument(
                "`url` must be like https://firecell.example.com, with no path. Plain http:// is "
                "only for loopback."
            )
        if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise invalid_argument("`token` is empty, or is not a token.")
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._trust: ssl.SSLContext | None = None
        self._http: httpx2.AsyncClient | None = None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["RemoteTransport"]:
        async with self._client() as http:
            twin = copy.copy(self)
            twin._http = http
            yield twin

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[httpx2.AsyncClient]:
        if self._http is not None:
            yield self._http
            return
        if (trust := self._trust) is None:
            trust = self._trust = await to_thread.run_sync(httpx2.create_ssl_context)
        async with httpx2.AsyncClient(
            headers=self._headers, timeout=_TIMEOUT, verify=trust
        ) as http:
            yield http

    async def call(self, request: Request[ResultT]) -> ResultT:
        body = await self._send(request, request.data if isinstance(request, WriteInput) else None)
        try:
            return request.result_type().model_validate_json(body)
        except ValidationError:
            raise self._not_firecell("an unexpected answer") from None

    async def read(self, machine: str, path: str, user: User) -> bytes:
        return await self._send(DownloadFile(machine=machine, path=path, user=user))

    async def write(self, machine: str, path: str, user: User, data: bytes) -> None:
        await self._send(UploadFile(machine=machine, path=path, user=user), data)

    async def _send(self, request: Request[Any], content: bytes | None = None) -> bytes:
        arguments = request.model_dump(mode="json", exclude_unset=True, exclude={"data"})
        route = _route_for(request)
        # Each of these has been checked to be a name, which needs no quoting.
        url = self._url + route.path.format(**{n: arguments.pop(n) for n in route.path_names})
        options: dict[str, Any] = {"json" if route.has_json_body else "params": arguments}
        body = bytearray()
        try:
            async with (
                self._client() as http,
                http.stream(route.method, url, content=content, **options) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    check_read_size(len(body))
        except (httpx2.RequestError, httpx2.InvalidURL, OSError) as error:
            raise HostFaultError(
                "not_ready",
                f"The call to {self._url} failed, and may or may not have taken effect: {error!r}. "
                "Check the URL and the server.",
            ) from error
        if response.is_success:
            return bytes(body)
        try:
            problem = ErrorBody.model_validate_json(body).error
        except ValidationError:
            raise self._not_firecell(f"status {response.status_code}") from None
        kind = HostFaultError if response.is_server_error else FirecellError
        raise kind(cast(ErrorCode, problem.code), problem.message, problem.reason)

    def _not_firecell(self, what: str) -> FirecellError:
        return HostFaultError(
            "not_ready", f"{self._url} gave {what}. Check the URL, and any proxy before it."
        )
