"""What a credential provider is. `sandbox_core` exports these names, so they are public."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import httpx2


class ProviderError(Exception):
    """Why there is no secret, and the remedy. A model reads it, so it must quote no server."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """Which secret is wanted, and for whom. Expect it to gain fields."""

    credential: str
    # From the policy, as JSON. They are kept with a lease, so they must hold no secret.
    settings: Mapping[str, Any] = field(repr=False)
    tenant: str
    machine: str
    job: str
    # The longest that the job may run.
    timeout_s: float
    # With the host's CAs and proxy. It follows no redirect. Do not close it.
    http: "httpx2.AsyncClient" = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Secret:
    # By name. A secret of one part calls it "token".
    fields: Mapping[str, str] = field(repr=False)
    # From now until it stops working by itself. None if it never does.
    lifetime_s: float | None = None
    # All that `revoke` needs, also in a later daemon. None if it cannot be revoked.
    lease: str | None = field(default=None, repr=False)


class CredentialProvider(Protocol):
    """Made with no arguments. Its methods run on the daemon's event loop, and must not block it."""

    async def mint(self, order: Order) -> Secret:
        """Raises ProviderError."""

    async def revoke(self, order: Order, lease: str) -> None:
        """Returns once the secret is dead, also if it was so already. Raises ProviderError."""
