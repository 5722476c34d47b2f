"""The control plane's calls about sandboxes that exist."""

from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

from starlette.responses import JSONResponse, Response

from mcp_server.http.e2b import bodies, network, views
from mcp_server.http.e2b.control import Control, check_running, no_content, page
from mcp_server.http.e2b.errors import as_http, unsupported
from mcp_server.http.e2b.lifecycle import first_record
from mcp_server.http.problems import HttpError
from sandbox_core.api.machines import ExtendMachine, ListMachines
from sandbox_core.api.networks import SetEgress
from sandbox_core.errors import FirecellError, invalid_argument, machine_failed, not_ready


async def list_all(control: Control) -> Response:
    query, tenant, items = control.query(bodies.SandboxQuery), control.principal.tenant, []
    # The SDKs encode each key and value twice.
    labels = {unquote(key): unquote(value) for key, value in parse_qsl(query.metadata, True)}
    machines = (await control.call(ListMachines.parse({"labels": labels}))).machines
    records = {
        (each.name, each.created_at): each for each in await control.records.sandboxes(tenant)
    }
    for machine in machines:
        record = records.get((machine.machine, machine.created_at))
        record = record or first_record(tenant, "", machine)
        if (
            views.state(machine, record) in query.state
            and query.template in (None, record.template)
            and (query.started_after is None or query.started_after <= views.started_at(record))
        ):
            place = f"{record.started_at:017.6f}_{record.name}"
            items.append((place, views.listed(machine, record)))
    return page(items, query, ascending=query.order == "asc")


async def get(control: Control) -> Response:
    control.principal.caller.check_tool(ListMachines.operation)
    async with control.sandbox() as found:
        return JSONResponse(views.detailed(found.machine, found.record))


async def connect(control: Control) -> Response:
    body = await control.body(bodies.Connect)
    async with control.sandbox() as found:
        vcpus, memory_mib = found.machine.vcpus, found.machine.memory_mib
        if body.cpu_count not in (None, vcpus) or body.memory_mb not in (None, memory_mib):
            raise unsupported("a way to resize a sandbox", "Create another of that size.")
        status = HTTPStatus.CREATED if found.record.is_paused else HTTPStatus.OK
        await control.lifecycle.connect(found, body.timeout)
    return JSONResponse(views.connected(found, control.access), status)


async def kill(control: Control) -> Response:
    await control.lifecycle.kill(control.principal, control.http.path_params["id"])
    return no_content()


async def set_timeout(control: Control) -> Response:
    body = await control.body(bodies.Timeout)
    async with control.sandbox() as found:
        check_running(found)
        if found.machine.persistent:
            raise invalid_argument("This machine is persistent, so it has no timeout. Kill it.")
        await control.lifecycle.set_timeout(found, body.timeout)
    return no_content()


async def pause(control: Control) -> Response:
    body = await control.body(bodies.Pause)
    async with control.sandbox() as found:
        if found.record.is_paused:
            raise not_ready("The sandbox is paused already.")
        try:
            if body.require_healthy_guest and found.machine.state == "failed":
                raise machine_failed("The sandbox does not answer, so it was not paused.")
            await control.lifecycle.pause(found)
        except FirecellError as error:
            if as_http(error).status != HTTPStatus.CONFLICT:
                raise
            # The SDKs take any conflict to mean that it was paused already.
            raise HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, error.code, error.message) from None
    return no_content()


async def set_retention(control: Control) -> Response:
    body = await control.body(bodies.Retention)
    control.principal.caller.check_tool(ExtendMachine.operation)
    async with control.sandbox() as found:
        if found.machine.persistent:
            raise invalid_argument("This machine is persistent, so it is always kept. Kill it.")
        found.record = found.record.but(retention_s=body.paused_retention_seconds)
        lifecycle = control.lifecycle
        await (lifecycle.retain if found.record.is_paused else lifecycle.keep)(found)
    return no_content()


async def update_network(control: Control) -> Response:
    body = await control.body(bodies.NetworkUpdate)
    async with control.sandbox() as found:
        ceiling = network.internet(
            (await control.policy()).egress.allow, found.machine.egress_ceiling
        )
        allow = network.egress(body, body.allow_internet_access, ceiling)
        request = SetEgress.parse({"machine": found.record.name, "allow": allow})
        await control.lifecycle.call(found.principal, request)
    return no_content()
