"""E2B's paths, and which kind of token each takes."""

import json
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from mcp_server.http.admission import Admission
from mcp_server.http.e2b import envd, errors
from mcp_server.http.e2b.access import Access
from mcp_server.http.e2b.records import Records
from mcp_server.http.e2b.sandbox import Sandbox, SandboxEndpoint
from mcp_server.http.exchanges import MAX_JSON_BYTES, read_json_body
from mcp_server.http.gate import Endpoint
from mcp_server.http.tenant_host import HostFor, TenantHost
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.api.machines import CreateMachine, DestroyMachine

_CONNECT_SERVICES = ("/process.Process/", "/filesystem.Filesystem/")


def paths(
    admission: Admission, host_for: HostFor, records: Records
) -> dict[str, dict[str, Endpoint]]:
    access = Access(admission, records.signing_key)

    async def with_api_key(
        answer: Callable[[Request, TenantHost], Awaitable[Response]], http: Request, send: Send
    ) -> None:
        http.state.error_response = errors.error_response
        principal = await access.by_api_key(http)

        async def work() -> None:
            await (await answer(http, host_for(principal)))(http.scope, http.receive, send)

        await admission.run(http, principal, work)

    async def with_access_token(answer: SandboxEndpoint, http: Request, send: Send) -> None:
        is_rpc = http.scope["path"].startswith(_CONNECT_SERVICES)
        http.state.error_response = (
            errors.connect_error_response if is_rpc else errors.error_response
        )
        name, principal = await access.by_access_token(http)
        sandbox = Sandbox(name, host_for(principal))
        await admission.run(http, principal, lambda: answer(http, send, sandbox))

    async def create(http: Request, host: TenantHost) -> Response:

        tenant, caller = host.principal.tenant, host.principal.caller
        body = json.loads(
            await read_json_body(http, admission.allowances, host.principal, MAX_JSON_BYTES)
        )
        template = body["templateID"]
        wanted = {
            "image": {"code-interpreter-v1": "data"}.get(template, template),
            "lifetime_s": body.get("timeout", 300),
            "memory_mib": body.get("memoryMB"),
            "env": body.get("envVars") if "env" in CreateMachine.model_fields else None,
        }
        request = CreateMachine.parse({k: v for k, v in wanted.items() if v})
        name = (await host.call(tenant, request, caller=caller)).machine
        identity = await host.call(tenant, IdentifyMachine(machine=name), caller=caller)
        made = {
            "templateID": template,
            "sandboxID": name,
            "clientID": "firecell",
            "envdVersion": envd.VERSION,
            "envdAccessToken": access.token_for(host.principal, name, identity.machine_id),
        }
        return JSONResponse(made, HTTPStatus.CREATED)

    async def kill(http: Request, host: TenantHost) -> Response:
        request = DestroyMachine.parse({"machine": http.path_params["id"]})
        await host.call(host.principal.tenant, request, caller=host.principal.caller)
        return Response(status_code=HTTPStatus.NO_CONTENT)

    found = defaultdict[str, dict[str, Endpoint]](dict)
    for path in ("/sandboxes", "/v2/sandboxes"):
        found[path]["POST"] = partial(with_api_key, create)
    found["/sandboxes/{id}"]["DELETE"] = partial(with_api_key, kill)
    for path, methods in envd.PATHS.items():
        for method, inside in methods.items():
            found[path][method] = partial(with_access_token, inside)
    return found
