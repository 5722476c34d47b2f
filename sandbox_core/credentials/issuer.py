"""Minting secrets, and seeing that each is revoked, whatever becomes of its job or the daemon."""

import logging
import re
import secrets
import ssl
import time
import traceback
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

import anyio
import httpx2
from anyio import to_thread

from policies.output import MIN_SECRET_CHARS, clean_line
from sandbox_core.credentials import catalogue
from sandbox_core.credentials.journal import LeaseJournal, LeaseRecord
from sandbox_core.credentials.provider import CredentialProvider, Order, ProviderError, Secret

logger = logging.getLogger(__name__)

PROVIDER_TIMEOUT_S = 20
MAX_FIELD_CHARS = 16 * 1024
_FIRST_RETRY_S = 5
_LAST_RETRY_S = 600
_RENEW_BEFORE_S = 60
_MAX_ERROR_CHARS = 400
_IN_AN_ORDER = {"credential", "settings", "tenant", "machine", "job", "timeout_s"}
NOT_SECRET = {"database", "host", "port", "user", "username"}

_T = TypeVar("_T")


@dataclass(frozen=True)
class Issued:
    record: LeaseRecord
    fields: dict[str, str] = field(repr=False)
    renew_at: float | None

    @property
    def is_due(self) -> bool:
        return self.renew_at is not None and self.renew_at <= time.time()


@dataclass
class _PendingRevocation:
    """A secret that no job has any more, and that is not known to be dead."""

    record: LeaseRecord
    wait_s: float = _FIRST_RETRY_S
    next_try: float = 0


class SecretIssuer:
    def __init__(
        self, journal: LeaseJournal, client_for: Callable[[str], Awaitable[httpx2.AsyncClient]]
    ) -> None:
        """`client_for` makes a new client for a tenant."""
        self._journal = journal
        self._client_for = client_for
        self._issued: dict[str, LeaseRecord] = {}
        self._pending: dict[str, _PendingRevocation] = {}

    async def load(self) -> None:
        """What an earlier daemon left is no job's now."""
        for record in await to_thread.run_sync(self._journal.load):
            self._issued[record.id], self._pending[record.id] = record, _PendingRevocation(record)

    def in_guest(self, machine_id: str) -> list[LeaseRecord]:
        """The secrets that this machine holds and that may still work."""
        return [
            record
            for record in self._issued.values()
            if record.in_guest and record.machine_id == machine_id and not record.is_expired
        ]

    async def mint(self, wanted: LeaseRecord, fields: Collection[str]) -> Issued:
        """It cannot be cancelled, or a lease could be lost. The caller must `release` the result.

        Raises ProviderError.
        """
        with anyio.CancelScope(shield=True):
            asked_at = time.time()
            secret = await self._call_provider(wanted, lambda provider, order: provider.mint(order))
            if not isinstance(secret, Secret):
                raise ProviderError("Its provider returned no Secret. Tell the operator.")
            lifetime_s, renew_at, expires_at = secret.lifetime_s, None, None
            if lifetime_s is not None:
                # Its life began at some point of the wait, so each takes the safer end of that.
                renew_at = asked_at + lifetime_s - min(lifetime_s / 2, _RENEW_BEFORE_S)
                expires_at = time.time() + lifetime_s
            record = wanted.model_copy(
                update={"id": secrets.token_hex(8), "lease": secret.lease, "expires_at": expires_at}
            )
            try:
                await self._enter(record)
                _check(secret, record, fields)
            except ProviderError:
                await self.release(record)
                raise
        return Issued(record, dict(secret.fields), renew_at)

    async def _enter(self, record: LeaseRecord) -> None:
        if record.lease is not None or (record.in_guest and record.expires_at is not None):
            self._issued[record.id] = record
            try:
                await to_thread.run_sync(self._journal.add, record)
            except OSError as error:
                raise ProviderError(
                    f"Its lease could not be recorded ({error.strerror}). Tell the operator."
                ) from None

    async def release(self, record: LeaseRecord) -> None:
        """Revoke it now if that can be done, and otherwise leave it to `retry_revocations`."""
        if record.id in self._issued:
            await self._try(self._pending.setdefault(record.id, _PendingRevocation(record)))

    async def retry_revocations(self) -> None:
        """Try again each revocation that is due."""
        async with anyio.create_task_group() as tasks:
            for pending in self._pending.values():
                if pending.next_try <= anyio.current_time():
                    tasks.start_soon(self._try, pending)

    async def _try(self, pending: _PendingRevocation) -> None:
        record, lease = pending.record, pending.record.lease
        pending.next_try = anyio.current_time() + PROVIDER_TIMEOUT_S
        if not record.is_expired:
            if lease is None:
                return
            try:
                await self._call_provider(
                    record, lambda provider, order: provider.revoke(order, lease)
                )
            except ProviderError as error:
                logger.warning(
                    "Could not revoke %s of %s: %s", record.credential, record.job, error
                )
                pending.next_try = anyio.current_time() + pending.wait_s
                pending.wait_s = min(2 * pending.wait_s, _LAST_RETRY_S)
                return
        self._issued.pop(record.id, None)
        self._pending.pop(record.id, None)
        await to_thread.run_sync(self._journal.remove, record)

    async def _call_provider(
        self, record: LeaseRecord, call: Callable[[CredentialProvider, Order], Awaitable[_T]]
    ) -> _T:
        """Every failure is a ProviderError, with no cause attached: that could hold a secret."""
        answers: list[_T] = []
        try:
            with anyio.fail_after(PROVIDER_TIMEOUT_S):
                provider = await to_thread.run_sync(catalogue.load, record.provider)
                async with await self._client_for(record.tenant) as http:
                    order = Order(**record.model_dump(include=_IN_AN_ORDER), http=http)
                    answers.append(await call(provider, order))
        except Exception as error:
            message = _describe(error, record)
        if answers:  # Even if the client then failed to close, or a lease would be lost.
            return answers[0]
        raise ProviderError(clean_line(message, _MAX_ERROR_CHARS)[0])


def _describe(error: Exception, record: LeaseRecord) -> str:
    if isinstance(error, ProviderError):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"Its provider did not answer within {PROVIDER_TIMEOUT_S} s. Try again."
    if isinstance(error, httpx2.TransportError):
        if is_untrusted(error):
            return "Its provider's certificate is not trusted. The operator sets upstream.ca_file."
        return "Its provider could not be reached. Try again, or tell the operator."
    # Only where it happened: the message could quote a secret.
    where = "".join(traceback.format_tb(error.__traceback__))
    logger.error("The provider of %s raised %s\n%s", record.credential, type(error).__name__, where)
    return "Its provider met a fault. The operator can see where in the daemon's log."


def is_untrusted(error: BaseException | None) -> bool:
    """Whether an error of httpx is down to the server's certificate."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _check(secret: Secret, record: LeaseRecord, fields: Collection[str]) -> None:
    if record.in_guest and secret.lease is None and secret.lifetime_s is None:
        raise ProviderError(
            'Its secret can neither be revoked nor expire, which delivery = "env" needs. '
            "Tell the operator."
        )
    for name in fields:
        value = secret.fields.get(name)
        if not isinstance(value, str):
            raise ProviderError(
                f"Its secret has no field `{name}`. Have the operator set `env` to a table of "
                f"variables and fields, from: {clean_line(', '.join(secret.fields), 200)[0]}."
            )
        fit = r"[^\0\ud800-\udfff]+" if record.in_guest else r"[!-~]([ -~]*[!-~])?"
        if len(value) > MAX_FIELD_CHARS or not re.fullmatch(fit, value):
            raise ProviderError(
                "Its secret is empty, too long, or has a line break or another character that "
                "cannot be sent. Tell the operator."
            )
    if any(len(secret.fields[name]) < MIN_SECRET_CHARS for name in set(fields) - NOT_SECRET):
        raise ProviderError(
            f"Its secret is under {MIN_SECRET_CHARS} characters, too short to be kept out of "
            "answers. Tell the operator."
        )
