"""The egress proxy with no guest, beside a direct connection."""

import socket
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, cast

import anyio
from anyio import to_process

from benchmarks import origin
from benchmarks.measuring import Measure, Rig, compare
from benchmarks.origin import HOST
from benchmarks.world import MIB, SCHEMES, allow_origin, make_keys, open_origin
from policies.names import LOCAL_TENANT
from policies.network.permissions import NetworkPermissions
from policies.policy import Policy
from sandbox_core.engines.listeners import Listeners
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority
from sandbox_core.network.gateway import Gateway, Peer
from sandbox_core.network.host_settings import HostSettings, SettingsCache
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.uplink import Uplink
from sandbox_core.tenants.policy_file import load_policy

_HOST_DOWNLOAD_MIB = 256
_REQUESTS = 50


class _Owner:
    tenant = LOCAL_TENANT
    name = "bench"
    has_expired = False
    permissions = NetworkPermissions(allow=(HOST,))

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def policy(self) -> Policy:
        return self._policy

    def peers(self) -> Mapping[str, Peer]:
        return {}

    def on_traffic(self) -> None:
        pass


class _Caught(socket.socket):
    dialled: tuple[str, int]

    def getsockname(self) -> Any:
        return self.dialled


class _Loopback:
    """In place of a machine's listeners: each connection counts as one to `dialled`."""

    def __init__(self, listener: socket.socket, dialled: tuple[str, int]) -> None:
        self._listener = listener
        self._dialled = dialled

    async def accept(self) -> socket.socket:
        await anyio.wait_readable(self._listener)
        caught = _Caught(fileno=self._listener.accept()[0].detach())
        caught.dialled = self._dialled
        return caught

    async def receive_query(self) -> None:
        await anyio.sleep_forever()


async def _no_settings() -> HostSettings:
    return HostSettings()


async def proxy_alone(rig: Rig) -> None:
    (keys, certificate), home = make_keys(rig), Home(rig.workspace / "proxy")
    home.create()
    own_certificate = home.path / "proxy.crt"
    own_certificate.write_text(Authority.open(home.authority(LOCAL_TENANT)).certificate_pem)
    async with AsyncExitStack() as stack:
        ports = await stack.enter_async_context(open_origin(keys))
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in SCHEMES]
        tasks = await stack.enter_async_context(anyio.create_task_group())
        allow_origin(home, ports, certificate)
        proxy = Proxy(home, SettingsCache(_no_settings, lambda _: None), Uplink())
        await proxy.settings.ensure()
        gateway = Gateway(proxy, _Owner(load_policy(home.policy(LOCAL_TENANT)).policy), 0)
        for (scheme, port), listener in zip(SCHEMES.items(), listeners, strict=True):
            dialled = str(gateway.fake_ips.address(HOST)), port
            tasks.start_soon(gateway.serve, cast(Listeners, _Loopback(listener, dialled)))
            ways = {
                "direct": (ports[scheme], certificate),
                "through the proxy": (listener.getsockname()[1], own_certificate),
            }
            for title, work in {
                f"{_HOST_DOWNLOAD_MIB} MiB": (_HOST_DOWNLOAD_MIB * MIB, 1, True),
                "A request on an open connection": (1, _REQUESTS, True),
                "A request on a new connection": (1, _REQUESTS, False),
            }.items():
                measures: dict[str, Measure] = {
                    name: partial(
                        to_process.run_sync,
                        origin.fetch,
                        via,
                        str(ca_file) if scheme == "https" else None,
                        *work,
                    )
                    for name, (via, ca_file) in ways.items()
                }
                await compare(f"{title} by {scheme}", measures, rig.runs)
        tasks.cancel_scope.cancel()
