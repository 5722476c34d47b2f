"""A saved login, leased to one job."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from anyio import to_thread

from policies.credentials.tables import TOKEN
from policies.logins import KIND_NAMES, Login
from policies.network.route import DeniedError
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.credentials.issuer import SecretIssuer
from sandbox_core.credentials.journal import LeaseRecord
from sandbox_core.credentials.lease import Lease, Revocable
from sandbox_core.credentials.logins import SavedLogins
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.errors import FirecellError

# How soon a stream that began with a key is closed, once that key is no longer the saved one.
_WATCH_S = 1


@dataclass(eq=False)
class _Key:
    secret: str = field(repr=False)
    is_live: bool = True


class LoginLease(Lease):
    """It reads the key for each request, so that a logout or a new login counts at once."""

    def __init__(
        self,
        issuer: SecretIssuer,
        login: Login,
        wanted: LeaseRecord,
        on_end: Callable[[], None],
        variables: Mapping[str, str] | None,
        logins: SavedLogins,
    ) -> None:
        super().__init__(issuer, login, wanted, on_end, variables)
        self._login, self._logins = login, logins
        # Each that it has had, since a server could echo any of them.
        self._keys: list[_Key] = []

    def secrets(self) -> set[str]:
        return {key.secret for key in self._keys}

    def secret_in_use(self) -> Revocable:
        return self._keys[-1]

    async def fields(self) -> dict[str, str]:
        """Also raises DeniedError."""
        secret = await self._read()
        if not self.is_live:
            raise ProviderError("Its job has ended.")
        if secret is None:
            agent, kind = self._login.agent, KIND_NAMES[self._login.kind]
            raise DeniedError(
                f"no {kind} is saved for {agent} any more",
                f"Save one with `firecell login {agent}`. Another kind of login needs a new run.",
            )
        return {TOKEN: secret}

    async def _read(self) -> str | None:
        async with self._renewing:
            try:
                saved = await to_thread.run_sync(
                    self._logins.read, self._wanted.tenant, self._login.agent
                )
            except FirecellError:
                raise ProviderError("Its saved login cannot be read.") from None
            secret = saved.secret if saved and saved.login == self._login else None
            if self._keys and self._keys[-1].is_live and self._keys[-1].secret != secret:
                self._keys[-1].is_live = False
                self._on_end()
            if secret is not None and not (self._keys and self._keys[-1].is_live):
                self._keys.append(_Key(secret))
        return secret

    async def _wait_for_end(self) -> None:
        await first_of(super()._wait_for_end, self._watch)

    async def _watch(self) -> None:
        while True:
            with suppress(ProviderError):  # Each request says so meanwhile.
                await self._read()
            await anyio.sleep(_WATCH_S)
