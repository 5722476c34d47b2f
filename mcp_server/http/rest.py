"""Carrying out a REST route."""

from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

import pydantic_core
from starlette.requests import Request
from starlette.types import Send

from mcp_server.http.auth.principal import Principal
from mcp_server.http.exchanges import check_length, max_json_bytes, read_json_body, until_hung_up
from mcp_server.http.problems import HttpError, json_response
from mcp_server.http.tenant_host import HostFor
from sandbox_core.api import hosted
from sandbox_core.api.catalog import CONSOLE_PATH, RestRoute
from sandbox_core.api.reports import CONSOLE
from sandbox_core.api.streams import MAX_INPUT_BYTES, WriteInput
from sandbox_core.errors import invalid_argument

_MAX_QUERY_FIELDS = 32


async def answer(
    host_for: HostFor, route: RestRoute, http: Request, send: Send, principal: Principal
) -> None:
    # The console says which machine it shows, since the name may be another's by now.
    meant, at_console = http.headers.get("Firecell-Machine-Id"), route.path.startswith(CONSOLE_PATH)
    if at_console:
        principal.caller.check_tool(CONSOLE)
    caller = principal.caller.model_copy(
        update={"meant_machine_id": meant, "at_console": at_console}
    )
    principal = replace(principal, caller=caller)
    host, body = host_for(principal), b""
    if route.has_json_body:
        most_bytes = max_json_bytes(route.request.operation)
        body = await read_json_body(http, host.admission.allowances, principal, most_bytes)
    arguments = _arguments(route, http, body)
    if route.request is WriteInput:
        arguments["data"] = await _read_input(http)
    request = route.request.parse(arguments)
    if isinstance(request, hosted.UploadFile):
        return await host.copies.upload_file(request, http, send, principal)
    if isinstance(request, hosted.DownloadFile):
        return await host.copies.download_file(request, http, send, principal)
    call = partial(host.call, principal.tenant, request, caller=principal.caller)
    result = await until_hung_up(http, call)
    return await json_response(result, route.status)(http.scope, http.receive, send)


async def _read_input(http: Request) -> bytes:
    body, remedy = bytearray(), "Send it in pieces."
    check_length(http.headers.get("content-length", 0), MAX_INPUT_BYTES, remedy)
    async for chunk in http.stream():
        body += chunk
        check_length(len(body), MAX_INPUT_BYTES, remedy)
    return bytes(body)


def _arguments(route: RestRoute, http: Request, body: bytes) -> dict[str, Any]:
    try:
        text = http.scope["query_string"].decode()
        query = parse_qsl(text, True, errors="strict", max_num_fields=_MAX_QUERY_FIELDS)
    except ValueError:
        raise invalid_argument(
            "The query must be a few arguments, in percent-encoded UTF-8."
        ) from None
    if len(dict(query)) < len(query):
        raise invalid_argument("Give each argument once.")
    if query and route.has_json_body:
        raise invalid_argument("This route takes its arguments as a JSON body, and no query.")
    given = _from_json(http, body) if route.has_json_body else dict(query)
    if misplaced := given.keys() & {"machine", *route.path_names}:
        raise invalid_argument(f"`{min(misplaced)}` belongs in the path. See /v1/openapi.json.")
    return given | http.path_params


def _from_json(http: Request, body: bytes) -> dict[str, Any]:
    if not body:
        return {}
    # Which no form, and no request that a browser sends unasked, can claim.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        message = "Send the header `Content-Type: application/json`."
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "invalid_argument", message)
    try:
        arguments = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise invalid_argument(f"The body is not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise invalid_argument("The body must be a JSON object of arguments.")
    return arguments
