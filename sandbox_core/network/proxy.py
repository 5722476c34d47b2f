"""What the gateways of all machines share."""

import resource
import ssl
from dataclasses import replace

import anyio
from anyio import to_thread

from policies.network.tables import Upstream
from policies.policy import Policy
from sandbox_core.guest.agent.protocol import AUTHORITY_FILE
from sandbox_core.guest.client import GuestSetup
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority
from sandbox_core.network.host_settings import HostSettings, SettingsCache
from sandbox_core.network.uplink import Uplink

# Of its own, so that a guest which asks for certificates cannot take the threads of tool calls.
_THREADS = 2

_ByProtocol = dict[str | None, ssl.SSLContext]


class Proxy:
    def __init__(self, home: Home, settings: SettingsCache, uplink: Uplink) -> None:
        self.authority_path = home.authority
        self.settings = settings
        self.uplink = uplink
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._authorities: dict[str, Authority] = {}
        self._trust: dict[str, tuple[HostSettings, Upstream, _ByProtocol]] = {}
        self._making_trust = anyio.Lock(fast_acquire=True)
        # Each takes two descriptors, and half of those are left for the rest of the daemon.
        self.free_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4

    async def guest_setup(self, tenant: str) -> GuestSetup:
        authority, settings = await self._authority(tenant), await self.settings.ensure()
        return {AUTHORITY_FILE: authority.certificate_pem, **settings.guest_files}

    async def identity(self, tenant: str, host: str) -> ssl.SSLContext:
        """With which to act as `host`, toward a guest of `tenant`."""
        authority = await self._authority(tenant)
        return authority.cached_context(host) or await to_thread.run_sync(
            authority.context_for, host, limiter=self._threads
        )

    async def trust(
        self, tenant: str, policy: Policy, protocol: str | None = None
    ) -> ssl.SSLContext:
        """With which to verify servers, and offer them `protocol`."""
        async with self._making_trust:
            settings, known = self.settings.current, self._trust.get(tenant)
            if known is None or known[0] is not settings or known[1] is not policy.upstream:
                known = self._trust[tenant] = settings, policy.upstream, {}
            contexts = known[2]
            if protocol not in contexts:
                extra = [str(policy.upstream.ca_file)] if policy.upstream.ca_file else []
                make = replace(settings, ca_paths=(*settings.ca_paths, *extra)).trust
                contexts[protocol] = await to_thread.run_sync(make)
                if protocol is not None:
                    contexts[protocol].set_alpn_protocols([protocol])
            return contexts[protocol]

    async def forget(self, tenant: str) -> None:
        self._authorities.pop(tenant, None)
        self._trust.pop(tenant, None)
        await to_thread.run_sync(self.authority_path(tenant).unlink, True)

    async def reopen(self, tenant: str) -> None:
        """After its authority has been replaced."""
        path = self.authority_path(tenant)
        self._authorities[tenant] = await to_thread.run_sync(Authority.open, path)

    async def _authority(self, tenant: str) -> Authority:
        if tenant not in self._authorities:
            opened = await to_thread.run_sync(Authority.open, self.authority_path(tenant))
            self._authorities.setdefault(tenant, opened)
        return self._authorities[tenant]
