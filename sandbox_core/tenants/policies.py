"""Each tenant's policy, as it stands at the moment of a call."""

import logging
from collections.abc import Callable
from contextlib import suppress

from anyio import to_thread

from policies.limits import Limits
from policies.policy import Policy, Version
from policies.toml_file import BadFileError
from sandbox_core.errors import HostFaultError
from sandbox_core.home import Home
from sandbox_core.tenants.policy_file import PolicyFile, shipped_policy, tenants_with_a_policy

logger = logging.getLogger(__name__)

_BAD_POLICY = "The policy file has an error. Tell the operator."
_STANDARD = b'extends = "standard"'


class Policies:
    def __init__(self, home: Home) -> None:
        self._home = home
        # Where a tenant's file is.
        self.home_of: Callable[[str], Home] = lambda tenant: home
        self._files: dict[str, PolicyFile] = {}
        self._latest: dict[str, Version] = {}
        self._withheld: set[str] = set()
        self._logged: dict[str, str | None] = {}
        # Told the tenant, when `current` finds that its policy has changed.
        self.on_change: Callable[[str], None] = lambda tenant: None

    async def current(self, tenant: str) -> Policy:
        file = self._file(tenant)
        try:
            version = await to_thread.run_sync(file.current)
        except BadFileError as error:
            self._take(tenant, file, None)
            raise HostFaultError(
                "policy_denied", f"There is no usable policy until the operator fixes it: {error}"
            ) from error
        if tenant in self._withheld:
            raise HostFaultError(
                "policy_denied",
                "This node cannot use the policy from its coordinator. See its daemon's log.",
            )
        self._take(tenant, file, version)
        return version.policy

    def _file(self, tenant: str) -> PolicyFile:
        if tenant not in self._files:
            self._files[tenant] = PolicyFile(self.home_of(tenant), tenant)
        return self._files[tenant]

    def _take(self, tenant: str, file: PolicyFile, version: Version | None) -> None:
        if file is self._files.get(tenant) and version is not self._latest.get(tenant):
            if version is None:
                del self._latest[tenant]
            else:
                self._latest[tenant] = version
            self.on_change(tenant)

    async def follow(self) -> None:
        """Read every file, so that a version is kept even if its tenant makes no call under it."""
        tenants = await to_thread.run_sync(tenants_with_a_policy, self._home)
        files = {tenant: self._file(tenant) for tenant in tenants}
        await to_thread.run_sync(_read_all, list(files.values()))
        for tenant, file in files.items():
            if file.problem and file.problem != self._logged.get(tenant):
                logger.warning("The policy file of %s is not in force: %s", tenant, file.problem)
            self._logged[tenant] = file.problem

    async def if_any(self, tenant: str, *, hosted: bool) -> tuple[Policy | None, list[str]]:
        """With notes on it, for what works whatever state the policy is in."""
        try:
            return await self.current(tenant), self.notes(tenant, hosted=hosted)
        except HostFaultError as error:
            return None, [_BAD_POLICY if hosted else error.message]

    async def known(self, tenant: str) -> Policy | None:
        """As `latest`, but it reads the file if that has not been done yet."""
        if tenant not in self._latest:
            with suppress(HostFaultError):
                await self.current(tenant)
        return self.latest(tenant)

    def latest(self, tenant: str) -> Policy | None:
        """What `current` last found, for code that cannot wait."""
        return self._latest[tenant].policy if tenant in self._latest else None

    def limits(self, tenant: str) -> Limits:
        """The latest, or `standard`'s. Only for those that bind a tenant with no usable policy."""
        return (self.latest(tenant) or shipped_policy("standard", local=False)).limits

    def audit_mib_per_day(self, tenant: str) -> int:
        return self.limits(tenant).audit_mib_per_day

    def turns_ask_on(self, tenant: str) -> bool:
        return tenant in self._latest and self._latest[tenant].turns_ask_on

    def forget(self, tenant: str) -> None:
        """So that a later tenant of this name can never fall back on this one's policy."""
        self._withheld.discard(tenant)
        self._files.pop(tenant, None)
        self._latest.pop(tenant, None)
        self._logged.pop(tenant, None)

    def reopen(self, tenant: str) -> None:
        """After a cluster's coordinator has given it a policy. That ends a `withhold`."""
        self._withheld.discard(tenant)
        if (file := self._files.get(tenant)) and file.path != self.home_of(tenant).policy(tenant):
            del self._files[tenant]

    def withhold(self, tenant: str) -> None:
        """It has no usable policy, since the last good one may allow more than it should."""
        self._withheld.add(tenant)
        if self._latest.pop(tenant, None) is not None:
            self.on_change(tenant)

    def source(self, tenant: str) -> bytes:
        """The text of the last good policy. There must have been one."""
        version = self._latest[tenant]
        return version.content if version.content and not version.is_blank else _STANDARD

    def notes(self, tenant: str, *, hosted: bool) -> list[str]:
        """A warning, if the last look at the file found it bad."""
        file = self._files.get(tenant)
        if file is None or file.problem is None:
            return []
        if hosted:
            return [_BAD_POLICY]
        return [f"The policy file has an error, so its last good version applies: {file.problem}"]


def _read_all(files: list[PolicyFile]) -> None:
    for file in files:
        with suppress(BadFileError):
            file.current()
