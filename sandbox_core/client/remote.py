"""The transport to a `firecell serve`, by its REST routes. It works on any operating system."""

import re
import ssl
from typing import Any

import httpx2
from anyio import to_thread
from pydantic import BaseModel, ValidationError

from policies.urls import is_safe_url
from sandbox_core.api.base import Request, ResultT, User
from sandbox_core.client.transport import check_read_size
from sandbox_core.errors import FirecellError, HostFaultError

_MACHINE = "/v1/machines/{machine}"
ROUTES = {
    "list_machines": ("GET", "/v1/machines"),
    "create_isolated_machine": ("POST", "/v1/machines"),
    "get_machine": ("GET", _MACHINE),
    "destroy_machine": ("DELETE", _MACHINE),
    "exec": ("POST", f"{_MACHINE}/exec"),
    "read_job": ("GET", f"{_MACHINE}/jobs/{{job}}"),
    "send_to_job": ("POST", f"{_MACHINE}/jobs/{{job}}"),
    "fork_before_risky_op": ("POST", f"{_MACHINE}/forks"),
    "save_snapshot": ("POST", f"{_MACHINE}/snapshots"),
    "delete_saved_state": ("DELETE", "/v1/snapshots/{name}"),
    "extend_machine": ("POST", f"{_MACHINE}/extend"),
    "set_egress": ("PUT", f"{_MACHINE}/egress"),
}
# REST sends no progress, and a large fork or a tenant's first boot can be silent for minutes.
_TIMEOUT = httpx2.Timeout(600, connect=30)


class _Problem(BaseModel):
    code: Any
    message: str


class _Refusal(BaseModel):
    error: _Problem


class RemoteTransport:
    def __init__(self, url: str, token: str | None) -> None:
        if not re.fullmatch(r"https?://[^\s/@?#]+/?", url) or not is_safe_url(url):
            raise FirecellError(
                "invalid_argument",
                "`url` must be like https://firecell.example.com, with no path. Plain http:// is "
                "only for loopback.",
            )
        if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise FirecellError("invalid_argument", "`token` is empty, or is not a token.")
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._trust: ssl.SSLContext | None = None

    async def call(self, request: Request[ResultT]) -> ResultT:
        method, path = ROUTES[request.operation]
        arguments = request.model_dump(mode="json", exclude_unset=True)
        # Each of these has been checked to be a name, which needs no quoting.
        path = re.sub(r"{(\w+)}", lambda found: arguments.pop(found[1]), path)
        where = "params" if method in ("GET", "DELETE") else "json"
        body = await self._send(method, path, **{where: arguments})
        try:
            return request.result_type().model_validate_json(body)
        except ValidationError:
            raise self._not_firecell("an unexpected answer") from None

    async def read(self, machine: str, path: str, user: User) -> bytes:
        route = f"{_MACHINE}/file".format(machine=machine)
        return await self._send("GET", route, params={"path": path, "user": user})

    async def write(self, machine: str, path: str, user: User, data: bytes) -> None:
        route = f"{_MACHINE}/file".format(machine=machine)
        await self._send("PUT", route, params={"path": path, "user": user}, content=data)

    async def _send(self, method: str, path: str, **options: Any) -> bytes:
        body = bytearray()
        try:
            if self._trust is None:
                self._trust = await to_thread.run_sync(httpx2.create_ssl_context)
            trust = self._trust
            assert trust is not None
            async with (
                httpx2.AsyncClient(headers=self._headers, timeout=_TIMEOUT, verify=trust) as http,
                http.stream(method, self._url + path, **options) as response,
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
            problem = _Refusal.model_validate_json(body).error
        except ValidationError:
            raise self._not_firecell(f"status {response.status_code}") from None
        kind = HostFaultError if response.is_server_error else FirecellError
        raise kind(problem.code, problem.message)

    def _not_firecell(self, what: str) -> FirecellError:
        return HostFaultError(
            "not_ready", f"{self._url} gave {what}. Check the URL, and any proxy before it."
        )
