"""Each tenant's policy and authority from the coordinator. They replace the node's own."""

import logging
from pathlib import Path

from anyio import to_thread

from policies.toml_file import BadFileError
from sandbox_core.cluster.messages import TenantConfig
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.network.proxy import Proxy
from sandbox_core.system.files import replace_whole
from sandbox_core.tenants.policies import Policies
from sandbox_core.tenants.policy_file import PolicyFile

logger = logging.getLogger(__name__)


class ReceivedConfigs:
    def __init__(self, home: Home, policies: Policies, proxy: Proxy) -> None:
        self._home = home
        self._policies = policies
        self._proxy = proxy
        self._tenants: set[str] = set()
        self._refused: set[str] = set()
        policies.home_of = self._home_of
        proxy.authority_path = lambda tenant: self._home_of(tenant).authority(tenant)

    def _home_of(self, tenant: str) -> Home:
        return self._home.given if tenant in self._tenants else self._home

    async def load(self) -> None:
        directory = self._home.given.authority("any").parent
        self._tenants = await to_thread.run_sync(lambda: {p.stem for p in directory.glob("*.pem")})

    async def accept(self, tenant: str, config: TenantConfig) -> bool:
        """If it cannot, as on a full disk or in an older release, the tenant has no policy."""
        try:
            await self._put_in_force(tenant, config)
        except (OSError, BadFileError, FirecellError) as error:
            if tenant not in self._refused:
                logger.warning("Cannot use the policy that was given for %s: %s", tenant, error)
            self._refused.add(tenant)
            self._policies.withhold(tenant)
            return False
        self._refused.discard(tenant)
        return True

    async def _put_in_force(self, tenant: str, config: TenantConfig) -> None:
        is_new = await to_thread.run_sync(_store, self._home.given, tenant, config)
        self._tenants.add(tenant)
        if is_new:
            await self._proxy.reopen(tenant)
        self._policies.reopen(tenant)
        await self._policies.current(tenant)

    async def forget(self, tenant: str) -> None:
        self._tenants.discard(tenant)
        await to_thread.run_sync(self._home.given.authority(tenant).unlink, True)
        await to_thread.run_sync(PolicyFile(self._home.given, tenant).remove)


def _store(given: Home, tenant: str, config: TenantConfig) -> bool:
    """Whether the authority has changed."""
    file = PolicyFile(given, tenant)
    with file.replacing():  # The coordinator has judged the edit already.
        _put(file.path, config.policy)
    # Last, since `load` goes by the authority, and a missing policy means `standard`.
    return _put(given.authority(tenant), config.authority)


def _put(path: Path, content: bytes) -> bool:
    """Whether it has changed."""
    if path.exists() and path.read_bytes() == content:
        return False
    replace_whole(path, content)
    return True
