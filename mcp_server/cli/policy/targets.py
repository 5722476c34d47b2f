"""The host, port and request that a person asks about."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from policies.network.hosts import BadHostError, parse_pattern
from policies.network.route import RequestSummary
from sandbox_core.errors import FirecellError

_PARTS = re.compile(
    r"(?P<origin>(?:(?P<scheme>[^:/?#]*)://)?[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*)"
)
# As a client sends it: escapes are kept, and only what cannot go in a request is encoded.
_AS_TYPED = "".join(map(chr, range(0x21, 0x7F)))


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    plain_http: bool
    # None if the question is only about connecting.
    ask: RequestSummary | None


def parse_target(text: str, method: str | None) -> Target:
    parts = _PARTS.match(text.strip())
    assert parts is not None
    try:
        if parts["origin"].startswith("@"):
            raise BadHostError("is a preset", "Leave it out to see what each preset comes to")
        pattern = parse_pattern(parts["origin"])
        if pattern.host.startswith("*"):
            raise BadHostError("is a wildcard", "Name one host")
    except BadHostError as error:
        raise FirecellError("invalid_argument", f"The host {error}.") from None
    if method is not None and not re.fullmatch(r"[A-Za-z][A-Za-z-]*", method):
        raise FirecellError("invalid_argument", "--method is not an HTTP method. Try GET or POST.")
    scheme = (parts["scheme"] or "").lower()
    plain_http = scheme in ("http", "ws") or (not scheme and pattern.port == 80)
    websocket = scheme in ("ws", "wss")
    ask = None
    if method or websocket or (parts["path"] and scheme in ("", "http", "https")):
        path = quote(parts["path"] or "/", safe=_AS_TYPED, errors="surrogateescape")
        tls = not plain_http if scheme else None
        ask = RequestSummary(
            (method or "GET").upper(), path, parts["query"], websocket=websocket, tls=tls
        )
    return Target(pattern.host, pattern.port or (80 if plain_http else 443), plain_http, ask)
