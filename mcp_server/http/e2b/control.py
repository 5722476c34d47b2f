"""One request to the control plane, as its endpoint gets it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.principal import Principal
from mcp_server.http.e2b.access import Access
from mcp_server.http.e2b.bodies import Body, PageQuery
from mcp_server.http.e2b.lifecycle import Found, Lifecycle
from mcp_server.http.e2b.records import Records
from mcp_server.http.exchanges import MAX_JSON_BYTES, read_json_body
from policies.policy import Policy
from sandbox_core import api
from sandbox_core.api.base import ResultT
from sandbox_core.errors import invalid_argument, not_ready
from sandbox_core.tenants.policies import Policies

MAX_QUERY_PARAMETERS = 32

_Body = TypeVar("_Body", bound=Body)


@dataclass(frozen=True)
class Control:
    """It knows whom the request is from, and has the parts that carry it out."""

    access: Access
    lifecycle: Lifecycle
    records: Records
    _allowances: Allowances
    _policies: Policies
    http: Request
    principal: Principal

    async def body(self, kind: type[_Body]) -> _Body:
        sent = await read_json_body(self.http, self._allowances, self.principal, MAX_JSON_BYTES)
        return kind.parse(sent)

    def query(self, kind: type[_Body]) -> _Body:
        given = self.http.query_params
        # `getlist` goes through them all, so the cost is their square.
        if len(given.multi_items()) > MAX_QUERY_PARAMETERS:
            raise invalid_argument(f"Send at most {MAX_QUERY_PARAMETERS} parameters in the query.")
        return kind.parse({name: ",".join(given.getlist(name)) for name in given})

    async def call(self, request: api.Request[ResultT]) -> ResultT:
        return await self.lifecycle.call(self.principal, request)

    async def policy(self) -> Policy:
        """Only to know what to ask for. It is the dispatcher that decides."""
        return await self._policies.current(self.principal.tenant)

    def sandbox(self) -> AbstractAsyncContextManager[Found]:
        """The one that the path names."""
        return self.lifecycle.find(self.principal, self.http.path_params["id"])


ControlEndpoint = Callable[[Control], Awaitable[Response]]


def check_running(found: Found) -> None:
    if found.record.is_paused:
        raise not_ready(f"The sandbox `{found.record.name}` is paused. Connect to it first.")


def no_content() -> Response:
    return Response(status_code=HTTPStatus.NO_CONTENT)


def page(items: Sequence[tuple[str, Any]], query: PageQuery, *, ascending: bool) -> Response:
    """Each item comes with its place in the order, so removing some moves no other page."""
    left = sorted(items, key=lambda item: item[0], reverse=not ascending)
    if (after := query.next_token) is not None:
        left = [item for item in left if (item[0] > after if ascending else item[0] < after)]
    more = {"X-Next-Token": left[query.limit - 1][0]} if len(left) > query.limit else None
    return JSONResponse([shown for _, shown in left[: query.limit]], headers=more)
