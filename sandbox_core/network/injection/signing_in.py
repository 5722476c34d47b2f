"""What signing in, with a credential or to a mirror, changes in a request and in its answer."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from policies.credentials.aws import AwsSts
from policies.network.presets import LOGIN_PLACEHOLDER, Source
from policies.network.route import DeniedError, EgressRoute, lacks_login
from policies.output import Mask
from sandbox_core.network.http import ReadBody, UpstreamRequest
from sandbox_core.network.injection import grpc, sigv4, websocket
from sandbox_core.network.injection.foreign_keys import KeyGuard, is_form
from sandbox_core.network.injection.leases import Leases, Use, prepare
from sandbox_core.network.injection.ranges import RANGE_HEADERS
from sandbox_core.network.injection.scrubbing import Scrubber
from sandbox_core.network.messages import (
    Body,
    Headers,
    RequestHead,
    UpstreamResponse,
    values,
    without,
)

_WANTS_A_LOGIN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


async def sign_in(
    route: EgressRoute,
    source: Source | None,
    leases: Leases,
    use: Use,
    head: RequestHead,
    read_body: ReadBody,
) -> UpstreamRequest:
    """`head` has the headers that are to go out. Raises DeniedError or OutageError."""
    steps: list[Callable[[UpstreamResponse], Awaitable[UpstreamResponse]]] = []
    if route.credentials:  # A cookie can sign in as well as a key can.
        head = replace(head, headers=without(head.headers, [b"cookie"]))
        steps.append(partial(leases.registries.learn, route, head.summary))
    if leases.registries.is_exchange(route, head.summary, use.lease):
        unwanted = (b"accept-encoding", *RANGE_HEADERS)
        head = replace(head, headers=without(head.headers, unwanted))
        steps.append(partial(leases.registries.exchange, route, use.lease))
    headers, target = head.headers, head.target
    if source is not None:
        target = source.with_tokens(target.decode("ascii")).encode()
        if values(headers, b"authorization") == [LOGIN_PLACEHOLDER.encode()]:
            headers = without(headers, [b"authorization"])
        if use == Use():
            headers = _with_login(headers, source)
        if source.withheld_login and not values(headers, b"authorization"):
            steps.append(partial(_explain_refusal, source))
    put_secret = await prepare(use, head, read_body)  # This may renew it, so the mask comes after.
    secrets, aliases = leases.secrets_for(route, use), source.aliases if source else {}
    scrub: Callable[[bytes], bytes] = bytes
    scrub_frames: Callable[[Body], Body] = aiter
    if secrets or aliases:
        mask = Mask(secrets, aliases)
        # AWS is never sent its secret key, and its clients ask for parts of gzip objects.
        scrubber = Scrubber(mask, head, decompresses=not leases.is_only_for_aws(route, use))
        headers = websocket.request_headers(grpc.request_headers(scrubber.request_headers(headers)))
        steps.append(partial(grpc.scrubbed, mask, scrubber.response))
        scrub, scrub_frames = mask.whole, partial(websocket.scrubbed, mask)
    # AWS goes by the signature alone, and its forms have fields such as `SessionToken`.
    is_signed = use.lease and isinstance(use.lease.credential, AwsSts) and sigv4.needs_body(head)
    has_form_to_check = route.credentials and is_form(headers) and not is_signed
    check_body = KeyGuard(route.credentials).check_form if has_form_to_check else None
    return UpstreamRequest(
        None, target, put_secret(headers), check_body, steps, scrub, scrub_frames
    )


def _with_login(headers: Headers, source: Source) -> Headers:
    if source.authorization is None:
        return headers
    if values(headers, b"authorization"):
        raise DeniedError(
            "the proxy signs in to this mirror itself", "Send no credentials of your own."
        )
    return [*headers, (b"Authorization", source.authorization.encode())]


async def _explain_refusal(source: Source, response: UpstreamResponse) -> UpstreamResponse:
    if response.status in _WANTS_A_LOGIN:
        raise lacks_login(source)
    return response
