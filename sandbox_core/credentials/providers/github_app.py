"""An installation token of a GitHub App.

https://docs.github.com/en/rest/apps/apps#create-an-installation-access-token-for-an-app
"""

import json
import time

import anyio
import jwt.api_jws
from anyio import to_thread
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from policies.credentials.github import GitHubApp
from policies.credentials.tables import TOKEN
from sandbox_core.credentials.provider import Order, ProviderError, Secret
from sandbox_core.credentials.providers.http import ProviderResponse, send
from sandbox_core.credentials.providers.reading import read_secret, read_settings

_TOKEN_LIFETIME_S = 3600
# GitHub refuses a JWT from the future, or with over ten minutes left, by its own clock.
_JWT_BACKDATED_S = 60
_JWT_LIFETIME_S = 300
# A new token takes some seconds to reach all of GitHub's servers, and gets a 401 until it has.
# This fits within the time that a provider's call has.
REPLICATION_S = 15
_RETRY_S = 0.5

_CHECKS = {
    401: "app_id, private_key and this host's clock",
    403: "whether the installation is suspended or over its rate limit",
    404: "installation_id and api_url",
    422: "that the installation has each of `repositories` and `permissions`",
}


class GitHubAppProvider:
    async def mint(self, order: Order) -> Secret:
        app = read_settings(order, GitHubApp)
        pem = await read_secret(app.private_key, "private_key")
        response = await send(
            order,
            "POST",
            f"{app.api_url}/app/installations/{app.installation_id}/access_tokens",
            _headers(await to_thread.run_sync(_jwt, app.app_id, pem)),
            json={"repositories": app.repositories, "permissions": app.permissions},
        )
        if not response.is_success:
            raise response.refusal("GitHub", _CHECKS)
        token = response.body.get("token")
        if not token or not isinstance(token, str):
            raise response.lacks_secret("GitHub")
        minted_at, url = time.time(), f"{app.api_url}/installation/repositories?per_page=1"
        if (await _send_as(token, minted_at, order, "GET", url)).status == 401:
            # Nobody has been given it, so it can be left to expire.
            raise ProviderError(
                f"GitHub did not accept its own new token within {REPLICATION_S} s. Try again."
            )
        # Never by this host's clock: a token wrongly taken for expired would not be revoked.
        expires_at = response.body.get("expires_at") if "Date" in response.headers else None
        lifetime_s = response.seconds_until(expires_at) or _TOKEN_LIFETIME_S
        return Secret(fields={TOKEN: token}, lifetime_s=lifetime_s, lease=f"{token} {minted_at}")

    async def revoke(self, order: Order, lease: str) -> None:
        token, _, minted_at = lease.partition(" ")
        url = f"{read_settings(order, GitHubApp).api_url}/installation/token"
        response = await _send_as(token, float(minted_at or 0), order, "DELETE", url)
        # The token authenticates its own revocation, so one that is still refused is dead.
        if not response.is_success and response.status != 401:
            raise response.refusal("GitHub", {})


async def _send_as(
    token: str, minted_at: float, order: Order, method: str, url: str
) -> ProviderResponse:
    """A 401 is returned only once the token is too old for that to mean "not yet"."""
    while True:
        is_new = time.time() < minted_at + REPLICATION_S
        response = await send(order, method, url, _headers(token))
        if response.status != 401 or not is_new:
            return response
        await anyio.sleep(_RETRY_S)


def _headers(bearer: str) -> dict[str, str]:
    return {"Accept": "application/vnd.github+json", "Authorization": f"Bearer {bearer}"}


def _jwt(app_id: str, pem: str) -> str:
    """Blocks: loading an RSA key checks its primes."""
    try:
        # A key in a variable often has its line breaks spelt out.
        key = load_pem_private_key(pem.replace("\\n", "\n").encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise ProviderError(
            "Its private_key is not an RSA key in PEM with no passphrase. "
            "Have the operator give the file that GitHub generated."
        )
    now = int(time.time())
    claims = {
        "iat": now - _JWT_BACKDATED_S,
        "exp": now + _JWT_LIFETIME_S,
        "iss": int(app_id) if app_id.isdecimal() else app_id,
    }
    # Not `jwt.encode`, which refuses the number that an App ID is sent as.
    return jwt.api_jws.encode(json.dumps(claims).encode(), key, "RS256")
