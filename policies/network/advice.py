"""What is valid in a policy, yet may not be what its author meant."""

from collections.abc import Iterator

from policies.network.allowlist import Allowlist
from policies.network.hosts import Pattern, parse_pattern
from policies.network.presets import GITHUB, PRESET_NAMES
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
    for entry in policy.egress.allow:
        host = "" if entry in PRESET_NAMES else parse_pattern(entry).host
        if host == "*":
            yield f"egress.allow has {entry}, so a machine can send its data to anyone."
        elif host.startswith("*.") and (
            host.count(".") == 1
            or host[2:] in _REGISTRY_DOMAINS
            or host.endswith(tuple(f".{each}" for each in _SHARED_DOMAINS))
        ):
            yield (
                f"egress.allow has {entry}, where strangers may have names, and so receive a "
                "machine's data. Name the hosts that you need."
            )
    ceiling = Allowlist(policy.egress.allow)
    for number, rule in enumerate(policy.egress.rules):
        if rule.passthrough:
            yield (
                f"egress.rules[{number}] passes {rule.host} through unread, so a machine can reach "
                "any site that shares its servers."
            )
        if not _can_apply(parse_pattern(rule.host), ceiling):
            yield f"egress.rules[{number}] limits {rule.host}, which egress.allow does not name."


def _can_apply(rule: Pattern, ceiling: Allowlist) -> bool:
    """A rule with a slip in its host or port leaves the intended one unlimited."""
    if rule.host.startswith("*"):
        return True
    if ceiling.has_preset("@github") and any(rule.matches(s.host, s.port) for s in GITHUB):
        return True
    ports = [443, *ceiling.ports(rule.host)] if rule.port is None else [rule.port]
    return any(ceiling.covering(rule.host, port) for port in ports)
