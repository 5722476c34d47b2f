"""Whom a request speaks for."""

from dataclasses import dataclass

from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller


@dataclass(frozen=True)
class Principal:
    tenant: str
    caller: Caller
    expires_at: float | None = None
    # If it is one of firecell's own.
    token_id: str | None = None
    # Whether the token itself is. `caller` is narrowed further for a copy.
    is_narrowed: bool = False


ANYONE = Principal(LOCAL_TENANT, Caller(who="http:no-auth", hosted=True))
