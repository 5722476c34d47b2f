"""Every path that the server answers, and whether it takes a token."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from anyio.abc import TaskGroup
from starlette import routing
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mcp_server.http import console, openapi, rest, transfers
from mcp_server.http.admission import METADATA_PATH, Admission
from mcp_server.http.auth.principal import Principal
from mcp_server.http.copies import Copies
from mcp_server.http.e2b import routes as e2b
from mcp_server.http.e2b.records import Records
from mcp_server.http.gate import Endpoint, Gate
from mcp_server.http.mcp_endpoint import McpEndpoint
from mcp_server.http.monitoring import Health, Metrics
from mcp_server.http.problems import HttpError
from mcp_server.http.tenant_host import HostFor, TenantHost
from sandbox_core.api import Host
from sandbox_core.api.catalog import ROUTES
from sandbox_core.audit.auditor import Auditor
from sandbox_core.tenants.policies import Policies

# The endpoint of each method, by path.
_Paths = dict[str, dict[str, Endpoint]]


def make_app(
    admission: Admission,
    host: Host,
    auditor: Auditor,
    policies: Policies,
    records: Records,
    tasks: TaskGroup,
) -> Gate:
    """Blocks."""
    settings, metrics = admission.settings, Metrics()
    paths, host_for = _api(admission, host, auditor, metrics, tasks, stateless=False)
    paths["/metrics"]["GET"] = _with_token(admission, partial(metrics.scrape, host))
    paths.update(e2b.paths(admission, host_for, policies, records, tasks))

    paths["/"]["GET"] = _for_anyone(partial(console.page, admission, console.read("index.html")))
    for name, media_type in console.ASSETS.items():
        paths[f"/console/{name}"]["GET"] = _fixed(
            Response(console.read(name), media_type=media_type)
        )
    paths["/healthz"] = dict.fromkeys(("GET", "HEAD"), _for_anyone(Health(host, auditor).answer))
    if (oauth := settings.oauth) is not None:
        for suffix in ("", "/mcp"):
            metadata = {
                "resource": settings.url + suffix,
                "resource_name": "firecell",
                "authorization_servers": [oauth.issuer],
                "bearer_methods_supported": ["header"],
            }
            paths[METADATA_PATH + suffix]["GET"] = _fixed(JSONResponse(metadata))
    return _gate(paths, settings.url, metrics)


def make_delegation_app(
    admission: Admission, host: Host, auditor: Auditor, tasks: TaskGroup
) -> Gate:
    """MCP and REST alone. It keeps no sessions, since its clients outlive a restart."""
    metrics = Metrics()
    paths, _ = _api(admission, host, auditor, metrics, tasks, stateless=True)
    public = {path: methods for path, methods in paths.items() if path.startswith(("/v1/", "/mcp"))}
    return _gate(public, admission.settings.url, metrics)


def _api(
    admission: Admission,
    host: Host,
    auditor: Auditor,
    metrics: Metrics,
    tasks: TaskGroup,
    *,
    stateless: bool,
) -> tuple[_Paths, HostFor]:
    url, allowances = admission.settings.url, admission.allowances
    copies = Copies(host, transfers.Transfers(url), admission, allowances)
    host_for = partial(TenantHost, host, copies, auditor, admission, metrics)
    mcp = McpEndpoint(host_for, allowances, tasks, stateless=stateless)
    with_token = partial(_with_token, admission)
    paths: _Paths = defaultdict(dict)
    for route in ROUTES:
        paths[route.path][route.method] = with_token(partial(rest.answer, host_for, route))
    paths["/mcp"] = dict.fromkeys(("POST", "DELETE"), with_token(mcp.answer))
    paths["/mcp"]["GET"] = with_token(_no_stream)
    paths[transfers.PATH] = dict.fromkeys(("GET", "PUT", "POST"), copies.transfer)
    paths["/v1/openapi.json"]["GET"] = _fixed(JSONResponse(openapi.document(url)))
    return paths, host_for


def _with_token(
    admission: Admission, answer: Callable[[Request, Send, Principal], Awaitable[None]]
) -> Endpoint:
    async def endpoint(http: Request, send: Send) -> None:
        principal = await admission.identify(http)
        await admission.run(http, principal, lambda: answer(http, send, principal))

    return endpoint


def _gate(paths: _Paths, url: str, metrics: Metrics) -> Gate:
    routes = [routing.Route(path, _Path(path, methods)) for path, methods in paths.items()]
    return Gate(routing.Router(routes, redirect_slashes=False), url, metrics)


@dataclass(frozen=True)
class _Path:
    path: str
    methods: dict[str, Endpoint]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        http.state.route = self.path
        if http.method not in self.methods:
            raise _wrong_method(*self.methods)
        await self.methods[http.method](http, send)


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


def _fixed(response: Response) -> Endpoint:
    return lambda http, send: response(http.scope, http.receive, send)
