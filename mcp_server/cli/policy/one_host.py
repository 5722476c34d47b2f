"""`firecell policy explain HOST`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from mcp_server.cli.policy import verdicts
from mcp_server.cli.policy.files import origin_of
from mcp_server.cli.policy.layout import print_rows, show_rule, show_source
from mcp_server.cli.policy.verdicts import Target, Verdict
from policies.network.allowlist import Allowlist
from policies.network.hosts import is_address, parse_pattern
from policies.network.permissions import allow_command
from policies.network.presets import PRESET_NAMES
from policies.network.route import EgressRoute
from policies.policy import Policy, Version
from sandbox_core.network.host_settings import HostSettings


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
        _print(report, origin_of(current))
    return report.allowed


def _report(policy: Policy, settings: HostSettings, target: Target, tenant: str) -> _Report:
    verdict = verdicts.judge(policy, settings.presets, target)
    request = f"{target.ask.method} {target.ask.path}" if target.ask else None
    report = _Report(target.host, target.port, request, not verdict.refused_by, verdict.refused_by)
    if (route := verdict.route) is not None:
        # The last of the lists is the policy's.
        report.entry = str(route.entries[-1]) if route.entries else None
        report.rules = [show_rule(rule) for rule in route.rules]
        report.pin = route.pin and f"{route.pin[0]}:{route.pin[1]}"
        report.presets = _presets(policy, settings, verdict)
    if route is not None and report.allowed:
        report.tls = "passed through" if route.passes_tls_through else "terminated"
        report.any_protocol = route.carries_any_protocol
        report.notes = _conditions(policy, settings, target, verdict, route)
    else:
        entry = verdicts.missing_entry(policy, settings.presets, target)
        report.command = entry and allow_command(tenant, [entry])
        report.notes = [*_near_misses(policy, target), *_ways_out(policy, settings, entry)]
    return report


def _presets(policy: Policy, settings: HostSettings, verdict: Verdict) -> dict[str, list[str]]:
    ceiling = Allowlist(policy.egress.allow)
    used = {
        name: [show_source(source) for source in sources if source in verdict.sources]
        for name, sources in settings.presets.items()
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
    for entry in (parse_pattern(each) for each in policy.egress.allow if each not in PRESET_NAMES):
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


def _print(report: _Report, origin: str) -> None:
    subject = f"{report.host}:{report.port}"
    if report.request:
        subject = f"{report.request} at {subject}"
    print(f"{subject} {'can be allowed' if report.allowed else 'is refused'}.")
    usual = "any inside TLS" if report.tls == "passed through" else "HTTP only"
    protocols = "any over TCP" if report.any_protocol else usual
    presets = [f"{name}, read-only: {url}" for name, urls in report.presets.items() for url in urls]
    print_rows(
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
