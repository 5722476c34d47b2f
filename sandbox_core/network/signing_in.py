"""What signing in, with a credential or to a mirror, changes in a request and in its answer."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from policies.network.presets import Source
from policies.network.route import DeniedError, Route, lacks_login
from policies.output import Mask
from sandbox_core.credentials.foreign_keys import KeyGuard, is_form
from sandbox_core.credentials.loans import Loans, Use, prepare
from sandbox_core.network.answers import Answer
from sandbox_core.network.http import Onward, ReadBody
from sandbox_core.network.http_heads import Head, Headers, values, without
from sandbox_core.network.ranges import RANGE_HEADERS
from sandbox_core.network.scrubbing import Scrubber

_WANTS_A_LOGIN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


async def sign_in(
    route: Route, source: Source | None, loans: Loans, use: Use, head: Head, read_body: ReadBody
) -> Onward:
    """`head` has the headers that are to go out. Raises DeniedError or OutageError."""
    steps: list[Callable[[Answer], Awaitable[Answer]]] = []
    if route.guards:  # A cookie can sign in as well as a key can.
        head = replace(head, headers=without(head.headers, [b"cookie"]))
        steps.append(partial(loans.registries.learn, route, head.ask))
    if loans.registries.is_exchange(route, head.ask, use.loan):
        unwanted = (b"accept-encoding", *RANGE_HEADERS)
        head = replace(head, headers=without(head.headers, unwanted))
        steps.append(partial(loans.registries.exchange, route, use.loan))
    headers, target = head.headers, head.target
    if source is not None:
        target = source.with_tokens(target.decode("ascii")).encode()
        if use == Use():
            headers = _with_login(headers, source)
        if source.withheld_login and not values(headers, b"authorization"):
            steps.append(partial(_explain_refusal, source))
    put_secret = await prepare(use, head, read_body)  # This may renew it, so the mask comes after.
    secrets, stand_ins = loans.secrets_for(route, use), source.stand_ins if source else {}
    scrub: Callable[[bytes], bytes] = bytes
    if secrets or stand_ins:
        mask = Mask(secrets, stand_ins)
        # AWS is never sent its secret key, and its clients ask for parts of packed objects.
        scrubber = Scrubber(mask, head, unpacks=not loans.is_only_for_aws(route, use))
        headers, scrub = scrubber.request_headers(headers), mask.whole
        steps.append(scrubber.answer)
    check_body = KeyGuard(route.guards).check_form if route.guards and is_form(headers) else None
    return Onward(None, target, put_secret(headers), check_body, steps, scrub)


def _with_login(headers: Headers, source: Source) -> Headers:
    if source.authorization is None:
        return headers
    if values(headers, b"authorization"):
        raise DeniedError(
            "the proxy signs in to this mirror itself", "Send no credentials of your own."
        )
    return [*headers, (b"Authorization", source.authorization.encode())]


async def _explain_refusal(source: Source, answer: Answer) -> Answer:
    if answer.status in _WANTS_A_LOGIN:
        raise lacks_login(source)
    return answer
