"""What a run that delegates may give the machines that it makes: no more than its own has."""

from collections.abc import Mapping

from policies.limits import Refusal
from policies.names import MAX_NAME_CHARS
from policies.network.permissions import NetworkPermissions
from policies.policy import Policy

# At once, forks included. They also count toward the tenant's own limits.
MAX_DELEGATED_MACHINES = 5
_TAG_CHARS = 6


def narrowed(policy: Policy, run: NetworkPermissions, size: Mapping[str, int]) -> Policy:
    """It keeps every credential, since those also tighten the rules for their hosts."""
    limits = {
        f"max_{name}": min(most, getattr(policy.limits, f"max_{name}"))
        for name, most in size.items()
    }
    changes: dict[str, Mapping[str, object]] = {
        "limits": {**limits, "allow_persistent": False},
        "egress": {"allow": tuple(run.egress(policy)), "ask": False},
        "networks": {"allow": tuple(run.joined(policy))},
        "ingress": {"allow": False},
    }
    tables = {name: getattr(policy, name).model_copy(update=new) for name, new in changes.items()}
    return policy.model_copy(update=tables)


def check_count(*, existing: int, adding: int) -> None:
    if existing + adding > MAX_DELEGATED_MACHINES:
        raise Refusal(
            f"A run can have {MAX_DELEGATED_MACHINES} machines of its own at once, and you have "
            f"{existing}. Destroy some, or ask for fewer.",
            code="limit_reached",
        )


def own_name(name: str, run_id: str) -> str:
    """With a tag of the run's, so that it can neither probe for others' names nor take them."""
    tag = f"-{run_id[:_TAG_CHARS]}"
    return name if tag in name else name + tag


def check_name(name: str) -> str:
    """For one from `own_name`."""
    if len(name) > MAX_NAME_CHARS:
        raise Refusal(
            f"The name `{name}` is over {MAX_NAME_CHARS} characters. Give a shorter `name`.",
            code="limit_reached",
        )
    return name
