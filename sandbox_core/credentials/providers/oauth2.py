"""An access token by the client credentials grant (RFC 6749, 4.4), revoked by RFC 7009."""

import base64
from urllib.parse import quote

from policies.credentials.oauth import OAuth2
from policies.credentials.tables import TOKEN
from sandbox_core.credentials.provider import Order, ProviderError, Secret
from sandbox_core.credentials.providers.http import ProviderResponse, seconds, send
from sandbox_core.credentials.providers.reading import read_secret, read_settings

_SERVER = "The authorization server"
_CLIENT = "client_id, client_secret and client_auth"
# For each error code of the two RFCs, and of RFC 8707, what to look at.
_CHECKS = {
    "invalid_client": _CLIENT,
    "invalid_grant": _CLIENT,
    "invalid_request": "scopes, audience and client_auth",
    "invalid_scope": "that the client may have each of `scopes`",
    "invalid_target": "audience",
    "access_denied": "that the client may have its scopes and audience",
    "unauthorized_client": "that the client may use the client credentials grant",
    "unsupported_grant_type": "that the server offers the client credentials grant",
    "unsupported_token_type": "that the server can revoke access tokens",
}


class OAuth2Provider:
    async def mint(self, order: Order) -> Secret:
        client = read_settings(order, OAuth2)
        form = {"grant_type": "client_credentials"}
        if client.scopes:
            form["scope"] = " ".join(client.scopes)
        if client.audience:
            form["audience"] = client.audience
        response = await _post(order, client, client.token_url, form)
        token = response.body.get("access_token")
        if not response.is_success or (not token and "error" in response.body):
            raise _refusal(response)
        if not token or not isinstance(token, str):
            raise response.lacks_secret(_SERVER)
        return Secret(
            fields={TOKEN: token},
            lifetime_s=seconds(response.body.get("expires_in")),
            lease=token if client.revocation_url else None,
        )

    async def revoke(self, order: Order, lease: str) -> None:
        client = read_settings(order, OAuth2)
        assert client.revocation_url is not None
        form = {"token": lease, "token_type_hint": "access_token"}
        response = await _post(order, client, client.revocation_url, form)
        # The RFC wants 200 for a token that is dead already, but some servers call it invalid.
        was_dead = response.status == 400 and response.body.get("error") == "invalid_token"
        if not response.is_success and not was_dead:
            raise _refusal(response)


async def _post(order: Order, client: OAuth2, url: str, form: dict[str, str]) -> ProviderResponse:
    secret = await read_secret(client.client_secret, "client_secret")
    if client.client_auth == "client_secret_post":
        form = {**form, "client_id": client.client_id, "client_secret": secret}
        return await send(order, "POST", url, {}, data=form)
    # RFC 6749, 2.3.1: unlike in plain Basic, each half is form-encoded first. A space is written
    # as %20, which servers that only percent-decode also read rightly.
    pair = ":".join(quote(half, safe="") for half in (client.client_id, secret))
    basic = f"Basic {base64.b64encode(pair.encode()).decode()}"
    return await send(order, "POST", url, {"Authorization": basic}, data=form)


def _refusal(response: ProviderResponse) -> ProviderError:
    check = _CHECKS.get(str(response.body.get("error")))
    return response.refusal(_SERVER, {response.status: check} if check else {401: _CLIENT}, _CHECKS)
