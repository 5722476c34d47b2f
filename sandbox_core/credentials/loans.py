"""The loans of one machine, and what they make of each of its requests."""

from policies.credentials.aws import AwsSts
from policies.network.route import DeniedError, Route
from policies.policy import Policy
from sandbox_core.credentials import sigv4, swapping
from sandbox_core.credentials.loan import Loan
from sandbox_core.credentials.provider import ProviderError
from sandbox_core.network.http import OutageError, ReadBody
from sandbox_core.network.http_heads import Head, Headers, without
from sandbox_core.network.scrubbing import Scrubber

_AGAIN = "Name the credential in `credentials` of the exec that needs it, and use its variable."


class Loans:
    def __init__(self) -> None:
        self._live: list[Loan] = []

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

    def loan_for(self, route: Route, head: Head) -> Loan | None:
        """The one that the request may use, if it asks to. Raises DeniedError."""
        loans = {
            self._check(route, head, placeholder, header)
            for placeholder, header in swapping.placeholders_in(head.target, head.headers)
        }
        if len(loans) > 1:
            raise DeniedError("a request can carry only one credential", "Send one.")
        if route.guards and swapping.brings_a_key(head.ask.query, head.headers, route.guards):
            raise DeniedError(
                "a credential's host takes no key that the machine brings",
                f"{_AGAIN} Send it alone, after one word such as Bearer, or in Basic auth with the "
                "user `token` or the credential's `user`.",
            )
        if route.guards and head.ask.websocket:
            raise DeniedError("a credential's host takes no WebSocket", "Use plain requests.")
        return loans.pop() if loans else None

    def scrubber_for(self, route: Route, used: Loan | None) -> Scrubber | None:
        """Also for a request that has no placeholder: it could ask what an earlier one sent."""
        loans = [each for each in self.live() if each.credential in route.guards]
        if not loans:
            return None
        # AWS is never sent its secret key, and an object that was stored packed must stay so.
        unpacks = not all(
            isinstance(each.credential, AwsSts) for each in ([used] if used else loans)
        )
        return Scrubber(frozenset().union(*(each.secrets() for each in loans)), unpacks=unpacks)

    def _check(self, route: Route, head: Head, placeholder: bytes, header: str | None) -> Loan:
        loan = next((each for each in self.live() if placeholder in each.placeholders), None)
        if loan is None:
            raise DeniedError("its placeholder is dead, or is another machine's", _AGAIN)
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
        return loan


async def carry(loan: Loan, head: Head, headers: Headers, read_body: ReadBody) -> Headers:
    """`headers` with the secret in them. Raises DeniedError or OutageError."""
    credential = loan.credential
    body = await read_body() if isinstance(credential, AwsSts) and sigv4.needs_body(head) else None
    try:
        fields = await loan.fields()
    except ProviderError as error:
        why = str(error).rstrip(".")
        raise OutageError(f"the credential `{loan.name}` could not be renewed: {why}") from None
    if isinstance(credential, AwsSts):
        if body is not None:  # The guest has been told to go on already.
            headers = without(headers, [b"expect"])
        return sigv4.sign_again(head, headers, body, fields)
    return [
        (name, swapping.swap(value, lambda found: fields[loan.placeholders[found]].encode()))
        if name.lower().decode("ascii") in credential.headers
        else (name, value)
        for name, value in headers
    ]
