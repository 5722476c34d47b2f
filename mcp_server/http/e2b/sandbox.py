"""One sandbox, as the endpoints in `envd` get it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Send

from mcp_server.http.auth.principal import Principal
from mcp_server.http.e2b.errors import not_running
from mcp_server.http.tenant_host import TenantHost
from sandbox_core import api
from sandbox_core.api.base import ResultT
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.errors import FirecellError


@dataclass(frozen=True)
class Sandbox:
    # The machine's.
    name: str
    # Its principal sees this machine alone.
    host: TenantHost

    @property
    def principal(self) -> Principal:
        return self.host.principal

    async def call(self, request: api.Request[ResultT]) -> ResultT:
        """If it is the sandbox itself that is missing, the error is `not_running`."""
        try:
            return await self.host.call(
                self.principal.tenant, request, caller=self.principal.caller
            )
        except FirecellError as error:
            if error.code == "not_found":
                await self.check_exists()
            raise

    async def check_exists(self) -> None:
        # Whatever tools the key is limited to, its holder may know this much.
        caller = self.principal.caller.model_copy(update={"tools": None})
        try:
            asked = IdentifyMachine(machine=self.name)
            await self.host.call(self.principal.tenant, asked, caller=caller)
        except FirecellError as error:
            if error.code == "not_found":
                raise not_running(self.name) from None
            raise


SandboxEndpoint = Callable[[Request, Send, Sandbox], Awaitable[None]]
