"""Each tenant's policy, as it stands at the moment of a call."""

from collections.abc import Callable

from anyio import to_thread

from policies.limits import Limits
from policies.names import LOCAL_TENANT
from policies.policy import Policy, PolicyFile, shipped_policy
from policies.toml_file import BadFileError
from sandbox_core.errors import HostFaultError
from sandbox_core.home import Home

_BAD_POLICY = "The policy file has an error. Tell the operator."


class Policies:
    def __init__(self, home: Home) -> None:
        self.path_of = home.policy
        self._files: dict[str, PolicyFile] = {}
        self._latest: dict[str, Policy] = {}
        self._withheld: set[str] = set()
        # Told the tenant, when `current` finds that its policy has changed.
        self.on_change: Callable[[str], None] = lambda tenant: None

    async def current(self, tenant: str) -> Policy:
        if (file := self._files.get(tenant)) is None:
            path = self.path_of(tenant)
            file = self._files[tenant] = PolicyFile(path, local=tenant == LOCAL_TENANT)
        try:
            policy = await to_thread.run_sync(file.current)
        except BadFileError as error:
            raise HostFaultError(
                "policy_denied", f"There is no usable policy until the operator fixes it: {error}"
            ) from error
        if tenant in self._withheld:
            raise HostFaultError(
                "policy_denied",
                "This node cannot use the policy from its front. See its daemon's log.",
            )
        if policy is not self._latest.get(tenant) and file is self._files.get(tenant):
            self._latest[tenant] = policy
            self.on_change(tenant)
        return policy

    async def if_any(self, tenant: str, *, hosted: bool) -> tuple[Policy | None, list[str]]:
        """With notes on it, for what works whatever state the policy is in."""
        try:
            return await self.current(tenant), self.notes(tenant, hosted=hosted)
        except HostFaultError as error:
            return None, [_BAD_POLICY if hosted else error.message]

    def latest(self, tenant: str) -> Policy | None:
        """What `current` last found, for code that cannot wait."""
        return self._latest.get(tenant)

    def limits(self, tenant: str) -> Limits:
        """The latest, or `standard`'s. Only for those that bind a tenant with no usable policy."""
        return (self.latest(tenant) or shipped_policy("standard", local=False)).limits

    def audit_mib_per_day(self, tenant: str) -> int:
        return self.limits(tenant).audit_mib_per_day

    def turns_ask_on(self, tenant: str) -> bool:
        return tenant in self._files and self._files[tenant].turns_ask_on

    def forget(self, tenant: str) -> None:
        """So that a later tenant of this name can never fall back on this one's policy."""
        self._withheld.discard(tenant)
        self._files.pop(tenant, None)
        self._latest.pop(tenant, None)

    def reopen(self, tenant: str) -> None:
        """After a cluster's front has given it a policy. That ends a `withhold`."""
        self._withheld.discard(tenant)
        if (file := self._files.get(tenant)) and file.path != self.path_of(tenant):
            del self._files[tenant]

    def withhold(self, tenant: str) -> None:
        """It has no usable policy, since the last good one may allow more than it should."""
        self._withheld.add(tenant)
        if self._latest.pop(tenant, None) is not None:
            self.on_change(tenant)

    def source(self, tenant: str) -> bytes:
        """The text of the last good policy. There must have been one."""
        return self._files[tenant].content or b'extends = "standard"'

    def notes(self, tenant: str, *, hosted: bool) -> list[str]:
        """A warning, if the last look at the file found it bad."""
        file = self._files.get(tenant)
        if file is None or file.problem is None:
            return []
        if hosted:
            return [_BAD_POLICY]
        return [f"The policy file has an error, so its last good version applies: {file.problem}"]
