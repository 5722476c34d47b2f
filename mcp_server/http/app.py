"""Every path that the server answers, and whether it takes a token."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

from anyio.abc import TaskGroup
from starlette import routing
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mcp_server.http import console, monitoring, openapi, transfers
from mcp_server.http.admission import METADATA_PATH, Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.accounts import Accounts
from mcp_server.http.auth.oauth import Issuer
from mcp_server.http.auth.principal import Authenticator, Principal
from mcp_server.http.copies import Copies
from mcp_server.http.gate import Gate
from mcp_server.http.mcp_endpoint import McpEndpoint
from mcp_server.http.metrics import Metrics
from mcp_server.http.problems import HttpError
from mcp_server.http.rest import Rest
from mcp_server.http.settings import Settings
from mcp_server.http.tenant_host import TenantHost
from mcp_server.http.tokens import Tokens
from sandbox_core.api import Host
from sandbox_core.api.catalog import ROUTES
from sandbox_core.audit.auditor import Auditor

Endpoint = Callable[[Request, Send], Awaitable[None]]


def make_app(
    settings: Settings,
    host: Host,
    accounts: Accounts,
    issuer: Issuer | None,
    allowances: Allowances,
    auditor: Auditor,
    tasks: TaskGroup,
) -> Gate:
    """Blocks."""
    metrics = Metrics()
    admission = Admission(settings, Authenticator(accounts, issuer), allowances)
    copies = Copies(host, transfers.Transfers(settings.url), admission, allowances)
    tokens = Tokens(host, accounts, auditor, settings.no_auth)
    host_for = partial(TenantHost, host, copies, tokens, admission, allowances, metrics)
    rest, mcp = Rest(host_for, copies, allowances), McpEndpoint(host_for, allowances, tasks)

    def with_token(answer: Callable[[Request, Send, Principal], Awaitable[None]]) -> Endpoint:
        async def endpoint(http: Request, send: Send) -> None:
            principal = await admission.identify(http)
            await admission.run(http, principal, lambda: answer(http, send, principal))

        return endpoint

    paths = defaultdict[str, dict[str, Endpoint]](dict)
    for route in ROUTES:
        paths[route.path][route.method] = with_token(partial(rest.answer, route))
    paths["/mcp"] = dict.fromkeys(("POST", "DELETE"), with_token(mcp.answer))
    paths["/mcp"]["GET"] = with_token(_no_stream)
    paths["/metrics"]["GET"] = with_token(partial(monitoring.scrape, host, metrics))
    paths[transfers.PATH] = dict.fromkeys(("GET", "PUT", "POST"), copies.transfer)

    pages = console.Console(admission)
    paths["/"]["GET"] = _for_anyone(pages.page)
    for name in console.ASSETS:
        paths[f"/console/{name}"]["GET"] = _for_anyone(partial(pages.asset, name))
    paths["/healthz"] = dict.fromkeys(
        ("GET", "HEAD"), _for_anyone(monitoring.Health(host, auditor).answer)
    )
    paths["/v1/openapi.json"]["GET"] = _fixed(openapi.document(settings.url))
    if (oauth := settings.oauth) is not None:
        for suffix in ("", "/mcp"):
            paths[METADATA_PATH + suffix]["GET"] = _fixed(
                {
                    "resource": settings.url + suffix,
                    "resource_name": "firecell",
                    "authorization_servers": [oauth.issuer],
                    "bearer_methods_supported": ["header"],
                }
            )
    routes = [routing.Route(path, _Path(path, methods)) for path, methods in paths.items()]
    return Gate(routing.Router(routes, redirect_slashes=False), settings.url, metrics)


class _Path:
    def __init__(self, path: str, methods: dict[str, Endpoint]) -> None:
        self._path = path
        self._methods = methods

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        http.state.route = self._path
        if http.method not in self._methods:
            raise _wrong_method(*self._methods)
        await self._methods[http.method](http, send)


def _wrong_method(*allowed: str) -> HttpError:
    names = ", ".join(sorted(allowed))
    return HttpError(
        HTTPStatus.METHOD_NOT_ALLOWED, "invalid_argument", f"Use {names}.", {"Allow": names}
    )


async def _no_stream(http: Request, send: Send, principal: Principal) -> None:
    """firecell says nothing unasked, so a standing stream would only hold a connection."""
    raise _wrong_method("POST", "DELETE")


def _for_anyone(answer: Callable[[Request], Awaitable[Response]]) -> Endpoint:
    async def endpoint(http: Request, send: Send) -> None:
        await (await answer(http))(http.scope, http.receive, send)

    return endpoint


def _fixed(document: dict[str, Any]) -> Endpoint:
    response = JSONResponse(document)
    return lambda http, send: response(http.scope, http.receive, send)
