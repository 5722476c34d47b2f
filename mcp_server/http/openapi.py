"""The OpenAPI document, derived from the routes and their models."""

from collections import defaultdict
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from mcp_server.http import transfers
from mcp_server.http.copies import BYTES, TAR
from mcp_server.mcp.tools import description_of, flat_schema
from policies.names import MAX_NAME_CHARS, NAME_PATTERN
from sandbox_core.api import hosted
from sandbox_core.api.catalog import ROUTES, RestRoute
from sandbox_core.api.copies import Copied
from sandbox_core.api.hosted import ErrorBody

_REFERENCE = "#/components/schemas/{model}"
_NAMES = {"machine", "name", "job", "since", "image", "from_snapshot"}


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}


def _binary(media_type: str) -> dict[str, Any]:
    return {media_type: {"schema": {"type": "string", "format": "binary"}}}


def _responses(status: int, content: dict[str, Any]) -> dict[str, Any]:
    failure = {"description": "What failed, and what to do next.", "content": _json(ErrorBody)}
    return {str(status): {"description": "Done.", "content": content}, "default": failure}


def _parameter(schema: dict[str, Any]) -> dict[str, Any]:
    """An object in a query is one argument, in JSON."""
    plain = {"schema": schema}
    return {"content": {"application/json": plain}} if schema["type"] == "object" else plain


def _operation(route: RestRoute) -> dict[str, Any]:
    schema = flat_schema(route.request)
    fields, required = schema["properties"], schema["required"]
    for name in fields.keys() & _NAMES:  # Tools leave this out, to spare a model's context.
        fields[name] |= {"pattern": f"^{NAME_PATTERN}$", "maxLength": MAX_NAME_CHARS}
    in_query = [] if route.has_json_body else route.other_names
    parameters = [
        *({"name": n, "in": "path", "required": True} for n in route.path_names),
        *({"name": n, "in": "query", "required": n in required} for n in in_query),
    ]
    is_download = route.request is hosted.DownloadFile
    answer = _binary(BYTES) if is_download else _json(route.request.result_type())
    operation = {
        "operationId": route.name or route.request.operation,
        "description": description_of(route.request),
        "parameters": [each | _parameter(fields[each["name"]]) for each in parameters],
        "responses": _responses(route.status.value, answer),
    }
    if route.takes_bytes:
        operation["requestBody"] = {"required": True, "content": _binary(BYTES)}
    elif route.has_json_body and route.other_names:
        schema["properties"] = {name: fields[name] for name in route.other_names}
        schema["required"] = [name for name in required if name in route.other_names]
        content = {"application/json": {"schema": schema}}
        operation["requestBody"] = {"required": bool(schema["required"]), "content": content}
    return operation


def _transfer_operations() -> dict[str, Any]:
    secret = {"name": "secret", "in": "path", "required": True, "schema": {"type": "string"}}
    shared = {"parameters": [secret], "security": []}
    return {
        "get": {
            "operationId": "download_tar",
            "description": "The `transfer_url` of copy_out. It needs no token, and works once.",
            "responses": _responses(200, _binary(TAR)),
            **shared,
        },
        "put": {
            "operationId": "upload_tar",
            "description": "The `transfer_url` of copy_in, which takes a tar archive. It needs no "
            "token, and works once.",
            "requestBody": {"required": True, "content": _binary(BYTES)},
            "responses": _responses(200, _json(Copied)),
            **shared,
        },
    }


def document(url: str) -> dict[str, Any]:
    paths = defaultdict[str, dict[str, Any]](dict)
    public = [route for route in ROUTES if route.path.startswith("/v1/")]
    for route in public:
        paths[route.path][route.method.lower()] = _operation(route)
    models: list[type[BaseModel]] = [route.request.result_type() for route in public]
    models += [Copied, ErrorBody]
    _, schemas = models_json_schema([(m, "serialization") for m in models], ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "firecell", "version": version("firecell")},
        "servers": [{"url": url}],
        "security": [{"bearer": []}],
        "paths": {**paths, transfers.PATH: _transfer_operations()},
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }
