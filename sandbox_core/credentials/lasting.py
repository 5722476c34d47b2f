"""Placeholders that last as long as their job, through one lease after another."""

from collections.abc import Callable

from pydantic import BaseModel, ConfigDict

from policies.credentials.tables import Credential
from policies.logins import AGENT_OF_CREDENTIAL, LOGINS, Kind, Login
from policies.policy import Policy
from sandbox_core.credentials.lease import Lease


class Placeholders(BaseModel):
    """What a job was given for one credential. It is stored, and holds no secret."""

    model_config = ConfigDict(frozen=True)

    credential: str
    # The placeholder in each variable.
    variables: dict[str, str]
    login_kind: Kind | None = None

    @classmethod
    def of(cls, lease: Lease) -> "Placeholders":
        kind = lease.credential.kind if isinstance(lease.credential, Login) else None
        return cls(credential=lease.name, variables=lease.variables, login_kind=kind)

    @property
    def login(self) -> Login | None:
        return self.login_kind and LOGINS[AGENT_OF_CREDENTIAL[self.credential], self.login_kind]

    def credential_under(self, policy: Policy | None) -> Credential | None:
        """What they stand for now, if anything."""
        found = (self.login or policy.credentials.get(self.credential)) if policy else None
        fits = found and found.delivery == "proxy" and set(found.variables) == set(self.variables)
        return found if fits else None


class LastingLease:
    """It has a lease whenever the policy grants its credential, on the terms of that moment."""

    def __init__(
        self,
        placeholders: Placeholders,
        new_lease: Callable[[Credential], Lease],
        first: Lease | None = None,
    ) -> None:
        self.placeholders = placeholders
        self._new_lease = new_lease
        self.lease = first
        self.is_live = True

    def follow(self, policy: Policy | None) -> None:
        wanted, old = self.placeholders.credential_under(policy), self.lease
        if self.is_live and wanted != (old.credential if old else None):
            self.lease = self._new_lease(wanted) if wanted else None
            if old is not None:
                old.end()

    def end(self) -> None:
        self.is_live = False
        if self.lease is not None:
            self.lease.end()
