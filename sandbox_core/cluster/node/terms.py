"""The policy and the authority that the front has given for each tenant. They replace its own."""

from pathlib import Path

from anyio import to_thread

from sandbox_core.cluster.messages import TenantTerms
from sandbox_core.home import Home
from sandbox_core.machines.tenants import Policies
from sandbox_core.network.proxy import Proxy
from sandbox_core.system.files import replace_whole


class Terms:
    def __init__(self, home: Home, policies: Policies, proxy: Proxy) -> None:
        self._home = home
        self._policies = policies
        self._proxy = proxy
        self._tenants: set[str] = set()
        policies.path_of = lambda tenant: self._home_of(tenant).policy(tenant)
        proxy.authority_path = lambda tenant: self._home_of(tenant).authority(tenant)

    def _home_of(self, tenant: str) -> Home:
        return self._home.given if tenant in self._tenants else self._home

    async def load(self) -> None:
        directory = self._home.given.authority("any").parent
        self._tenants = await to_thread.run_sync(lambda: {p.stem for p in directory.glob("*.pem")})

    async def accept(self, tenant: str, terms: TenantTerms) -> None:
        given = self._home.given
        # In this order, since `load` goes by the authority, and a missing policy means `standard`.
        await to_thread.run_sync(_put, given.policy(tenant), terms.policy)
        is_new = await to_thread.run_sync(_put, given.authority(tenant), terms.authority)
        self._tenants.add(tenant)
        if is_new:
            await self._proxy.reopen(tenant)
        self._policies.reopen(tenant)
        await self._policies.if_any(tenant, hosted=False)

    async def forget(self, tenant: str) -> None:
        self._tenants.discard(tenant)
        for path in (self._home.given.authority(tenant), self._home.given.policy(tenant)):
            await to_thread.run_sync(path.unlink, True)


def _put(path: Path, content: bytes) -> bool:
    """Whether it has changed."""
    if path.exists() and path.read_bytes() == content:
        return False
    replace_whole(path, content)
    return True
