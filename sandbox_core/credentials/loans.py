"""The loans of one machine, and what they make of each of its requests."""

from collections.abc import Callable
from dataclasses import dataclass

from policies.credentials.aws import AwsSts
from policies.network.route import DeniedError, Route
from policies.policy import Policy
from sandbox_core.credentials import sigv4, swapping
from sandbox_core.credentials.foreign_keys import KeyGuard
from sandbox_core.credentials.loan import Loan
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.credentials.registries import Registries, Token
from sandbox_core.network.http import OutageError, ReadBody
from sandbox_core.network.http_heads import Head, Headers, without

_AGAIN = "Name the credential in `credentials` of the exec that needs it, and use its variable."


@dataclass(frozen=True)
class Use:
    """What the placeholders in one request stand for."""

    loan: Loan | None = None
    # A registry's, which goes out instead of the loan's own secret.
    token: Token | None = None


class Loans:
    def __init__(self) -> None:
        self._live: list[Loan] = []
        self.registries = Registries()

    def live(self) -> list[Loan]:
        self._live = [loan for loan in self._live if loan.is_live]
        return self._live

    def add(self, loan: Loan) -> None:
        self._live = [*self.live(), loan]

    def end_all(self) -> None:
        for loan in self.live():
            loan.end()

    def follow(self, policy: Policy | None) -> None:
        """A credential that the operator has changed or taken away is no longer lent."""
        for loan in self.live():
            if policy is None or policy.credentials.get(loan.name) != loan.credential:
                loan.end()

    def use_of(self, route: Route, head: Head) -> Use:
        """Raises DeniedError unless the request may have all that it asks for."""
        uses = {
            self._find(route, head, placeholder, header)
            for placeholder, header in swapping.placeholders_in(head.target, head.headers)
        }
        if len(uses) > 1:
            raise DeniedError("a request can carry only one credential", "Send one.")
        if route.guards:
            KeyGuard(route.guards).check_head(head.ask, head.headers)
        if route.guards and head.ask.websocket:
            raise DeniedError("a credential's host takes no WebSocket", "Use plain requests.")
        return uses.pop() if uses else Use()

    def secrets_for(self, route: Route, use: Use) -> set[str]:
        """Also for a request that has no placeholder: it could ask what an earlier one sent."""
        bought = {use.token.value} if use.token and use.loan else set()
        return bought.union(*(each.secrets() for each in self._guarding(route)))

    def is_only_for_aws(self, route: Route, use: Use) -> bool:
        loans = [use.loan] if use.loan else self._guarding(route)
        return bool(loans) and all(isinstance(each.credential, AwsSts) for each in loans)

    def _guarding(self, route: Route) -> list[Loan]:
        return [each for each in self.live() if each.credential in route.guards]

    def _find(self, route: Route, head: Head, placeholder: bytes, header: str | None) -> Use:
        token = self.registries.tokens.get(placeholder)
        if token is not None:
            if header != "authorization" or not any(each in route.guards for each in token.guards):
                raise DeniedError(
                    "a registry's token goes only to that registry", "Send it in Authorization."
                )
            if token.loan is None:
                return Use(token=token)
        for loan in self.live():
            if placeholder in loan.placeholders or (token and token.loan is loan):
                self._check(route, head, loan, header)
                return Use(loan, token)
        raise DeniedError("its placeholder is dead, or is another machine's", _AGAIN)

    def _check(self, route: Route, head: Head, loan: Loan, header: str | None) -> None:
        credential, ask, whose = loan.credential, head.ask, f"the credential `{loan.name}`"
        if not credential.guards(route.host, route.port):
            raise DeniedError(
                f"{whose} is not for this host", f"Use it only with {', '.join(credential.hosts)}."
            )
        if not ask.tls:
            raise DeniedError(f"{whose} is sent only over TLS", "Use https://.")
        if header not in credential.headers:
            raise DeniedError(
                f"{whose} goes only in {', '.join(credential.headers)}", "Send it in that header."
            )
        if ask.overrides:
            raise DeniedError(
                f"{whose} goes with no header that overrides the method or path", "Leave it out."
            )
        if not credential.admits(ask.method, ask.path):
            raise DeniedError(
                f"{whose} is limited to other methods or paths",
                "See `credentials` in list_machines, or ask the operator.",
            )
        if credential.mints(ask.method, ask.path):
            raise DeniedError(f"{whose} may not be traded for another", "Use it directly.")


async def prepare(use: Use, head: Head, read_body: ReadBody) -> Callable[[Headers], Headers]:
    """What puts the secret in a request's headers. That comes last, since it may sign them.

    Both raise DeniedError or OutageError.
    """
    if (token := use.token) is not None:
        return lambda headers: _swapped(headers, ("authorization",), lambda _: token.value)
    if (loan := use.loan) is None:
        return list
    credential = loan.credential
    body = await read_body() if isinstance(credential, AwsSts) and sigv4.needs_body(head) else None
    try:
        fields = await loan.fields()
    except ProviderError as error:
        why = str(error).rstrip(".")
        raise OutageError(f"the credential `{loan.name}` could not be renewed: {why}") from None

    def put(headers: Headers) -> Headers:
        if not isinstance(credential, AwsSts):
            return _swapped(headers, credential.headers, lambda p: fields[loan.placeholders[p]])
        if body is not None:  # The guest has been told to go on already.
            headers = without(headers, [b"expect"])
        return sigv4.sign_again(head, headers, body, fields)

    return put


def _swapped(
    headers: Headers, names: tuple[str, ...], secret_for: Callable[[bytes], str]
) -> Headers:
    return [
        (name, swapping.swap(value, lambda found: secret_for(found).encode()))
        if name.lower().decode("ascii") in names
        else (name, value)
        for name, value in headers
    ]
