"""What is valid in a policy, yet may not be what its author meant."""

from collections.abc import Iterable, Iterator, Sequence

from policies.credentials.tables import Credential
from policies.network.allowlist import Allowlist
from policies.network.hosts import WEB_PORTS, Pattern, parse_pattern
from policies.network.presets import GITHUB, is_preset
from policies.network.tables import Rule
from policies.policy import Policy

# Anyone can have a name under these, and so receive whatever a machine sends. Not a full list.
_SHARED_DOMAINS = (
    *("amazonaws.com", "cloudfront.net", "on.aws", "azurewebsites.net", "windows.net"),
    *("appspot.com", "cloudfunctions.net", "googleapis.com", "run.app", "web.app"),
    *("github.io", "githubusercontent.com", "gitlab.io", "herokuapp.com", "netlify.app"),
    *("ngrok.io", "ngrok-free.app", "pages.dev", "r2.dev", "trycloudflare.com", "workers.dev"),
    *("fly.dev", "onrender.com", "vercel.app"),
)
# Like a top-level domain: each name directly under one has a single owner.
_REGISTRY_DOMAINS = ("co.uk", "com.au")


def warnings(policy: Policy) -> Iterator[str]:
    ceiling = Allowlist(policy.egress.allow)
    entries = [parse_pattern(entry) for entry in ceiling.entries if not is_preset(entry)]
    yield from _about_entries(entries, policy.preset_names)
    for name, sources in policy.with_own_presets({"@github": GITHUB}).items():
        if ceiling.has_preset(name):
            entries += [Pattern(source.host, source.port) for source in sources]
        elif name != "@github":
            yield f"presets.{name[1:]} is not on offer until egress.allow has {name}."
    yield from _about_rules(policy.egress.rules, entries)
    yield from _about_pins(policy.upstream.pin, entries)
    for name, credential in policy.credentials.items():
        yield from _about_credential(name, credential, ceiling, policy.egress.rules)


def _about_entries(entries: Iterable[Pattern], presets: Sequence[str]) -> Iterator[str]:
    for entry in entries:
        host = entry.host
        if entry.is_any_host:
            yield f"egress.allow has {entry}, so a machine can send its data to anyone."
        elif f"@{entry}" in presets:
            yield f"egress.allow has {entry}, which is a host's name. The preset is @{entry}."
        elif host.startswith("*.") and (
            host.count(".") == 1
            or host[2:] in _REGISTRY_DOMAINS
            or host.endswith(tuple(f".{each}" for each in _SHARED_DOMAINS))
        ):
            yield (
                f"egress.allow has {entry}, where strangers may have names, and so receive a "
                "machine's data. Name the hosts that you need."
            )


def _about_rules(rules: Sequence[Rule], entries: Sequence[Pattern]) -> Iterator[str]:
    for number, rule in enumerate(rules):
        if rule.passthrough:
            yield (
                f"egress.rules[{number}] passes {rule.host} through unread, so a machine can reach "
                "any site that shares its servers."
            )
        # A rule with a slip in its host or port leaves the intended one unlimited.
        ruled = parse_pattern(rule.host)
        if str(ruled) != "*" and not any(_applies(rule, entry) for entry in entries):
            yield f"egress.rules[{number}] limits {rule.host}, which egress.allow does not name."
        elif rule.is_limited and ruled.port in WEB_PORTS:
            (other,) = set(WEB_PORTS) - {ruled.port}
            if not {ruled.host, f"{ruled.host}:{other}"} & {each.host for each in rules} and any(
                _share_a_host(ruled, entry) and entry.matches_port(other) for entry in entries
            ):
                yield (
                    f"egress.rules[{number}] limits {rule.host}, and leaves port {other} without "
                    "a limit. Leave the port out."
                )


def _about_pins(pins: Iterable[str], entries: Sequence[Pattern]) -> Iterator[str]:
    for pin in map(parse_pattern, pins):
        # With none, the pin may be for a preset's mirror, or for a host that a person approves.
        same_host = [entry for entry in entries if _share_a_host(pin, entry)]
        if same_host and not any(_share_a_port(pin, entry) for entry in same_host):
            ports = "ports 80 and 443" if pin.port is None else f"port {pin.port}"
            yield (
                f"upstream.pin has {pin}, which is for {ports} only, but egress.allow has "
                f"{same_host[0]}. Give both the same port."
            )


def _about_credential(
    name: str, credential: Credential, ceiling: Allowlist, rules: Sequence[Rule]
) -> Iterator[str]:
    for host in map(parse_pattern, credential.hosts):
        if not ceiling.covering(host.host, host.port or 443):
            yield (
                f"credentials.{name} is for {host}, which egress.allow does not name. "
                "A credential opens no egress."
            )
        for number, rule in enumerate(rules):
            if rule.passthrough and credential.delivery == "proxy" and _applies(rule, host):
                yield (
                    f"egress.rules[{number}] does not pass {host} through: credentials.{name} is "
                    "for it, so the proxy ends its TLS regardless."
                )


def _applies(rule: Rule, entry: Pattern) -> bool:
    ruled = parse_pattern(rule.host)
    return _share_a_host(ruled, entry) and (ruled.port is None or entry.matches_port(ruled.port))


def _share_a_host(one: Pattern, other: Pattern) -> bool:
    return any(a.is_any_host or a.matches_host(b.host) for a, b in ((one, other), (other, one)))


def _share_a_port(one: Pattern, other: Pattern) -> bool:
    port = one.port or other.port or 443
    return one.matches_port(port) and other.matches_port(port)
