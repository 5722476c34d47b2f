"""Leasing credentials to the jobs of one machine."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio
import anyio.lowlevel
from anyio import to_thread

from policies.credentials.tables import TOKEN, Credential, Delivery
from policies.limits import Refusal
from policies.logins import AGENT_OF_CREDENTIAL, Login
from sandbox_core.api import Caller
from sandbox_core.api.jobs import AnyCommand
from sandbox_core.api.streams import StartJob
from sandbox_core.concurrency.tasks import Background
from sandbox_core.credentials.issuer import Issued, SecretIssuer
from sandbox_core.credentials.journal import LeaseRecord
from sandbox_core.credentials.lasting import LastingLease, Placeholders
from sandbox_core.credentials.lease import Lease, wait_until_revoked
from sandbox_core.credentials.login_lease import LoginLease
from sandbox_core.credentials.logins import SavedLogins
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.errors import (
    credential_failed,
    invalid_argument,
    limit_reached,
    not_ready,
)
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine_network import MachineNetwork
from sandbox_core.store.tables import JobRow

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

    # Every one that it has had, which includes those of `lasting`.
    leases: list[Lease] = field(default_factory=list)
    lasting: list[LastingLease] = field(default_factory=list)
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
        return list(dict.fromkeys(lease.name for lease in self.leases if lease.was_used))

    def to_store(self) -> list[Placeholders]:
        return [each.placeholders for each in self.lasting]

    def _ordinary(self) -> list[Lease]:
        lasting = {each.placeholders.credential for each in self.lasting}
        return [lease for lease in self.leases if lease.name not in lasting]

    def end_after(self, timeout_s: float) -> None:
        """A lasting one ends by the host's count of the job's time, which a suspension stops."""
        for lease in self._ordinary():
            lease.end_within(timeout_s + _GRACE_S)

    def end(self) -> None:
        for lasting in self.lasting:
            lasting.end()
        for lease in self.leases:
            lease.end()

    def revoke(self, *, keep_lasting: bool) -> None:
        """End them while the job goes on, and say so in its result."""
        ending = self._ordinary() if keep_lasting else self.leases
        for each in (*ending, *(() if keep_lasting else self.lasting)):
            each.end()
        if ending and _REVOKED not in self.notes:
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
    _logins: SavedLogins
    _background: Background

    def __post_init__(self) -> None:
        self._copies = 0
        # Each secret that the guest has been given, with the id of its record.
        self._given: dict[str, str] = {}

    async def lease(self, request: AnyCommand, job: str, caller: Caller) -> JobCredentials:
        """All or none. The caller must `end` the result."""
        leased = JobCredentials()
        if not request.credentials:
            return leased
        wanted = await self._granted(request, caller)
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

    def resume(self, row: JobRow, given: Sequence[Placeholders]) -> JobCredentials:
        """For a job that was begun earlier or elsewhere. The caller must `end` the result."""
        leased = JobCredentials.of_earlier_job(row.delivery)
        if given:
            if row.delivery == "proxy":
                leased.notes.clear()
            for each in given:
                self._make_last(leased, each, row.name, row.timeout_s)
            self._network.gateway.review()
        return leased

    def guard_logins(self, given: Iterable[Placeholders]) -> None:
        for each in given:
            if each.login is not None:
                self._network.gateway.leases.guard(each.login)

    def _make_last(
        self,
        leased: JobCredentials,
        given: Placeholders,
        job: str,
        timeout_s: float,
        first: Lease | None = None,
    ) -> None:
        def new_lease(credential: Credential) -> Lease:
            wanted = self._record(given.credential, credential, job, timeout_s)
            return self._begin(leased, credential, wanted, given.variables)

        leased.lasting.append(LastingLease(given, new_lease, first))
        self._network.gateway.leases.add_lasting(leased.lasting[-1])

    async def _saved_login(self, agent: str) -> Login:
        saved = await to_thread.run_sync(self._logins.read, self._life.row.tenant, agent)
        if saved is None:
            raise credential_failed(
                f"No login is saved for {agent}, so the command did not run. Run "
                f"`firecell login {agent}`."
            )
        return saved.login

    async def _granted(self, request: AnyCommand, caller: Caller) -> dict[str, Credential]:
        policy = self._network.policy()
        offered = policy.credentials if policy else {}
        granted = dict(offered)
        for name in request.credentials:
            # A policy's own credential keeps its name, also if a login would have the same.
            if name in AGENT_OF_CREDENTIAL and name not in offered:
                caller.check_operator()
                granted[name] = await self._saved_login(AGENT_OF_CREDENTIAL[name])
        if unknown := [name for name in request.credentials if name not in granted]:
            raise Refusal(
                f"The policy grants no credential `{unknown[0]}`, so the command did not run. It "
                f"offers: {', '.join(offered) or 'none'}. Ask the operator to add it."
            )
        wanted = {name: granted[name] for name in request.credentials}
        taken = dict.fromkeys(request.env, "`env`")
        for name, credential in wanted.items():
            for variable in credential.variables:
                if variable in taken:
                    raise invalid_argument(
                        f"Both {taken[variable]} and `{name}` set {variable}. Leave one out."
                    )
                taken[variable] = f"`{name}`"
        return wanted

    def _record(self, name: str, credential: Credential, job: str, timeout_s: float) -> LeaseRecord:
        row = self._life.row
        return LeaseRecord(
            id="",
            provider=credential.provider,
            credential=name,
            settings=credential.settings(),
            tenant=row.tenant,
            machine=row.name,
            machine_id=row.id,
            job=job,
            timeout_s=timeout_s,
            in_guest=credential.delivery == "env",
        )

    def _begin(
        self,
        leased: JobCredentials,
        credential: Credential,
        first: Issued | LeaseRecord,
        variables: Mapping[str, str] | None = None,
    ) -> Lease:
        gateway = self._network.gateway
        on_end = gateway.review_connections
        if isinstance(credential, Login) and isinstance(first, LeaseRecord):
            lease: Lease = LoginLease(
                self._issuer, credential, first, on_end, variables, self._logins
            )
        else:
            lease = Lease(self._issuer, credential, first, on_end, variables)
        self._background.start_soon(lease.run)
        leased.leases.append(lease)
        gateway.leases.add(lease)
        return lease

    async def _mint(self, wanted: LeaseRecord, credential: Credential) -> Issued:
        if wanted.in_guest and len(self._issuer.in_guest(wanted.machine_id)) >= _MAX_LIVE_IN_GUEST:
            raise limit_reached(
                f"This machine holds {_MAX_LIVE_IN_GUEST} secrets that are not yet dead. Wait for "
                "some to expire, and do more in each command."
            )
        try:
            return await self._issuer.mint(wanted, credential.secret_fields)
        except ProviderError as error:
            raise credential_failed(
                f"The credential `{wanted.credential}` could not be had, so the command did not "
                f"run. {error}"
            ) from None

    async def _add(
        self,
        leased: JobCredentials,
        name: str,
        credential: Credential,
        request: AnyCommand,
        job: str,
    ) -> None:
        gateway = self._network.gateway
        wanted = self._record(name, credential, job, request.timeout_s)
        issued = None if isinstance(credential, Login) else await self._mint(wanted, credential)
        lease = self._begin(leased, credential, issued or wanted)
        if isinstance(request, StartJob) and request.lasting_credentials and not wanted.in_guest:
            self._make_last(leased, Placeholders.of(lease), job, request.timeout_s, lease)
        plain = {k: v for k, v in credential.plain_variables().items() if k not in request.env}
        leased.variables |= plain | lease.variables
        if issued and wanted.in_guest:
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
        is_a_token = list(each.variables.values()) == [TOKEN] and not isinstance(each, Login)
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
