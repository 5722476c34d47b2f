"""The leases of one machine, and what they make of each of its requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import anyio

from policies.credentials.aws import AwsSts
from policies.logins import Login
from policies.network.route import DeniedError, EgressRoute
from policies.policy import Policy
from sandbox_core.credentials.lasting import LastingLease
from sandbox_core.credentials.lease import Lease
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.network.http import OutageError, ReadBody
from sandbox_core.network.injection import placeholders, sigv4
from sandbox_core.network.injection.foreign_keys import KeyGuard
from sandbox_core.network.injection.registries import Registries, RegistryToken
from sandbox_core.network.messages import Headers, RequestHead, without

_AGAIN = "Name the credential in `credentials` of the exec that needs it, and use its variable."


@dataclass(frozen=True)
class Use:
    """What the placeholders in one request stand for."""

    lease: Lease | None = None
    # A registry's, which goes out instead of the lease's own secret.
    token: RegistryToken | None = None


class Leases:
    def __init__(self) -> None:
        self._live: list[Lease] = []
        self._lasting: list[LastingLease] = []
        # Kept when their leases end, or a guest could end its job to be rid of the guard on keys.
        self._logins: list[Login] = []
        self._catching_up: list[anyio.Event] = []
        self.registries = Registries()

    def live(self) -> list[Lease]:
        self._live = [lease for lease in self._live if lease.is_live]
        return self._live

    def add(self, lease: Lease) -> None:
        self._live = [*self.live(), lease]
        if isinstance(lease.credential, Login):
            self.guard(lease.credential)

    def add_lasting(self, lasting: LastingLease) -> None:
        self._lasting = [*(each for each in self._lasting if each.is_live), lasting]

    def guard(self, login: Login) -> None:
        """From now on its hosts are a credential's hosts, for this machine."""
        if login not in self._logins:
            self._logins.append(login)

    def with_logins(self, route: EgressRoute) -> EgressRoute:
        logins = [each for each in self._logins if each.is_for(route.host, route.port)]
        return replace(route, credentials=(*route.credentials, *logins)) if logins else route

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """A guest that begins in the block is served after it, when its leases are known again.

        An agent would take a refusal of its placeholder for a bad key, and give up.
        """
        self._catching_up.append(done := anyio.Event())
        try:
            yield
        finally:
            self._catching_up.remove(done)
            done.set()

    async def wait_until_caught_up(self) -> None:
        while self._catching_up:
            await self._catching_up[0].wait()

    def ordinary(self) -> list[Lease]:
        lasting = [each.lease for each in self._lasting]
        return [lease for lease in self.live() if lease not in lasting]

    def end_all(self) -> None:
        for lasting in self._lasting:
            lasting.end()
        for lease in self.live():
            lease.end()

    def follow(self, policy: Policy | None) -> None:
        """A credential that the operator has changed or taken away ends its leases."""
        for lasting in self._lasting:
            lasting.follow(policy)
        for lease in self.live():
            if policy is None or (
                not isinstance(lease.credential, Login)
                and policy.credentials.get(lease.name) != lease.credential
            ):
                lease.end()

    def use_of(self, route: EgressRoute, head: RequestHead) -> Use:
        """Raises DeniedError unless the request may have all that it asks for."""
        uses = {
            self._find(route, head, placeholder, header)
            for placeholder, header in placeholders.placeholders_in(head.target, head.headers)
        }
        if len(uses) > 1:
            raise DeniedError("a request can carry only one credential", "Send one.")
        if route.credentials:
            KeyGuard(route.credentials).check_head(head.summary, head.headers)
        return uses.pop() if uses else Use()

    def secrets_for(self, route: EgressRoute, use: Use) -> set[str]:
        """Also for a request that has no placeholder: it could ask what an earlier one sent."""
        bought = {use.token.value} if use.token and use.lease else set()
        return bought.union(*(each.secrets() for each in self._for_route(route)))

    def is_only_for_aws(self, route: EgressRoute, use: Use) -> bool:
        leases = [use.lease] if use.lease else self._for_route(route)
        return bool(leases) and all(isinstance(each.credential, AwsSts) for each in leases)

    def _for_route(self, route: EgressRoute) -> list[Lease]:
        return [each for each in self.live() if each.credential in route.credentials]

    def _find(
        self, route: EgressRoute, head: RequestHead, placeholder: bytes, header: str | None
    ) -> Use:
        token = self.registries.tokens.get(placeholder)
        if token is not None:
            is_its_registry = any(each in route.credentials for each in token.credentials)
            if header != "authorization" or not is_its_registry:
                raise DeniedError(
                    "a registry's token goes only to that registry", "Send it in Authorization."
                )
            if token.lease is None:
                return Use(token=token)
        for lease in self.live():
            if placeholder in lease.placeholders or (token and token.lease is lease):
                self._check(route, head, lease, header)
                return Use(lease, token)
        raise DeniedError("its placeholder is dead, or is another machine's", _AGAIN)

    def _check(
        self, route: EgressRoute, head: RequestHead, lease: Lease, header: str | None
    ) -> None:
        credential, summary = lease.credential, head.summary
        whose = f"the credential `{lease.name}`"
        if not credential.is_for(route.host, route.port):
            raise DeniedError(
                f"{whose} is not for this host", f"Use it only with {', '.join(credential.hosts)}."
            )
        if not summary.tls:
            raise DeniedError(f"{whose} is sent only over TLS", "Use https://.")
        if header not in credential.headers:
            raise DeniedError(
                f"{whose} goes only in {', '.join(credential.headers)}", "Send it in that header."
            )
        if summary.overrides:
            raise DeniedError(
                f"{whose} goes with no header that overrides the method or path", "Leave it out."
            )
        if not credential.admits(summary.method, summary.path):
            if isinstance(credential, Login):
                raise DeniedError(
                    f"{whose} is only for calls to the model",
                    "For more, ask the operator for a credential in the policy.",
                )
            raise DeniedError(
                f"{whose} is limited to other methods or paths",
                "See `credentials` in list_machines, or ask the operator.",
            )
        # Its handshake is a GET, and what follows can do anything.
        is_granted = any(r.websocket and r.admits("GET", summary.path) for r in route.rules)
        if summary.websocket and credential.methods is not None and not is_granted:
            raise DeniedError(
                f"{whose} is limited to some methods, which a WebSocket would get round",
                "Ask the operator for a rule with websocket = true.",
            )
        if credential.mints(summary.method, summary.path):
            raise DeniedError(f"{whose} may not be traded for another", "Use it directly.")


async def prepare(use: Use, head: RequestHead, read_body: ReadBody) -> Callable[[Headers], Headers]:
    """What puts the secret in a request's headers. That comes last, since it may sign them.

    Both raise DeniedError or OutageError.
    """
    if (token := use.token) is not None:
        return lambda headers: _swapped(headers, ("authorization",), lambda _: token.value)
    if (lease := use.lease) is None:
        return list
    credential = lease.credential
    body = await read_body() if isinstance(credential, AwsSts) and sigv4.needs_body(head) else None
    try:
        fields = await lease.fields()
    except ProviderError as error:
        why = str(error).rstrip(".")
        raise OutageError(f"the credential `{lease.name}` could not be renewed: {why}") from None

    def put(headers: Headers) -> Headers:
        if not isinstance(credential, AwsSts):
            return _swapped(headers, credential.headers, lambda p: fields[lease.placeholders[p]])
        if body is not None:  # The guest has been told to go on already.
            headers = without(headers, [b"expect"])
        return sigv4.sign_again(head, headers, body, fields)

    return put


def _swapped(
    headers: Headers, names: tuple[str, ...], secret_for: Callable[[bytes], str]
) -> Headers:
    return [
        (name, placeholders.swap(value, lambda found: secret_for(found).encode()))
        if name.lower().decode("ascii") in names
        else (name, value)
        for name, value in headers
    ]
