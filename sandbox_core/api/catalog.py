"""How each request is offered: as a REST route, as a tool, or both.

A request says so itself, with `@route` and `@tool`. The HTTP server, the OpenAPI document, the
Python client and the MCP server read the lists here, which importing this package has filled.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal, TypeVar

from sandbox_core.api.base import Request

MACHINE = "/v1/machines/{machine}"
CONSOLE_PATH = "/console/"
AT_CONSOLE = CONSOLE_PATH + "machines/{machine}"

_Kind = TypeVar("_Kind", bound=type[Request[Any]])
Hint = Literal["read_only", "destructive", "idempotent", "open_world"]


@dataclass(frozen=True)
class RestRoute:
    """Its path, and its query or body, give the request's arguments."""

    request: type[Request[Any]]
    method: str
    path: str
    status: HTTPStatus = HTTPStatus.OK
    # For OpenAPI, if the request has more than one route.
    name: str | None = None
    # Its body is plain bytes, so its arguments are in the query.
    takes_bytes: bool = False

    @property
    def path_names(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)

    @property
    def has_json_body(self) -> bool:
        return self.method not in ("GET", "DELETE") and not self.takes_bytes

    @property
    def other_names(self) -> list[str]:
        """The arguments that are in its query or body. A machine is only ever in the path."""
        elsewhere = (*self.path_names, "machine", *(["data"] if self.takes_bytes else []))
        return [name for name in self.request.model_fields if name not in elsewhere]


@dataclass(frozen=True)
class Tool:
    request: type[Request[Any]]
    title: str
    # Clients go by these to decide when to ask their user.
    hints: tuple[Hint, ...]


ROUTES: list[RestRoute] = []
TOOLS: dict[str, Tool] = {}
# On HTTP, which has no workspace, and so has its own requests for copies.
HOSTED_TOOLS: dict[str, Tool] = {}


def route(method: str, path: str, **options: Any) -> Callable[[_Kind], _Kind]:
    """A path outside /v1 is for the console: it is not in the OpenAPI document, and may change."""

    def register(request: _Kind) -> _Kind:
        ROUTES.append(RestRoute(request, method, path, **options))
        return request

    return register


def tool(title: str, *hints: Hint, only_hosted: bool = False) -> Callable[[_Kind], _Kind]:
    """The tool is named after the request's operation, and described by its docstring."""

    def register(request: _Kind) -> _Kind:
        offered = Tool(request, title, hints)
        if only_hosted or request.operation not in HOSTED_TOOLS:
            HOSTED_TOOLS[request.operation] = offered
        if not only_hosted:
            TOOLS[request.operation] = offered
        return request

    return register
