"""One request to a sandbox: its user, what its paths mean, its calls and its reply."""

import posixpath
from base64 import b64decode
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from mcp_server.http.allowances import Kind
from mcp_server.http.e2b.sandbox import Sandbox
from sandbox_core import api
from sandbox_core.api.base import ResultT
from sandbox_core.api.streams import MAX_READ_WAIT_S, JobOutput, ReadOutput, TendJob
from sandbox_core.errors import FirecellError, invalid_argument, machine_failed
from sandbox_core.workspace.guest_tree import GuestTree

E2B_USER = "user"
E2B_HOME = "/home/user"
OUR_USER = "agent"
_TELL_S = 10


@dataclass
class Exchange:
    http: Request
    send: Send
    sandbox: Sandbox
    has_begun: bool = False

    @cached_property
    def e2b_user(self) -> str:
        if name := self.http.query_params.get("username"):
            return name
        scheme, _, encoded = self.http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return E2B_USER
        try:
            return b64decode(encoded, validate=True).decode().partition(":")[0] or E2B_USER
        except ValueError:
            raise invalid_argument("Give the user's name as Basic authorization.") from None

    @property
    def user(self) -> str:
        return OUR_USER if self.e2b_user == E2B_USER else self.e2b_user

    @property
    def variables(self) -> dict[str, str]:
        is_renamed = self.e2b_user == E2B_USER
        return {"HOME": E2B_HOME, "USER": E2B_USER, "LOGNAME": E2B_USER} if is_renamed else {}

    def path(self, given: str) -> str:
        """What is left relative starts at the account's own home."""
        if given == "~" or given.startswith("~/"):
            given = given[1:].lstrip("/")
        return (posixpath.join(E2B_HOME, given) if self.e2b_user == E2B_USER else given) or "."

    def where(self, path: str) -> dict[str, str]:
        return {"path": self.path(path), "user": self.user}

    def files(self) -> GuestTree:
        host, principal = self.sandbox.host.host, self.sandbox.principal
        return GuestTree(host, principal.tenant, principal.caller, self.sandbox.name, self.user)

    def hold(self, kind: Kind) -> AbstractContextManager[None]:
        return self.sandbox.host.admission.allowances.hold(self.sandbox.principal, kind)

    async def call(self, kind: type[api.Request[ResultT]], /, **arguments: Any) -> ResultT:
        """Within `calling`."""
        host, principal = self.sandbox.host, self.sandbox.principal
        request = kind.parse({"machine": self.sandbox.name, **arguments})
        with host.metrics.timing(principal.tenant, request.operation):
            return await host.host.call(principal.tenant, request, caller=principal.caller)

    async def tell(self, kind: type[api.Request[ResultT]], /, **arguments: Any) -> None:
        """Also when cancelled. If it fails, whatever led here says more."""
        with anyio.move_on_after(_TELL_S, shield=True), suppress(FirecellError):
            await self.call(kind, **arguments)

    async def follow(self, output: JobOutput, reader: str) -> AsyncGenerator[JobOutput]:
        """All of a job's output from `output` on, which is empty after a silence.

        The job waits for `reader`, until this is closed.
        """
        try:
            while not output.missed_bytes:
                yield output
                if output.end is None:
                    output = await self.call(
                        ReadOutput,
                        job=output.job,
                        stdout_offset=output.next_stdout_offset,
                        stderr_offset=output.next_stderr_offset,
                        reader=reader,
                        wait_s=MAX_READ_WAIT_S,
                    )
                elif output.end.status in ("lost", "not_started"):
                    raise machine_failed(" ".join(output.notes) or "The command was lost.")
                else:
                    return
            raise machine_failed("Some output is no longer kept, since it was read too late.")
        finally:
            if output.end is None:
                await self.tell(TendJob, job=output.job, reader=reader, leave=True)

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Holds one place among the tenant's calls, so that a stream cannot lose it midway."""
        try:
            with self.hold("calls"):
                yield
        except FirecellError as error:
            if error.code in ("not_found", "not_ready", "machine_failed") and not error.reason:
                await self.sandbox.check_exists()
            raise

    async def reply(self, body: object) -> None:
        await JSONResponse(body)(self.http.scope, self.http.receive, self.send)

    async def write(self, body: bytes, media_type: str, *, last: bool = False) -> None:
        """Some of a streamed reply."""
        if not self.has_begun:
            self.has_begun, headers = True, [(b"content-type", media_type.encode())]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": body, "more_body": not last})


Answer = Callable[[Exchange], Awaitable[None]]
