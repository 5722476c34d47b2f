"""What E2B serves inside a sandbox."""

from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from mcp_server.http.e2b.sandbox import Sandbox, SandboxEndpoint

# The SDKs decide by this which features to use.
VERSION = "0.5.7"


async def _health(http: Request, send: Send, sandbox: Sandbox) -> None:
    await sandbox.check_exists()
    await Response(status_code=HTTPStatus.NO_CONTENT)(http.scope, http.receive, send)


# By path and method. An error that one raises before it answers is sent in E2B's form.
PATHS: dict[str, dict[str, SandboxEndpoint]] = {"/health": {"GET": _health}}
