"""Lending credentials to the jobs of one machine."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio
import anyio.lowlevel

from policies.credentials.tables import TOKEN, Credential, Delivery
from policies.limits import Refusal
from sandbox_core.api.jobs import Exec
from sandbox_core.credentials.issuer import Issuer
from sandbox_core.credentials.journal import Record
from sandbox_core.credentials.loan import Loan, settled
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError
from sandbox_core.machines.link import Link
from sandbox_core.machines.services import Services

# For the time that the job takes to start, and so to begin its own timeout.
_GRACE_S = 5
_MAX_LIVE_IN_GUEST = 128
_MAX_DEAD_TO_REDACT = 32


@dataclass
class Lent:
    """All that one job has been lent."""

    loans: list[Loan] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    notes: list[str] = field(default_factory=list)

    @property
    def delivery(self) -> Delivery | None:
        """`env` if the guest has any secret itself."""
        return min((loan.credential.delivery for loan in self.loans), default=None)

    def used(self) -> list[str]:
        return [loan.name for loan in self.loans if loan.was_used]

    def secret_variables(self) -> list[str]:
        return [name for loan in self.loans for name in loan.variables]

    def begin(self, timeout_s: float) -> None:
        for loan in self.loans:
            loan.end_within(timeout_s + scaled(_GRACE_S))

    def end(self) -> None:
        for loan in self.loans:
            loan.end()

    async def settle(self) -> None:
        """End, and give a secret in the guest a moment to die, so that a fork can follow."""
        self.end()
        if self.delivery == "env":
            await settled(self.loans)


class Lending:
    def __init__(self, services: Services, issuer: Issuer, link: Link) -> None:
        self._services = services
        self._issuer = issuer
        self._link = link
        self._copies = 0
        # Each secret that the guest has been given, with the id of its record.
        self._given: dict[str, str] = {}

    async def lend(self, request: Exec, job: str) -> Lent:
        """All or none. The caller must `end` the result."""
        wanted, lent = self._granted(request), Lent()
        try:
            for name, credential in wanted.items():
                await self._lend(lent, name, credential, request, job)
                await anyio.lowlevel.checkpoint_if_cancelled()
            if lent.delivery == "env" and self._copies:
                raise FirecellError(
                    "not_ready", "This machine is being forked or saved. Call again afterwards."
                )
        except BaseException:
            lent.end()
            raise
        self._link.gateway.review()  # The policy may have changed meanwhile.
        lent.variables |= _for_git(list(wanted.values()), request.env)
        return lent

    def _granted(self, request: Exec) -> dict[str, Credential]:
        policy = self._link.policy()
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
                    raise FirecellError(
                        "invalid_argument",
                        f"Both {taken[variable]} and `{name}` set {variable}. Leave one out.",
                    )
                taken[variable] = f"`{name}`"
        return wanted

    async def _lend(
        self, lent: Lent, name: str, credential: Credential, request: Exec, job: str
    ) -> None:
        link = self._link
        wanted = Record(
            id="",
            provider=credential.provider,
            credential=name,
            settings=credential.settings(),
            tenant=link.tenant,
            machine=link.name,
            machine_id=link.machine.row.id,
            job=job,
            timeout_s=request.timeout_s,
            in_guest=credential.delivery == "env",
        )
        if wanted.in_guest and len(self._issuer.in_guest(wanted.machine_id)) >= _MAX_LIVE_IN_GUEST:
            raise FirecellError(
                "limit_reached",
                f"This machine holds {_MAX_LIVE_IN_GUEST} secrets that are not yet dead. Wait for "
                "some to expire, and do more in each command.",
            )
        try:
            issued = await self._issuer.mint(wanted, credential.secret_fields)
        except ProviderError as error:
            raise FirecellError(
                "credential_failed",
                f"The credential `{name}` could not be had, so the command did not run. {error}",
            ) from None
        loan = Loan(self._issuer, credential, issued, link.gateway.review_connections)
        self._services.start_soon(loan.see_out)
        lent.loans.append(loan)
        link.gateway.loans.add(loan)
        plain = {k: v for k, v in credential.plain_variables().items() if k not in request.env}
        lent.variables |= plain | loan.variables
        if wanted.in_guest:
            self._redact(dict.fromkeys(loan.secrets(), issued.record.id))
        # Few commands need all of its hosts, and one that misses any gets a denial for it.
        if credential.hosts and not any(map(link.gateway.may_reach, credential.hosts)):
            lent.notes.append(
                f"The credential `{name}` is for {', '.join(credential.hosts)}, which this machine "
                "may not reach. A credential opens no egress: call set_egress."
            )

    def _redact(self, given: dict[str, str]) -> None:
        machine = self._link.machine
        live = {record.id for record in self._issuer.in_guest(machine.row.id)}
        self._given |= given
        dead = [secret for secret, record in self._given.items() if record not in live]
        for secret in dead[:-_MAX_DEAD_TO_REDACT]:
            del self._given[secret]
        machine.secrets = list(self._given)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """For a fork, checkpoint or snapshot, which would copy whatever the guest holds."""
        for record in self._issuer.in_guest(self._link.machine.row.id):
            until = "it has been revoked, which follows the end of that job"
            if record.lease is None and record.expires_at is not None:
                until = f"it expires, in {record.expires_at - time.time():.0f} s"
            raise FirecellError(
                "not_ready",
                f"This machine's memory holds the secret of `{record.credential}`, from "
                f"`{record.job}`. It cannot be forked or saved until {until}.",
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
