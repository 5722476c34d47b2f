"""Telling a policy file that was cut short from one that the operator meant.

What a file leaves out is inherited, so one that has lost its end can still be valid, and allow more
than anybody wrote.
"""

from pydantic import BaseModel

from policies.network.allowlist import Allowlist
from policies.network.tables import Egress
from policies.policy import Policy, Version
from policies.toml_file import BadFileError


def check_edit(version: Version, last_good: Version | None) -> None:
    """Raises BadFileError unless `version` may take the place of `last_good`."""
    path = version.file.path
    if version.content is None or version.is_blank:
        cause = "no such file" if version.content is None else "sets nothing"
        remedy = 'Write the policy there, or extends = "standard" to go back to the default'
        raise BadFileError(path, cause, remedy)
    if (
        last_good is not None
        and (last_good.content or b"").startswith(version.content)
        and not is_within(version.policy, last_good.policy)
    ):
        raise BadFileError(
            path,
            "has lost its last lines, and would allow more without them",
            "Put them back. If you meant to remove them, end the file with a new comment",
        )


def is_within(policy: Policy, ceiling: Policy) -> bool:
    """Whether it allows nothing that `ceiling` does not. In doubt, it is not."""
    return (
        _is_at_most(policy, ceiling, but={"egress", "limits"})
        and _is_at_most(policy.limits, ceiling.limits, but={"idle_hibernate_s"})
        and _egress_is_within(policy.egress, ceiling.egress)
    )


def _egress_is_within(egress: Egress, ceiling: Egress) -> bool:
    # Each rule of a host lets more requests through, but a host with no rule takes any.
    ruled = {rule.host for rule in egress.rules}
    return (
        _is_at_most(egress, ceiling, but={"allow", "rules"})
        and all(map(Allowlist(ceiling.allow).covers, egress.allow))
        and set(egress.rules) <= set(ceiling.rules)
        and all(rule.host in ruled for rule in ceiling.rules)
    )


def _is_at_most(table: BaseModel, ceiling: BaseModel, *, but: set[str]) -> bool:
    return all(_fits(value, getattr(ceiling, key)) for key, value in table if key not in but)


def _fits(value: object, most: object) -> bool:
    match value, most:
        case BaseModel() as table, BaseModel() as ceiling:
            return _is_at_most(table, ceiling, but=set())
        case int() | float() as number, int() | float() as limit:
            return number <= limit
        case int() | float(), None:
            return True
        case tuple() as entries, tuple() as offered:
            return all(entry in offered for entry in entries)
        case dict() as entries, dict() as offered:
            return all(offered.get(name) == entry for name, entry in entries.items())
    return value == most
