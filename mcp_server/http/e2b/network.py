"""E2B's network rules, as a machine's egress."""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network

from mcp_server.http.e2b.bodies import Rules
from mcp_server.http.e2b.errors import unsupported
from policies.network.allowlist import Allowlist
from sandbox_core.errors import invalid_argument

EVERYWHERE = IPv4Network("0.0.0.0/0")


def internet(policy_ceiling: Sequence[str], own_ceiling: Sequence[str] | None) -> list[str]:
    """All that a machine may be given."""
    if own_ceiling is None:
        return list(policy_ceiling)
    both = [
        *filter(Allowlist(own_ceiling).covers, policy_ceiling),
        *filter(Allowlist(policy_ceiling).covers, own_ceiling),
    ]
    return list(dict.fromkeys(both))


def egress(rules: Rules, allow_internet_access: bool | None, ceiling: list[str]) -> list[str]:
    """On E2B, what is allowed wins over what is denied. So a list of the first says it all."""
    denied = [_block(each) for each in rules.deny_out]
    if None in denied:
        raise invalid_argument("`deny_out` takes addresses and CIDR blocks, and no names.")
    if rules.allow_out:
        return [entry for each in rules.allow_out for entry in _entries(each, ceiling)]
    if allow_internet_access is False or EVERYWHERE in denied:
        return []
    # Machines have no IPv6.
    if any(isinstance(each, IPv4Network) for each in denied):
        raise unsupported(
            "rules that deny some addresses and allow the rest",
            f"Deny {EVERYWHERE}, and name in `allow_out` the hosts that are needed.",
        )
    return ceiling


def _entries(destination: str, ceiling: list[str]) -> list[str]:
    if (block := _block(destination)) is None:
        return [destination]
    if block == EVERYWHERE:
        return ceiling
    if block.num_addresses > 1:
        raise unsupported("rules that allow a block of addresses", "Name each host or address.")
    return [str(block.network_address)]


def _block(text: str) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        return None
