"""A secret that is kept on the host. It is read afresh for each job, so it can be rotated."""

from policies.credentials.providers import Static
from policies.credentials.tables import TOKEN
from sandbox_core.credentials.provider import Order, Secret
from sandbox_core.credentials.providers.reading import read_secret, read_settings


class StaticProvider:
    async def mint(self, order: Order) -> Secret:
        return Secret(fields={TOKEN: await read_secret(read_settings(order, Static), "secret")})

    async def revoke(self, order: Order, lease: str) -> None:
        """It gives no lease."""
