"""Errors, as HTTP gives them."""

import logging
import math
from collections.abc import Mapping
from http import HTTPStatus

from pydantic import BaseModel
from starlette.responses import Response

from sandbox_core.api.hosted import ErrorBody, ErrorDetail
from sandbox_core.errors import ErrorCode, FirecellError, HostFaultError

logger = logging.getLogger(__name__)

# A guest that crashes, or a provider that refuses, is no fault of this server's.
STATUSES: dict[ErrorCode, HTTPStatus] = {
    "invalid_argument": HTTPStatus.BAD_REQUEST,
    "policy_denied": HTTPStatus.FORBIDDEN,
    "not_found": HTTPStatus.NOT_FOUND,
    "already_exists": HTTPStatus.CONFLICT,
    "not_ready": HTTPStatus.CONFLICT,
    "machine_failed": HTTPStatus.CONFLICT,
    "credential_failed": HTTPStatus.FAILED_DEPENDENCY,
    "limit_reached": HTTPStatus.TOO_MANY_REQUESTS,
}
_FOR_TENANTS: dict[ErrorCode, tuple[HTTPStatus, str]] = {
    "policy_denied": (
        HTTPStatus.FORBIDDEN,
        "There is no usable policy until the operator fixes it.",
    ),
    "not_ready": (
        HTTPStatus.SERVICE_UNAVAILABLE,
        "The server is not ready, and this call may or may not have taken effect. Check with "
        "list_machines and try again. If this lasts, tell the operator.",
    ),
    "machine_failed": (
        HTTPStatus.INTERNAL_SERVER_ERROR,
        "The server met a fault. Try again, or tell the operator.",
    ),
}


class HttpError(FirecellError):
    """An error whose status does not follow from its code."""

    def __init__(
        self,
        status: HTTPStatus,
        code: ErrorCode,
        message: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = headers


def try_later(message: str, wait_s: float = 1) -> HttpError:
    headers = {"Retry-After": str(math.ceil(wait_s))}
    return HttpError(HTTPStatus.TOO_MANY_REQUESTS, "limit_reached", message, headers)


def for_tenant(fault: HostFaultError) -> HttpError:
    """What was meant for the operator goes to the log."""
    logger.error("%s", fault.message)
    status, message = _FOR_TENANTS[fault.code]
    return HttpError(status, fault.code, message)


def error_response(error: FirecellError) -> Response:
    if isinstance(error, HostFaultError):
        error = for_tenant(error)
    body = ErrorBody(error=ErrorDetail(code=error.code, message=error.message, reason=error.reason))
    if isinstance(error, HttpError):
        return json_response(body, error.status, error.headers)
    return json_response(body, STATUSES[error.code])


def json_response(
    body: BaseModel, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(body.model_dump_json(), status, headers, "application/json")
