"""Leasing credentials to the jobs of one machine."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio
import anyio.lowlevel

from policies.credentials.tables import TOKEN, Credential, Delivery
from policies.limits import Refusal
from sandbox_core.api.jobs import AnyCommand
from sandbox_core.concurrency.tasks import Background
from sandbox_core.credentials.issuer import SecretIssuer
from sandbox_core.credentials.journal import LeaseRecord
from sandbox_core.credentials.lease import Lease, wait_until_revoked
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.errors import (
    credential_failed,
    invalid_argument,
    limit_reached,
    not_ready,
)
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine_network import MachineNetwork

# For the time that the job takes to start, and so to begin its own timeout.
_GRACE_S = 5
_MAX_LIVE_IN_GUEST = 128
_MAX_DEAD_TO_REDACT = 32
_REVOKED = (
    "This job's credentials are dead: it has been forked or restored, or the daemon has restarted. "
    "Run the command again."
)
_WITHHELD = "Its output is withheld, since the secret that it was given can no longer be redacted."


@dataclass
class JobCredentials:
    """The leases of one job, and the variables through which its command uses them."""

    leases: list[Lease] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    notes: list[str] = field(default_factory=list)
    # A secret that a guest was given is known only to the daemon that gave it.
    can_be_redacted: bool = True

    @classmethod
    def of_earlier_job(cls, delivery: Delivery | None) -> "JobCredentials":
        """For a job that another daemon or machine began. Its leases have not come with it."""
        if delivery == "env":
            return cls(notes=[_REVOKED, _WITHHELD], can_be_redacted=False)
        return cls(notes=[_REVOKED] if delivery else [])

    @property
    def delivery(self) -> Delivery | None:
        """`env` if the guest has any secret itself."""
        return min((lease.credential.delivery for lease in self.leases), default=None)

    def used(self) -> list[str]:
        return [lease.name for lease in self.leases if lease.was_used]

    def end_after(self, timeout_s: float) -> None:
        for lease in self.leases:
            lease.end_within(timeout_s + _GRACE_S)

    def end(self) -> None:
        for lease in self.leases:
            lease.end()

    def revoke(self) -> None:
        """End them while the job goes on, and say so in its result."""
        self.end()
        if self.leases and _REVOKED not in self.notes:
            self.notes.append(_REVOKED)

    async def settle(self) -> None:
        """End, and give a secret in the guest a moment to die, so that a fork can follow."""
        self.end()
        if self.delivery == "env":
            await wait_until_revoked(self.leases)


@dataclass(eq=False)
class CredentialBroker:
    _life: Lifecycle
    _network: MachineNetwork
    _issuer: SecretIssuer
    _background: Background

    def __post_init__(self) -> None:
        self._copies = 0
        # Each secret that the guest has been given, with the id of its record.
        self._given: dict[str, str] = {}

    async def lease(self, request: AnyCommand, job: str) -> JobCredentials:
        """All or none. The caller must `end` the result."""
        leased = JobCredentials()
        if not request.credentials:
            return leased
        wanted = self._granted(request)
        try:
            for name, credential in wanted.items():
                await self._add(leased, name, credential, request, job)
                await anyio.lowlevel.checkpoint_if_cancelled()
            if leased.delivery == "env" and self._copies:
                raise not_ready("This machine is being forked or saved. Call again afterwards.")
        except BaseException:
            leased.end()
            raise
        self._network.gateway.review()  # The policy may have changed meanwhile.
        leased.variables |= _for_git(list(wanted.values()), request.env)
        return leased

    def _granted(self, request: AnyCommand) -> dict[str, Credential]:
        policy = self._network.policy()
        offered = policy.credentials if policy else {}
        if unknown := [name for name in request.credentials if name not in offered]:
            raise Refusal(
                f"The policy grants no credential `{unknown[0]}`, so the command did not run. It "
                f"offers: {', '.join(offered) or 'none'}. Ask the operator to add it."
            )
        wanted = {name: offered[name] for name in request.credentials}
        taken = dict.fromkeys(request.env, "`env`")
        for name, credential in wanted.items():
            for variable in credential.variables:
                if variable in taken:
                    raise invalid_argument(
                        f"Both {taken[variable]} and `{name}` set {variable}. Leave one out."
                    )
                taken[variable] = f"`{name}`"
        return wanted

    async def _add(
        self,
        leased: JobCredentials,
        name: str,
        credential: Credential,
        request: AnyCommand,
        job: str,
    ) -> None:
        row, gateway = self._life.row, self._network.gateway
        wanted = LeaseRecord(
            id="",
            provider=credential.provider,
            credential=name,
            settings=credential.settings(),
            tenant=row.tenant,
            machine=row.name,
            machine_id=row.id,
            job=job,
            timeout_s=request.timeout_s,
            in_guest=credential.delivery == "env",
        )
        if wanted.in_guest and len(self._issuer.in_guest(wanted.machine_id)) >= _MAX_LIVE_IN_GUEST:
            raise limit_reached(
                f"This machine holds {_MAX_LIVE_IN_GUEST} secrets that are not yet dead. Wait for "
                "some to expire, and do more in each command."
            )
        try:
            issued = await self._issuer.mint(wanted, credential.secret_fields)
        except ProviderError as error:
            raise credential_failed(
                f"The credential `{name}` could not be had, so the command did not run. {error}"
            ) from None
        lease = Lease(self._issuer, credential, issued, gateway.review_connections)
        self._background.start_soon(lease.run)
        leased.leases.append(lease)
        gateway.leases.add(lease)
        plain = {k: v for k, v in credential.plain_variables().items() if k not in request.env}
        leased.variables |= plain | lease.variables
        if wanted.in_guest:
            self._redact(dict.fromkeys(lease.secrets(), issued.record.id))
        # Few commands need all of its hosts, and one that misses any gets a denial for it.
        if credential.hosts and not any(map(gateway.may_reach, credential.hosts)):
            leased.notes.append(
                f"The credential `{name}` is for {', '.join(credential.hosts)}, which this machine "
                "may not reach. A credential opens no egress: call set_egress."
            )

    def _redact(self, given: dict[str, str]) -> None:
        live = {record.id for record in self._issuer.in_guest(self._life.row.id)}
        self._given |= given
        dead = [secret for secret, record in self._given.items() if record not in live]
        for secret in dead[:-_MAX_DEAD_TO_REDACT]:
            del self._given[secret]
        self._life.secrets = list(self._given)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """For a fork, checkpoint or snapshot, which would copy whatever the guest holds."""
        for record in self._issuer.in_guest(self._life.row.id):
            until = "it has been revoked, which follows the end of that job"
            if record.lease is None and record.expires_at is not None:
                until = f"it expires, in {record.expires_at - time.time():.0f} s"
            raise not_ready(
                f"This machine's memory holds the secret of `{record.credential}`, from "
                f"`{record.job}`. It cannot be forked or saved until {until}."
            )
        self._copies += 1
        try:
            yield
        finally:
            self._copies -= 1


def _for_git(credentials: Sequence[Credential], own: Mapping[str, str]) -> dict[str, str]:
    """Settings with which git signs in by itself. They follow any that the caller gave."""
    settings = []
    for each in credentials:
        is_a_token = list(each.variables.values()) == [TOKEN]
        if is_a_token and each.delivery == "proxy" and "authorization" in each.headers:
            (variable,) = each.variables
            helper = f'!f() {{ echo "password=${variable}"; }}; f'
            for host in each.hosts:
                key = f"credential.https://{host}"
                # Empty first, so that no helper of the user's is asked, or keeps the placeholder.
                settings += [(f"{key}.helper", ""), (f"{key}.helper", helper)]
                settings.append((f"{key}.username", each.user or "x-access-token"))
    count = own.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isascii() and count.isdigit() and len(count) < 6 else 0
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))} if settings else {}
    for number, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables
