"""One credential, leased to one job."""

import re
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import anyio

from policies.credentials.tables import Credential
from policies.output import MIN_SECRET_CHARS
from sandbox_core.credentials.issuer import NOT_SECRET, Issued, SecretIssuer
from sandbox_core.credentials.journal import LeaseRecord
from sandbox_core.credentials.provider import ProviderError

# Known by its form, so that one is also recognised when it is dead, or another machine's.
PLACEHOLDER = re.compile(rb"firecell_[0-9a-f]{32}")

# An older secret is kept for requests that are still under way with it.
_KEPT_SECRETS = 3
_REVOKE_WAIT_S = 5
# So that a guest cannot have a provider asked without pause.
_RENEW_AT_MOST_EVERY_S = 0.25


def new_placeholder() -> str:
    return f"firecell_{secrets.token_hex(16)}"


class Revocable(Protocol):
    """A connection that has used it is closed when it is no longer live."""

    @property
    def is_live(self) -> bool: ...


class Lease:
    """It owns its secrets. `run` must run, once."""

    def __init__(
        self,
        issuer: SecretIssuer,
        credential: Credential,
        first: Issued | LeaseRecord,
        on_end: Callable[[], None],
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Given only a record, it mints on first use. `variables` are an earlier lease's."""
        self._issuer = issuer
        self.credential = credential
        self._wanted = first.record if isinstance(first, Issued) else first
        self.name, self.job = self._wanted.credential, self._wanted.job
        self._on_end = on_end
        self._issued = deque([first] if isinstance(first, Issued) else [])
        self._renewing = anyio.Lock(fast_acquire=True)
        self._renewed_at = anyio.current_time()
        self._ended = anyio.Event()
        self._term = anyio.CancelScope()
        self.revoked = anyio.Event()
        self.was_used = self._wanted.in_guest
        # The field that each placeholder stands for, and the value of each variable.
        self.placeholders: dict[bytes, str] = {}
        self.variables: dict[str, str] = {}
        for variable, field in credential.variables.items():
            if self._wanted.in_guest:
                self.variables[variable] = self._issued[0].fields[field]
            else:
                self.variables[variable] = variables[variable] if variables else new_placeholder()
                self.placeholders[self.variables[variable].encode()] = field

    @property
    def is_live(self) -> bool:
        return not self._ended.is_set()

    def secrets(self) -> set[str]:
        """A short field, such as a port or a user's name, would be found in innocent text."""
        wanted = set(self.credential.secret_fields)
        if self.credential.delivery == "proxy":  # Overwriting a name would spoil honest answers.
            wanted -= NOT_SECRET
        values = (each.fields[field] for each in self._issued for field in wanted)
        return {value for value in values if len(value) >= MIN_SECRET_CHARS}

    def secret_in_use(self) -> Revocable:
        """What `fields` last gave. A secret that has been renewed is good until the lease ends."""
        return self

    async def fields(self) -> dict[str, str]:
        """Of a secret that has some time left. Raises ProviderError."""
        async with self._renewing:
            if self.is_live and (not self._issued or self._issued[-1].is_due):
                await self._renew()
        if not self.is_live:
            raise ProviderError("Its job has ended.")
        return self._issued[-1].fields

    async def _renew(self) -> None:
        await anyio.sleep_until(self._renewed_at + _RENEW_AT_MOST_EVERY_S)
        try:
            self._issued.append(
                await self._issuer.mint(self._wanted, self.credential.secret_fields)
            )
        except ProviderError:
            if not self._issued or self._issued[-1].record.is_expired:
                raise
        finally:
            self._renewed_at = anyio.current_time()
        if len(self._issued) > _KEPT_SECRETS:
            await self._issuer.release(self._issued.popleft().record)

    def end(self) -> None:
        """At once the placeholder is dead and its connections are closed. Revoking follows."""
        if self.is_live:
            self._ended.set()
            self._on_end()

    def end_within(self, longest_s: float) -> None:
        """It is the guest that says when its job has ended, so that is not left to it alone."""
        self._term.deadline = anyio.current_time() + longest_s

    async def _wait_for_end(self) -> None:
        await self._ended.wait()

    async def run(self) -> None:
        with self._term:
            await self._wait_for_end()
        self.end()
        try:
            async with self._renewing, anyio.create_task_group() as tasks:
                for each in self._issued:
                    tasks.start_soon(self._issuer.release, each.record)
        finally:
            self.revoked.set()


async def wait_until_revoked(leases: Iterable[Lease]) -> None:
    """Give the secrets of leases that have ended a moment to be revoked."""
    with anyio.move_on_after(_REVOKE_WAIT_S):
        for lease in leases:
            await lease.revoked.wait()
