"""A secret from Vault, whose lease is revoked afterwards.

https://developer.hashicorp.com/vault/api-docs/system/leases
"""

import re
from typing import Any
from urllib.parse import quote

from policies.credentials.tables import TOKEN
from policies.credentials.vault import Vault
from sandbox_core.credentials.provider import Order, ProviderError, Secret
from sandbox_core.credentials.providers.http import ProviderResponse, seconds, send
from sandbox_core.credentials.providers.reading import read_secret, read_settings

# A Vault token has no lease ID. It is revoked by its accessor, which is kept behind this.
_ACCESSOR = "accessor:"

_SEALED = "whether Vault is sealed"
_CHECKS = {
    400: "path, parameters, and the role in Vault",
    403: "that its token is live, and that the token's policy allows the path",
    404: "path and namespace. A path in KV version 2 has data/ after its mount",
    405: "path, and whether it takes a write, which `parameters` makes it",
    503: _SEALED,
}


class VaultProvider:
    async def mint(self, order: Order) -> Secret:
        vault = read_settings(order, Vault)
        response = await _send(order, vault, vault.path, vault.parameters)
        if not response.is_success:
            raise response.refusal("Vault", _CHECKS)
        auth, lease = response.body.get("auth"), response.body.get("lease_id")
        if isinstance(auth, dict) and auth.get("client_token"):
            return Secret(
                fields={TOKEN: auth["client_token"]},
                lifetime_s=seconds(auth.get("lease_duration")),
                lease=f"{_ACCESSOR}{auth['accessor']}" if auth.get("accessor") else None,
            )
        fields = _fields(response.body.get("data"))
        if lease:
            # Also with no fields, so that the issuer has the lease to revoke.
            lifetime_s = seconds(response.body.get("lease_duration"))
            return Secret(fields=fields, lifetime_s=lifetime_s, lease=str(lease))
        if not fields:
            raise response.lacks_secret("Vault")
        # KV version 1 gives a lease_duration too, but only as a hint of when to read again.
        return Secret(fields=fields)

    async def revoke(self, order: Order, lease: str) -> None:
        body: dict[str, Any]
        if lease.startswith(_ACCESSOR):
            path, body = "auth/token/revoke-accessor", {"accessor": lease.removeprefix(_ACCESSOR)}
        else:
            path, body = "sys/leases/revoke", {"lease_id": lease, "sync": True}
        # Vault reports success also for a lease or an accessor that it no longer has.
        response = await _send(order, read_settings(order, Vault), path, body)
        if not response.is_success:
            checks = {403: f"that its token is live, and may update {path}", 503: _SEALED}
            raise response.refusal("Vault", checks)


async def _send(
    order: Order, vault: Vault, path: str, body: dict[str, Any] | None
) -> ProviderResponse:
    token = (await read_secret(vault.token, "token")).strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise ProviderError("Its token is not one word of ASCII. Have the operator check it.")
    # A Vault Agent or Proxy can be set to demand X-Vault-Request.
    headers = {"X-Vault-Token": token, "X-Vault-Request": "true"}
    if vault.namespace:
        headers["X-Vault-Namespace"] = vault.namespace
    url = f"{vault.url}/v1/{quote(path)}"
    return await send(order, "GET" if body is None else "POST", url, headers, json=body)


def _fields(data: object) -> dict[str, str]:
    if isinstance(data, dict) and data.keys() == {"data", "metadata"}:
        # KV version 2 wraps the secret.
        data = data["data"] if isinstance(data["metadata"], dict) else data
    if not isinstance(data, dict):
        return {}
    fields = {name: str(value) for name, value in data.items() if type(value) in (str, int)}
    return {**fields, TOKEN: next(iter(fields.values()))} if len(fields) == 1 else fields
