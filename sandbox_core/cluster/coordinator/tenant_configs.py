"""Each tenant's policy and authority, which the coordinator's home holds for all nodes."""

from pathlib import Path

from anyio import to_thread

from sandbox_core.cluster.messages import TenantConfig
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority
from sandbox_core.tenants.policies import Policies


class TenantConfigs:
    def __init__(self, home: Home, policies: Policies) -> None:
        self._home = home
        self._policies = policies
        # One is replaced only when it changes.
        self.latest: dict[str, TenantConfig] = {}

    async def current(self, tenant: str) -> TenantConfig | None:
        """None if it has had no usable policy. Each node then keeps what it was last given."""
        policy, _ = await self._policies.if_any(tenant, hosted=False)
        if policy is None or self._policies.latest(tenant) is None:
            return None
        source, config = self._policies.source(tenant), self.latest.get(tenant)
        if config is None:
            authority = await to_thread.run_sync(_read_authority, self._home.authority(tenant))
            self.latest.setdefault(tenant, TenantConfig(policy=source, authority=authority))
        elif config.policy != source:
            self.latest[tenant] = config.model_copy(update={"policy": source})
        return self.latest[tenant]

    async def forget(self, tenant: str) -> None:
        await to_thread.run_sync(self._home.authority(tenant).unlink, True)
        self.latest.pop(tenant, None)
        self._policies.forget(tenant)


def _read_authority(path: Path) -> bytes:
    Authority.open(path)
    return path.read_bytes()
