"""The transport to a `firecell serve`, by its REST routes. It works on any operating system."""

import copy
import json
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, cast
from urllib.parse import urlsplit

import httpx2
from anyio import to_thread
from pydantic import ValidationError

from policies.urls import is_safe_url
from sandbox_core.api.base import Request, ResultT
from sandbox_core.api.catalog import ROUTES, RestRoute
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.api.hosted import DownloadFile, ErrorBody, UploadFile
from sandbox_core.api.streams import WriteInput
from sandbox_core.client.transport import check_read_size
from sandbox_core.errors import (
    ErrorCode,
    FirecellError,
    HostFaultError,
    invalid_argument,
    not_ready,
)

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


async def _whole(chunks: AsyncIterator[bytes]) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        check_read_size(len(body))
    return bytes(body)


def _load_trust() -> ssl.SSLContext:
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        raise not_ready(f"Cannot load the trusted CAs: {error}. Check SSL_CERT_FILE.") from error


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
            trust = self._trust = await to_thread.run_sync(_load_trust)
        async with httpx2.AsyncClient(
            headers=self._headers, timeout=_TIMEOUT, verify=trust
        ) as http:
            yield http

    async def call(self, request: Request[ResultT]) -> ResultT:
        content = request.data if isinstance(request, WriteInput) else None
        return await self._result(request.result_type(), self._send(request, content))

    def read(self, request: DownloadFile) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        return self._send(request)

    async def write(self, request: UploadFile, chunks: AsyncIterator[bytes]) -> None:
        await self._result(request.result_type(), self._send(request, chunks))

    async def copy(self, request: CopyIn | CopyOut) -> Copied | CopiedOut:
        from sandbox_core.client import remote_copies  # Which only Linux can import.

        return await remote_copies.copy(self, request)

    async def upload(self, transfer_url: str, chunks: AsyncIterator[bytes]) -> Copied:
        answer = self._exchange("PUT", urlsplit(transfer_url).path, content=chunks)
        return await self._result(Copied, answer)

    def download(self, transfer_url: str) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """From the server as we know it, whatever origin the URL has."""
        return self._exchange("GET", urlsplit(transfer_url).path)

    def _send(
        self, request: Request[Any], content: bytes | AsyncIterator[bytes] | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        arguments = request.model_dump(mode="json", exclude_unset=True, exclude={"data"})
        route = _route_for(request)
        # Each of these has been checked to be a name, which needs no quoting.
        path = route.path.format(**{n: arguments.pop(n) for n in route.path_names})
        if route.has_json_body:
            return self._exchange(route.method, path, json=arguments)
        query = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in arguments.items()}
        return self._exchange(route.method, path, params=query, content=content)

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The body of a successful answer. An OSError of the caller's own files passes through."""
        url = f"{self._url}/{path.lstrip('/')}"
        try:
            async with self._client() as http, http.stream(method, url, **options) as response:
                if not response.is_success:
                    raise self._error(response, await _whole(response.aiter_bytes()))
                yield response.aiter_bytes()
        except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as error:
            raise HostFaultError(
                "not_ready",
                f"The call to {self._url} failed, and may or may not have taken effect: {error!r}. "
                "Check the URL and the server.",
            ) from error

    async def _result(
        self, kind: type[ResultT], answer: AbstractAsyncContextManager[AsyncIterator[bytes]]
    ) -> ResultT:
        async with answer as chunks:
            body = await _whole(chunks)
        try:
            return kind.model_validate_json(body)
        except ValidationError:
            raise self._not_firecell("an unexpected answer") from None

    def _error(self, response: httpx2.Response, body: bytes) -> FirecellError:
        try:
            problem = ErrorBody.model_validate_json(body).error
        except ValidationError:
            return self._not_firecell(f"status {response.status_code}")
        kind = HostFaultError if response.is_server_error else FirecellError
        return kind(cast(ErrorCode, problem.code), problem.message, problem.reason)

    def _not_firecell(self, what: str) -> FirecellError:
        return HostFaultError(
            "not_ready", f"{self._url} gave {what}. Check the URL, and any proxy before it."
        )
