"""What E2B's daemon, envd, serves inside a sandbox. Here the host answers, and none runs."""

from functools import partial
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from mcp_server.http.e2b.envd import files, filesystem, interpreter, processes
from mcp_server.http.e2b.envd.exchange import Answer, Exchange
from mcp_server.http.e2b.sandbox import Sandbox, SandboxEndpoint

# The SDKs decide by this which features to use.
VERSION = "0.6.4"


async def _health(exchange: Exchange) -> None:
    await exchange.sandbox.check_exists()
    http = exchange.http
    await Response(status_code=HTTPStatus.NO_CONTENT)(http.scope, http.receive, exchange.send)


async def _endpoint(answer: Answer, http: Request, send: Send, sandbox: Sandbox) -> None:
    await answer(Exchange(http, send, sandbox))


_ANSWERS: dict[str, dict[str, Answer]] = {
    "/health": {"GET": _health},
    "/files": {"GET": files.download, "POST": files.upload},
    **{f"/process.Process/{name}": {"POST": each} for name, each in processes.METHODS.items()},
    **{
        f"/filesystem.Filesystem/{name}": {"POST": each}
        for name, each in filesystem.METHODS.items()
    },
    "/execute": {"POST": interpreter.execute},
    "/contexts": {"GET": interpreter.list_contexts, "POST": interpreter.create_context},
    "/contexts/{id}": {"DELETE": interpreter.remove_context},
    "/contexts/{id}/restart": {"POST": interpreter.restart_context},
}
# By path and method. An error that one raises before it answers is sent in E2B's form.
PATHS: dict[str, dict[str, SandboxEndpoint]] = {
    path: {method: partial(_endpoint, answer) for method, answer in answers.items()}
    for path, answers in _ANSWERS.items()
}
