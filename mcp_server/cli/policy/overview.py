"""`firecell policy explain`, for the whole policy."""

import json
from typing import Any

from mcp_server.cli.policy.files import check_on_this_host, origin_of
from mcp_server.cli.policy.layout import (
    print_rows,
    show_credential,
    show_proxy,
    show_rule,
    show_source,
)
from policies.network import advice
from policies.network.allowlist import Allowlist
from policies.network.presets import PRESET_NAMES
from policies.policy import Policy, Version
from policies.toml_file import BadFileError
from sandbox_core.network.host_settings import HostSettings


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
    print_rows(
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
        "rules": [show_rule(rule) for rule in egress.rules] or ["none"],
        "pins": [f"{host} -> {target}" for host, target in upstream.pin.items()] or ["none"],
        "ca_file": [str(upstream.ca_file or "none")],
        "logins": list(upstream.mirror_logins) or ["none"],
        "ingress": ["yes: ports may be exposed" if policy.ingress.allow else "no"],
        "networks": list(policy.networks.allow) or ["none"],
        "credentials": [show_credential(*each) for each in policy.credentials.items()] or ["none"],
        "limits": [f"{key} = {json.dumps(value)}" for key, value in limits.items()],
    }


def _presets(policy: Policy, settings: HostSettings) -> dict[str, dict[str, Any]]:
    ceiling = Allowlist(policy.egress.allow)
    return {
        name: {
            "allowed": ceiling.has_preset(name),
            "sources": [show_source(source) for source in settings.presets.get(name, ())],
            "problem": settings.problems.get(name),
        }
        for name in PRESET_NAMES
    }


def _preset_lines(allowed: bool, sources: list[str], problem: str | None) -> list[str | None]:
    return [None if allowed else "not in the ceiling", *sources, problem and f"problem: {problem}"]


def _upstream_proxy(settings: HostSettings) -> dict[str, Any]:
    return {
        "https": show_proxy(settings.proxies.for_the_rest),
        "http": show_proxy(settings.proxies.for_plain_http),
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
