"""E2B's paths, and which kind of token each takes."""

from functools import partial

from anyio.abc import TaskGroup
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from mcp_server.http.admission import Admission
from mcp_server.http.e2b import creating, envd, errors, metrics, sandboxes, snapshots
from mcp_server.http.e2b.access import Access
from mcp_server.http.e2b.control import Control, ControlEndpoint
from mcp_server.http.e2b.lifecycle import Lifecycle
from mcp_server.http.e2b.records import Records
from mcp_server.http.e2b.sandbox import Sandbox, SandboxEndpoint
from mcp_server.http.gate import Endpoint
from mcp_server.http.tenant_host import HostFor
from sandbox_core.tenants.policies import Policies

_CONNECT_SERVICES = ("/process.Process/", "/filesystem.Filesystem/")


def _lacking(what: str, remedy: str) -> dict[str, ControlEndpoint]:
    async def refuse(control: Control) -> Response:
        raise errors.unsupported(what, remedy)

    return dict.fromkeys(("GET", "POST", "PUT", "PATCH", "DELETE"), refuse)


_TEMPLATES = _lacking(
    "E2B's template builds",
    "Start from a snapshot, or from an image that the operator makes with `firecell image`.",
)
_OTHERS = _lacking("this call of E2B's API", "Its page on E2B lists those that it has.")

# The first path that matches is taken.
_CONTROL: dict[str, dict[str, ControlEndpoint]] = {
    "/sandboxes": {"POST": creating.create, "GET": sandboxes.list_all},
    "/v2/sandboxes": {"POST": creating.create, "GET": sandboxes.list_all},
    "/sandboxes/metrics": _OTHERS,
    "/sandboxes/{id}": {"GET": sandboxes.get, "DELETE": sandboxes.kill},
    "/sandboxes/{id}/connect": {"POST": sandboxes.connect},
    "/v2/sandboxes/{id}/connect": {"POST": sandboxes.connect},
    "/sandboxes/{id}/timeout": {"POST": sandboxes.set_timeout},
    "/sandboxes/{id}/pause": {"POST": sandboxes.pause},
    "/sandboxes/{id}/paused-retention": {"PUT": sandboxes.set_retention},
    "/sandboxes/{id}/network": {"PUT": sandboxes.update_network},
    "/sandboxes/{id}/metrics": {"GET": metrics.read},
    "/sandboxes/{id}/fork": {"POST": creating.fork},
    "/sandboxes/{id}/snapshots": {"POST": snapshots.create},
    "/snapshots": {"GET": snapshots.list_all},
    "/templates/tags": _TEMPLATES,
    "/templates/{id:path}": _TEMPLATES | {"DELETE": snapshots.delete},
    **{f"{version}/templates{{rest:path}}": _TEMPLATES for version in ("", "/v2", "/v3")},
    "/default-templates": _TEMPLATES,
    "/volume{rest:path}": _lacking("volumes", "Keep files in a snapshot, or a paused sandbox."),
    "/secrets{rest:path}": _lacking("E2B's secrets", "Use the credentials of the tenant's policy."),
    **{f"{version}/sandboxes/{{rest:path}}": _OTHERS for version in ("", "/v2", "/unstable")},
}


def paths(
    admission: Admission, host_for: HostFor, policies: Policies, records: Records, tasks: TaskGroup
) -> dict[str, dict[str, Endpoint]]:
    access = Access(admission, records.signing_key)
    lifecycle = Lifecycle(host_for, policies, records)
    tasks.start_soon(lifecycle.run)
    control_for = partial(Control, access, lifecycle, records, admission.allowances, policies)

    async def with_api_key(answer: ControlEndpoint, http: Request, send: Send) -> None:
        http.state.error_response = errors.error_response
        principal = await access.by_api_key(http)

        async def work() -> None:
            response = await answer(control_for(http, principal))
            await response(http.scope, http.receive, send)

        await admission.run(http, principal, work)

    async def with_access_token(answer: SandboxEndpoint, http: Request, send: Send) -> None:
        is_rpc = http.scope["path"].startswith(_CONNECT_SERVICES)
        http.state.error_response = (
            errors.connect_error_response if is_rpc else errors.error_response
        )
        is_context = http.scope["path"].startswith("/contexts")
        name, principal = await (access.by_traffic_token if is_context else access.by_access_token)(
            http
        )
        work = partial(answer, http, send, Sandbox(name, host_for(principal)))
        await admission.run(
            http, principal, partial(lifecycle.while_running, principal, name, work)
        )

    found: dict[str, dict[str, Endpoint]] = {}
    # These first, since the router tries each path in turn and most requests are for them.
    for path, inner in envd.PATHS.items():
        found[path] = {method: partial(with_access_token, each) for method, each in inner.items()}
    for path, outer in _CONTROL.items():
        found[path] = {method: partial(with_api_key, each) for method, each in outer.items()}
    return found
