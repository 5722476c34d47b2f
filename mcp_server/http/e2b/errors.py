"""Errors, as E2B's SDKs read them."""

from http import HTTPStatus

from starlette.responses import JSONResponse, Response

from mcp_server.http.problems import STATUSES, HttpError, for_tenant
from sandbox_core.errors import FirecellError, HostFaultError

# The Connect protocol names its errors, and the SDKs go by the name.
_CONNECT_CODES = {
    HTTPStatus.UNAUTHORIZED: "unauthenticated",
    HTTPStatus.FORBIDDEN: "permission_denied",
    HTTPStatus.NOT_FOUND: "not_found",
    HTTPStatus.CONFLICT: "failed_precondition",
    HTTPStatus.FAILED_DEPENDENCY: "failed_precondition",
    HTTPStatus.TOO_MANY_REQUESTS: "resource_exhausted",
    HTTPStatus.INTERNAL_SERVER_ERROR: "internal",
    HTTPStatus.NOT_IMPLEMENTED: "unimplemented",
    HTTPStatus.BAD_GATEWAY: "unavailable",
    HTTPStatus.SERVICE_UNAVAILABLE: "unavailable",
    HTTPStatus.GATEWAY_TIMEOUT: "deadline_exceeded",
}


def not_running(name: str, why: str = "It has been killed, or has timed out") -> HttpError:
    """The SDKs know it by its status and by the words "was not found"."""
    message = f"A running sandbox `{name}` was not found. {why}"
    return HttpError(HTTPStatus.BAD_GATEWAY, "not_found", message)


def unsupported(what: str, remedy: str) -> HttpError:
    message = f"firecell does not have {what}. {remedy}"
    return HttpError(HTTPStatus.NOT_IMPLEMENTED, "invalid_argument", message)


def as_http(error: FirecellError) -> HttpError:
    if isinstance(error, HostFaultError):
        return for_tenant(error)
    if isinstance(error, HttpError):
        return error
    return HttpError(STATUSES[error.code], error.code, error.message)


def error_response(error: FirecellError) -> Response:
    error = as_http(error)
    body = {"code": error.status, "message": error.message}
    return JSONResponse(body, error.status, error.headers)


def connect_error(error: HttpError) -> dict[str, str]:
    code = _CONNECT_CODES.get(error.status, "invalid_argument")
    return {
        "code": error.code if error.code == "already_exists" else code,
        "message": error.message,
    }


def connect_error_response(error: FirecellError) -> Response:
    error = as_http(error)
    return JSONResponse(connect_error(error), error.status, error.headers)
