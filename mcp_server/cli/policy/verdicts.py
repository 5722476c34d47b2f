"""What a policy decides for one target, found by asking `Access` as the proxy would. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from urllib.parse import quote

from policies.network.access import Access
from policies.network.addresses import address_class
from policies.network.hosts import BadHostError, Pattern, is_address, parse_pattern
from policies.network.permissions import NetworkPermissions
from policies.network.presets import Presets, Source
from policies.network.route import DeniedError, EgressRoute, RequestSummary
from policies.policy import Policy
from sandbox_core.errors import invalid_argument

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
        raise invalid_argument(f"The host {error}.") from None
    if method is not None and not re.fullmatch(r"[A-Za-z][A-Za-z-]*", method):
        raise invalid_argument("--method is not an HTTP method. Try GET or POST.")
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


@dataclass(frozen=True)
class Verdict:
    # None if even the connection is refused.
    route: EgressRoute | None
    # Those of the route's that the request reads, or all of them if there is no request.
    sources: tuple[Source, ...] = ()
    refused_by: str | None = None

    @property
    def outcome(self) -> tuple[bool, bool] | None:
        if self.route is None or self.refused_by:
            return None
        return self.route.passes_tls_through, self.route.carries_any_protocol


def judge(
    policy: Policy, presets: Presets, target: Target, egress: Sequence[str] | None = None
) -> Verdict:
    """For a machine with this `egress`, or else with all that the ceiling offers."""
    if egress is None:
        # Under `*`, a machine reaches an address only by naming it.
        named = [own_entry(target)] if is_address(target.host) else []
        egress = [*policy.egress.allow, *named]
    route = None
    try:
        # The names are only for remedies, which speak to an agent and are not shown.
        access = Access(
            policy, NetworkPermissions(allow=tuple(egress)), presets, tenant="", machine=""
        )
        route = access.route(target.host, target.port)
        read = route.sources if target.ask is None else (route.admit(target.ask),)
    except DeniedError as error:
        return Verdict(route, refused_by=error.rule)
    sources = tuple(source for source in read if source is not None)
    return Verdict(route, sources, _bad_address(route, sources))


def _bad_address(route: EgressRoute, sources: tuple[Source, ...]) -> str | None:
    """Names are not resolved here, but what an address leads to is plain to see."""
    if not is_address(route.host) or route.pin or any(source.is_mirror for source in sources):
        return None
    kind = address_class(IPv4Address(route.host))
    return None if kind == "public" else f"it is a {kind} address, which only upstream.pin opens"


def own_entry(target: Target) -> str:
    return str(Pattern.of(target.host, target.port))


def with_entries(policy: Policy, entries: Sequence[str]) -> Policy:
    egress = policy.egress.model_copy(update={"allow": (*policy.egress.allow, *entries)})
    return policy.model_copy(update={"egress": egress})


def missing_entry(policy: Policy, presets: Presets, target: Target) -> str | None:
    """For a refused target, the narrowest entry that would lift the refusal, if any would."""
    for entry in (*policy.preset_names, own_entry(target)):
        if judge(with_entries(policy, [entry]), presets, target).outcome is not None:
            return entry
    return None


def depends_on_file_hosts(policy: Policy, presets: Presets, target: Target) -> bool:
    """Whether the outcome would be another if an index kept its files at the target."""
    as_file_host = Source(target.host, target.port, tls=not target.plain_http, is_mirror=True)
    supposed = {
        **presets,
        **{name: (*presets.get(name, ()), as_file_host) for name in ("@cargo", "@pip")},
    }
    return judge(policy, supposed, target).outcome != judge(policy, presets, target).outcome
