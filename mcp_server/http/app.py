"""Every path that the front answers, and whether it takes a token."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

from anyio.abc import TaskGroup
from starlette import routing
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mcp_server.http import console, monitoring, openapi, rest, streams, transfers
from mcp_server.http.admission import METADATA_PATH
from mcp_server.http.auth.principal import Principal
from mcp_server.http.front import Front
from mcp_server.http.gate import Gate
from mcp_server.http.mcp_endpoint import McpEndpoint
from mcp_server.http.problems import HttpError
from sandbox_core.api.catalog import ROUTES, RestRoute

Endpoint = Callable[[Request, Send], Awaitable[None]]


def make_app(front: Front, tasks: TaskGroup) -> Gate:
    """Blocks."""
    router = routing.Router(
        [routing.Route(path, _Path(path, each)) for path, each in endpoints(front, tasks).items()],
        redirect_slashes=False,
    )
    return Gate(router, front.settings.url, front.metrics)


def endpoints(front: Front, tasks: TaskGroup) -> dict[str, dict[str, Endpoint]]:
    def with_token(answer: Callable[[Request, Send, Principal], Awaitable[None]]) -> Endpoint:
        async def endpoint(http: Request, send: Send) -> None:
            principal = await front.admission.identify(http)
            await front.admission.run(http, principal, lambda: answer(http, send, principal))

        return endpoint

    async def scrape(http: Request, send: Send, principal: Principal) -> None:
        await (await monitoring.scrape(front, principal))(http.scope, http.receive, send)

    paths = defaultdict[str, dict[str, Endpoint]](dict)
    for route in ROUTES:
        paths[route.path][route.method] = with_token(partial(_answer_route, front, route))
    paths["/mcp"] = dict.fromkeys(("POST", "DELETE"), with_token(McpEndpoint(front, tasks).answer))
    paths["/mcp"]["GET"] = with_token(_no_stream)
    paths["/metrics"]["GET"] = with_token(scrape)
    paths[transfers.PATH] = dict.fromkeys(("GET", "PUT", "POST"), partial(streams.transfer, front))

    pages = console.Console(front.admission)
    paths["/"]["GET"] = _for_anyone(pages.page)
    for name in console.ASSETS:
        paths[f"/console/{name}"]["GET"] = _for_anyone(partial(pages.asset, name))
    paths["/healthz"] = dict.fromkeys(("GET", "HEAD"), _for_anyone(monitoring.Health(front).answer))
    paths["/v1/openapi.json"]["GET"] = _fixed(openapi.document(front.settings.url))
    if (oauth := front.settings.oauth) is not None:
        for suffix in ("", "/mcp"):
            paths[METADATA_PATH + suffix]["GET"] = _fixed(
                {
                    "resource": front.settings.url + suffix,
                    "resource_name": "firecell",
                    "authorization_servers": [oauth.issuer],
                    "bearer_methods_supported": ["header"],
                }
            )
    return paths


async def _answer_route(
    front: Front, route: RestRoute, http: Request, send: Send, principal: Principal
) -> None:
    """The console says which machine it shows, since the name may be another's by now."""
    meant = {"meant_machine_id": http.headers.get("Firecell-Machine-Id")}
    principal = replace(principal, caller=principal.caller.model_copy(update=meant))
    await rest.answer(front, route, http, send, principal)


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
