"""`firecell policy explain`. What it prints has no password and no token."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from mcp_server.cli.policy import verdicts
from mcp_server.cli.policy.files import check_on_this_host, origin_of
from mcp_server.cli.policy.verdicts import Target, Verdict
from policies.credentials.tables import Credential
from policies.network import advice
from policies.network.allowlist import Allowlist
from policies.network.hosts import is_address, parse_pattern
from policies.network.permissions import allow_command
from policies.network.presets import Source, is_preset
from policies.network.route import EgressRoute
from policies.network.tables import Rule
from policies.policy import Policy, Version
from policies.toml_file import BadFileError
from sandbox_core.network.host_settings import HostSettings, UpstreamProxy

# Some registries take their token as a segment of the path.
_LIKE_A_TOKEN = re.compile(r"(?<=/)(?=[^/]*[0-9A-Z])[^/]{16,}")


def explain_policy(current: Version, settings: HostSettings, tenant: str, *, as_json: bool) -> None:
    presets, proxy = _presets(current.policy, settings), _upstream_proxy(settings)
    warnings = list(advice.warnings(current.policy))
    try:
        check_on_this_host(current.file)
    except BadFileError as error:
        warnings.append(str(error))
    if as_json:
        report = {
            "tenant": tenant,
            "file": None if current.content is None else str(current.file.path),
            "extends": current.extends,
            "policy": current.policy.model_dump(mode="json"),
            "presets": presets,
            "upstream_proxy": proxy,
            "warnings": warnings,
        }
        print(json.dumps(report))
        return
    _print_rows(
        {
            "tenant": [tenant],
            "policy": [origin_of(current)],
            **_policy_rows(current.policy),
            **{name: _preset_lines(**preset) for name, preset in presets.items()},
            "upstream proxy": _proxy_lines(**proxy),
            "warnings": warnings,
        }
    )


def _policy_rows(policy: Policy) -> dict[str, list[str]]:
    egress, upstream = policy.egress, policy.upstream
    limits = policy.limits.model_dump() | egress.model_dump(exclude={"allow", "ask", "rules"})
    return {
        "ceiling": list(egress.allow) or ["nothing"],
        "ask": ["yes: a person may approve more for one machine" if egress.ask else "no"],
        "rules": [_show_rule(rule) for rule in egress.rules] or ["none"],
        "pins": [f"{host} -> {target}" for host, target in upstream.pin.items()] or ["none"],
        "ca_file": [str(upstream.ca_file or "none")],
        "logins": list(upstream.mirror_logins) or ["none"],
        "ingress": ["yes: ports may be exposed" if policy.ingress.allow else "no"],
        "networks": list(policy.networks.allow) or ["none"],
        "credentials": [_show_credential(*each) for each in policy.credentials.items()] or ["none"],
        "limits": [f"{key} = {json.dumps(value)}" for key, value in limits.items()],
    }


def _presets(policy: Policy, settings: HostSettings) -> dict[str, dict[str, Any]]:
    ceiling, presets = Allowlist(policy.egress.allow), policy.with_own_presets(settings.presets)
    return {
        name: {
            "allowed": ceiling.has_preset(name),
            "sources": [_show_source(source) for source in presets.get(name, ())],
            "problem": settings.problems.get(name),
        }
        for name in policy.preset_names
    }


def _preset_lines(allowed: bool, sources: list[str], problem: str | None) -> list[str | None]:
    return [None if allowed else "not in the ceiling", *sources, problem and f"problem: {problem}"]


def _upstream_proxy(settings: HostSettings) -> dict[str, Any]:
    return {
        "https": _show_proxy(settings.proxies.for_the_rest),
        "http": _show_proxy(settings.proxies.for_plain_http),
        "no_proxy": list(settings.proxies.exemptions),
        "problem": settings.problems.get("proxy"),
    }


def _proxy_lines(
    https: str | None, http: str | None, no_proxy: list[str], problem: str | None
) -> list[str | None]:
    if not (https or http or problem):
        return ["none"]
    return [
        https and f"{https} for TLS and other protocols",
        http and f"{http} for plain HTTP",
        f"except for {', '.join(no_proxy)}" if no_proxy else None,
        problem and f"problem: {problem}",
    ]


@dataclass
class _Report:
    host: str
    port: int
    # Without its query, which may hold a token.
    request: str | None
    allowed: bool
    refused_by: str | None
    command: str | None = None
    entry: str | None = None
    presets: dict[str, list[str]] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    tls: str | None = None
    any_protocol: bool = False
    pin: str | None = None
    notes: list[str] = field(default_factory=list)


def explain_host(
    current: Version, settings: HostSettings, tenant: str, target: Target, *, as_json: bool
) -> bool:
    """Returns whether a machine could be allowed to reach it."""
    report = _report(current.policy, settings, target, tenant)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        _print_report(report, origin_of(current))
    return report.allowed


def _report(policy: Policy, settings: HostSettings, target: Target, tenant: str) -> _Report:
    verdict = verdicts.judge(policy, settings.presets, target)
    request = f"{target.ask.method} {target.ask.path}" if target.ask else None
    report = _Report(target.host, target.port, request, not verdict.refused_by, verdict.refused_by)
    if (route := verdict.route) is not None:
        # The last of the lists is the policy's.
        report.entry = str(route.entries[-1]) if route.entries else None
        report.rules = [_show_rule(rule) for rule in route.rules]
        report.pin = route.pin and f"{route.pin[0]}:{route.pin[1]}"
        report.presets = _presets_used(policy, settings, verdict)
    if route is not None and report.allowed:
        report.tls = "passed through" if route.passes_tls_through else "terminated"
        report.any_protocol = route.carries_any_protocol
        report.notes = _conditions(policy, settings, target, verdict, route)
    else:
        entry = verdicts.missing_entry(policy, settings.presets, target)
        report.command = entry and allow_command(tenant, [entry])
        report.notes = [*_near_misses(policy, target), *_ways_out(policy, settings, entry)]
    return report


def _presets_used(policy: Policy, settings: HostSettings, verdict: Verdict) -> dict[str, list[str]]:
    ceiling = Allowlist(policy.egress.allow)
    used = {
        name: [_show_source(source) for source in sources if source in verdict.sources]
        for name, sources in policy.with_own_presets(settings.presets).items()
    }
    return {name: shown for name, shown in used.items() if shown and ceiling.has_preset(name)}


def _conditions(
    policy: Policy, settings: HostSettings, target: Target, verdict: Verdict, route: EgressRoute
) -> list[str]:
    notes = []
    by_name = verdicts.judge(policy, settings.presets, target, [verdicts.own_entry(target)]).route
    if route.passes_tls_through and by_name and not by_name.passes_tls_through:
        notes.append("TLS is terminated for a machine whose egress names the host instead of *.")
    if not (route.pin or is_address(route.host) or any(s.is_mirror for s in verdict.sources)):
        notes.append("The name must resolve to a public address. For any other, pin it.")
    return notes


def _near_misses(policy: Policy, target: Target) -> Iterator[str]:
    """Entries that a person may have taken to cover the target."""
    if Allowlist(policy.egress.allow).covering(target.host, target.port):
        return
    for entry in (parse_pattern(each) for each in policy.egress.allow if not is_preset(each)):
        if entry.host == f"*.{target.host}":
            yield f"The entry {entry} is for subdomains only."
        elif entry.matches_host(target.host) and not entry.is_any_host:
            ports = "ports 80 and 443" if entry.port is None else f"port {entry.port}"
            yield f"The entry {entry} is for {ports} only."


def _ways_out(policy: Policy, settings: HostSettings, entry: str | None) -> list[str]:
    if entry is None:
        return ["No entry in egress.allow is enough. See egress.rules and upstream.pin."]
    ceiling = Allowlist(policy.egress.allow)
    # A preset that could not be worked out may be the real cause.
    notes = [
        f"{name} may be incomplete: {problem}"
        for name, problem in settings.problems.items()
        if name in settings.presets and ceiling.has_preset(name)
    ]
    if policy.egress.ask:
        notes.insert(0, "Since egress.ask is on, a person may approve it for one machine.")
    return notes


def _print_report(report: _Report, origin: str) -> None:
    subject = f"{report.host}:{report.port}"
    if report.request:
        subject = f"{report.request} at {subject}"
    print(f"{subject} {'can be allowed' if report.allowed else 'is refused'}.")
    usual = "any inside TLS" if report.tls == "passed through" else "HTTP only"
    protocols = "any over TCP" if report.any_protocol else usual
    presets = [f"{name}, read-only: {url}" for name, urls in report.presets.items() for url in urls]
    _print_rows(
        {
            "policy": [origin],
            "why": [report.refused_by],
            "to allow": [report.command],
            "entry": [report.entry],
            "presets": presets,
            "rules": report.rules,
            "TLS": [report.tls],
            "protocols": [report.tls and protocols],
            "pin": [report.pin],
            "notes": report.notes,
        }
    )


def _print_rows(rows: Mapping[str, Iterable[str | None]]) -> None:
    """A label, and its lines beside it. A label with none is left out."""
    width = max(map(len, rows)) + 2
    for label, lines in rows.items():
        for number, line in enumerate(filter(None, lines)):
            print(f"{'' if number else label:<{width}}{line}")


def _show_rule(rule: Rule) -> str:
    if rule.passthrough:
        return f"{rule.host}: passed through unread"
    methods = "any method" if rule.methods is None else " ".join(rule.methods) or "no method"
    paths = "any path" if rule.paths is None else " ".join(rule.paths) or "no path"
    return f"{rule.host}: {methods} on {paths}" + (", with WebSocket" if rule.websocket else "")


def _show_credential(name: str, credential: Credential) -> str:
    hosts = f" for {' '.join(credential.hosts)}" if credential.hosts else ""
    variables = " ".join(credential.variables)
    return f"{name}: {credential.provider}{hosts}, in {variables}, by {credential.delivery}"


def _show_source(source: Source) -> str:
    scheme, usual_port = ("https", 443) if source.tls else ("http", 80)
    port = "" if source.port == usual_port else f":{source.port}"
    url = f"{scheme}://{source.host}{port}{_LIKE_A_TOKEN.sub('...', source.path_prefix)}"
    remarks = [
        source.real_host and f"{source.real_host} on this host",
        source.api == "git" and "also git fetch",
        source.redirects_join and "and where it redirects",
        source.authorization and "the proxy signs in",
    ]
    return f"{url} ({'; '.join(said)})" if (said := [each for each in remarks if each]) else url


def _show_proxy(proxy: object) -> str | None:
    if not isinstance(proxy, UpstreamProxy):
        return None
    host = f"[{proxy.host}]" if ":" in proxy.host else proxy.host
    return f"{host}:{proxy.port}" + (" (firecell signs in)" if proxy.authorization else "")
