"""What every request meets, whatever it is for: Host and Origin, deadlines, errors and the log."""

import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mcp_server.http.monitoring import Metrics
from mcp_server.http.problems import HttpError, error_response
from sandbox_core.errors import FirecellError, HostFaultError, not_found, policy_denied

logger = logging.getLogger(__name__)

Endpoint = Callable[[Request, Send], Awaitable[None]]
_Respond = Callable[[FirecellError], ASGIApp]

# A body starts with this much time in hand, and earns more by coming at this rate.
BODY_PATIENCE_S = 10
MIN_BODY_BYTES_PER_S = 16 * 1024
_MAX_PATIENCE_S = 60
_CLIENT_LEFT = 499
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Gate:
    def __init__(self, app: ASGIApp, url: str, metrics: Metrics) -> None:
        self._app = app
        self._url = url
        self._names = {urlsplit(url).hostname, *_LOOPBACK_NAMES}
        self._metrics = metrics
        self._under_way: set[anyio.CancelScope] = set()
        self._headers = dict(_HEADERS)
        if url.startswith("https:"):
            self._headers["Strict-Transport-Security"] = "max-age=31536000"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, started = _Exchange(receive, send, self._headers), time.monotonic()
        scope["app"] = self  # With it, the router raises where it would answer by itself.
        try:
            await self._answer(scope, exchange)
        finally:
            # The route and not the path, which may hold a transfer's secret.
            state, status = scope["state"], exchange.status or _CLIENT_LEFT
            principal = state.get("principal")
            fields = {
                "method": scope["method"][:16],
                "route": state.get("route"),
                "status": status,
                "duration_ms": round((time.monotonic() - started) * 1000),
                "client": scope["client"] and scope["client"][0],
                "tenant": principal and principal.tenant,
                "who": principal and principal.caller.who,
            }
            logger.info("request", extra={"fields": fields})
            self._metrics.count_request(state.get("route", "none"), status)

    def give_up(self) -> None:
        for each in self._under_way:
            each.cancel()

    async def _answer(self, scope: Scope, exchange: "_Exchange") -> None:
        self._under_way.add(request := anyio.CancelScope())
        try:
            self._check(scope)
            with request:
                return await self._app(scope, exchange.receive, exchange.send)
            raise HostFaultError(
                "not_ready", "A request was given up, since the server is stopping."
            )
        except ClientDisconnect:
            return None
        except HTTPException:
            error = not_found("There is no such route. See /v1/openapi.json.")
        except FirecellError as refusal:
            error = refusal
        except Exception:
            logger.exception("A request failed")
            error = HostFaultError("machine_failed", "A fault of firecell's own.")
        finally:
            self._under_way.remove(request)
        if exchange.status is None:
            # An endpoint that speaks another's protocol names the form of its errors.
            respond: _Respond = scope["state"].get("error_response", error_response)
            return await respond(error)(scope, exchange.receive, exchange.send)
        # The connection is then cut, which is how the client knows that it lacks something.
        return logger.warning("A response was broken off: %s", error)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        hosts, origins = headers.getlist("host"), headers.getlist("origin")
        # An address, unlike a name, cannot be rebound. The port may be a forwarded one.
        here = (scope["server"] or [""])[0].removeprefix("::ffff:")
        if len(hosts) != 1 or _name_in(hosts[0]) not in {*self._names, here}:
            raise HttpError(
                HTTPStatus.MISDIRECTED_REQUEST,
                "invalid_argument",
                "This server does not go by that Host. The operator names it with --public-url.",
            )
        ours = (self._url, f"{scope['scheme']}://{hosts[0].lower()}")
        # Browsers leave Origin out of some requests, but say where each one came from.
        from_elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if any(each.lower() not in ours for each in origins) or (
            from_elsewhere and scope["path"] != "/"
        ):
            raise policy_denied("Requests from another site's pages are refused.")


def _name_in(host: str) -> str | None:
    name, colon, port = host.lower().rpartition(":")
    if not (colon and port.isascii() and port.isdigit()):
        name = host.lower()
    return name.removeprefix("[").removesuffix("]") or None


class _Exchange:
    def __init__(self, receive: Receive, send: Send, headers: dict[str, str]) -> None:
        self._receive = receive
        self._send = send
        self._headers = headers
        self._patience_s: float | None = BODY_PATIENCE_S
        self.status: int | None = None

    async def receive(self) -> Message:
        if self._patience_s is None:
            return await self._receive()
        asked = anyio.current_time()
        with anyio.move_on_after(self._patience_s):
            message = await self._receive()
            earned_s = len(message.get("body", b"")) / MIN_BODY_BYTES_PER_S
            left_s = self._patience_s - (anyio.current_time() - asked) + earned_s
            self._patience_s = min(left_s, _MAX_PATIENCE_S) if message.get("more_body") else None
            return message
        raise HttpError(
            HTTPStatus.REQUEST_TIMEOUT,
            "invalid_argument",
            f"The body came too slowly. Send at least {MIN_BODY_BYTES_PER_S} bytes a second.",
            {"Connection": "close"},
        )

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = list(message.get("headers", ()))
            headers = MutableHeaders(scope=message)
            for name, value in self._headers.items():
                headers.setdefault(name, value)
        await self._send(message)
