"""What one machine has been given of the network, and which changes to that are allowed."""

import shlex
from collections.abc import Iterable, Sequence

from pydantic import BaseModel, ConfigDict

from policies.limits import Refusal
from policies.names import LOCAL_TENANT
from policies.network.allowlist import Allowlist, check_preset
from policies.network.hosts import BadHostError
from policies.policy import Policy

# Few enough for a person to read.
MAX_HOSTS_IN_A_QUESTION = 10


class NeedsApproval(Refusal):
    """A refusal that a person may lift, for one machine."""

    def __init__(self, message: str, entries: Sequence[str]) -> None:
        super().__init__(message)
        self.entries = tuple(entries)


def allow_command(tenant: str, entries: Iterable[str]) -> str:
    flags = [] if tenant == LOCAL_TENANT else ["--tenant", tenant]
    return shlex.join(["firecell", "policy", "allow", *flags, *entries])


class RunPermissions(BaseModel):
    """What a person has given the machine of `firecell run`."""

    model_config = ConfigDict(frozen=True)

    # Ports on the host's loopback.
    forwards: tuple[int, ...] = ()
    # Whether it may make machines of its own, and the credentials that it may use in them.
    delegate: bool = False
    credentials: tuple[str, ...] = ()
    # Whether its work has yet to be brought out. Expiry then cuts it off, and does not destroy it.
    holds_work: bool = False


class NetworkPermissions(BaseModel):
    """Stored, so fields can only be added. A fork inherits all of it but `holds_work`."""

    model_config = ConfigDict(frozen=True)

    allow: tuple[str, ...] = ()
    # The machine's own, fixed at birth.
    ceiling: tuple[str, ...] | None = None
    # By a person, beyond the policy's ceiling.
    approved: tuple[str, ...] = ()
    networks: tuple[str, ...] = ()
    # Whether peers can connect to it. Fixed at birth.
    service: bool = False
    # Set at birth, and only by the operator.
    run: RunPermissions | None = None
    # The id of the run's machine, if it was made by a run that delegates.
    delegator: str | None = None

    @property
    def is_hidden(self) -> bool:
        """From tools and tokens, so that no model can use what a person gave it."""
        return self.service or self.run is not None or self.delegator is not None

    def policy_ceiling(self, policy: Policy) -> Allowlist:
        """Turning `ask` off is a tightening too, so it withdraws the approvals."""
        return Allowlist((*policy.egress.allow, *(self.approved if policy.egress.ask else ())))

    def egress(self, policy: Policy) -> list[str]:
        """What is left of `allow` under the policy as it is now."""
        own, ceiling = Allowlist(self.allow), self.policy_ceiling(policy)
        kept = [entry for entry in own.entries if ceiling.covers(entry)]
        if len(kept) < len(own.entries):
            already = Allowlist(kept)
            kept += [e for e in ceiling.entries if own.covers(e) and not already.covers(e)]
        return kept

    def joined(self, policy: Policy) -> list[str]:
        """Policy binds what a model may join. The operator puts a service where they like."""
        return [name for name in self.networks if self.service or name in policy.networks.allow]

    def is_within(self, other: "NetworkPermissions") -> bool:
        return set(self.allow) <= set(other.allow) and set(self.networks) <= set(other.networks)

    def holding_work(self, holds_work: bool) -> "NetworkPermissions":
        run = self.run and self.run.model_copy(update={"holds_work": holds_work})
        return self.model_copy(update={"run": run})

    def with_egress(
        self, allow: Sequence[str], policy: Policy, tenant: str, approved: Sequence[str] = ()
    ) -> "NetworkPermissions":
        """Raises Refusal. `approved` is what a person has just said yes to."""
        # One that the policy has since lost must not keep a machine from repeating its list.
        check_presets([entry for entry in allow if entry not in self.allow], policy)
        if self.ceiling is not None and (beyond := _beyond(Allowlist(self.ceiling), allow)):
            raise Refusal(
                f"Egress to {', '.join(beyond)} is refused by this machine's egress_ceiling, which "
                f"is fixed: {', '.join(self.ceiling) or 'nothing'}. Keep within it, or create "
                "another machine."
            )
        beyond = _beyond(self.policy_ceiling(policy), allow)
        can_ask = (
            policy.egress.ask
            and len(beyond) <= MAX_HOSTS_IN_A_QUESTION
            and not any(entry.startswith("*") and entry.count(".") < 2 for entry in beyond)
        )
        if beyond and not (can_ask and set(beyond) <= set(approved)):
            message = (
                f"Egress to {', '.join(beyond)} is refused by egress.allow in the policy, which "
                "list_machines shows as egress_ceiling. Keep within it, or ask the operator to "
                f"run: {allow_command(tenant, beyond)}"
            )
            raise NeedsApproval(message, beyond) if can_ask else Refusal(message)
        changes = {"allow": Allowlist(allow).entries, "approved": (*self.approved, *beyond)}
        return self.model_copy(update=changes)

    def with_networks(self, networks: Sequence[str], policy: Policy) -> "NetworkPermissions":
        """Raises Refusal."""
        changed = self.model_copy(update={"networks": tuple(dict.fromkeys(networks))})
        if refused := [name for name in changed.networks if name not in changed.joined(policy)]:
            raise Refusal(
                f"Joining {', '.join(refused)} is refused by networks.allow in the policy, which "
                f"lists {', '.join(policy.networks.allow) or 'no network'}. Ask the operator to "
                "add it."
            )
        return changed


def check_presets(entries: Iterable[str], policy: Policy) -> None:
    """Raises Refusal for a preset that is neither built in nor the policy's own."""
    for entry in entries:
        try:
            check_preset(entry, policy.preset_names)
        except BadHostError as error:
            raise Refusal(f"{entry} {error}.") from None


def _beyond(ceiling: Allowlist, entries: Sequence[str]) -> list[str]:
    return [entry for entry in dict.fromkeys(entries) if not ceiling.covers(entry)]
