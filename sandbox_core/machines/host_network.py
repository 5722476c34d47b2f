"""The networks of all machines. A change to one is stored, and then holds at once."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from policies.network.permissions import NetworkPermissions
from sandbox_core.concurrency.tasks import Background
from sandbox_core.config import IngressSite
from sandbox_core.errors import FirecellError, HostFaultError, limit_reached
from sandbox_core.home import Home
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine_network import MachineNetwork, Service
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.network.connections import OpenConnections
from sandbox_core.network.ingress import IngressProxy, new_label
from sandbox_core.network.proxy import Proxy
from sandbox_core.store import Store, tables
from sandbox_core.tenants.meter import Meter
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

MAX_EXPOSED_PORTS = 16


@dataclass(eq=False)
class HostNetwork:
    _home: Home
    _site: IngressSite | None
    proxy: Proxy
    _policies: Policies
    _store: Store
    _meter: Meter
    _background: Background

    def __post_init__(self) -> None:
        self._networks: dict[str, MachineNetwork] = {}
        # By tenant, and then by name.
        self._services_here = defaultdict[str, dict[str, Service]](dict)
        self._services_elsewhere = defaultdict[str, dict[str, Service]](dict)
        self._exposed: dict[str, tuple[MachineNetwork, int]] = {}
        self.ingress = IngressProxy(self._home.ingress_port, self.find_exposed, self._site)
        # In a cluster it is the coordinator that serves exposed ports, and this is their URL.
        self.coordinator_url: Callable[[str], str | None] | None = None
        # The connections that have come from the coordinator or from another node.
        self.inbound = OpenConnections()
        self._policies.on_change = self._review

    def add(self, lifecycle: Lifecycle, supervisor: Supervisor) -> MachineNetwork:
        here = self._services_here[lifecycle.row.tenant]
        services = ChainMap(here, self._services_elsewhere[lifecycle.row.tenant])
        network = MachineNetwork(
            *(lifecycle, supervisor, self.proxy, self._policies, services, self._url),
            *(self._networks, self._home),
        )
        self._networks[network.machine_id] = network
        if network.permissions.service:
            here[network.name] = network
        return network

    def rename(self, network: MachineNetwork) -> None:
        """Once its machine has a new name."""
        here = self._services_here[network.tenant]
        here.pop(network.name, None)
        network.name = network.lifecycle.row.name
        # The gateway keeps its remedies, which name the machine, until it sees a new object here.
        network.permissions = network.permissions.model_copy()
        if network.permissions.service:
            here[network.name] = network
        self._review(network.tenant)

    def move_ports(self, source: MachineNetwork, target: MachineNetwork) -> None:
        """Once the store has that. Where both expose a port, the target loses its own URL."""
        ports, source.ports = source.ports, {}
        for port, label in ports.items():
            if port in target.ports:
                del self._exposed[target.ports[port]]
            self.enter_port(target, port, label)

    def find_service(self, machine_id: str) -> MachineNetwork | None:
        network = self._networks.get(machine_id)
        return network if network and network.permissions.service else None

    def set_services_elsewhere(self, services: Mapping[tuple[str, str], Service]) -> None:
        """By tenant and name."""
        for names in self._services_elsewhere.values():
            names.clear()
        for (tenant, name), service in services.items():
            self._services_elsewhere[tenant][name] = service
        for network in self._networks.values():
            network.gateway.review_connections()

    def remove(self, network: MachineNetwork) -> None:
        del self._networks[network.machine_id]
        self._meter_uploads(network)
        self._services_here[network.tenant].pop(network.name, None)
        for label in network.ports.values():
            del self._exposed[label]
        if network.permissions.is_hidden or network.ports:
            self._review(network.tenant)

    def cut_off(self, network: MachineNetwork) -> None:
        """Once it has expired, which refuses all that is new, close what it still has open."""
        expires_at = network.lifecycle.row.expires_at
        if network.cut_off_at != expires_at:
            network.cut_off_at = expires_at
            self._review(network.tenant)
            network.lifecycle.trail.record("machine_cut_off", reason="expired")

    async def start(self) -> None:
        """Once the stored machines have been added."""
        self._background.start_soon(self.proxy.settings.refresh)
        self._background.start_soon(self.ingress.run)
        for row in await self._store.run(tables.ports):
            self.enter_port(self._networks[row.machine_id], row.port, row.label)
        await self.follow_policies()
        if self._exposed and self.coordinator_url is None:
            try:
                await self.ingress.open()
            except OSError as error:
                logger.warning("Exposed ports are closed until the next expose_port: %s", error)

    async def follow_policies(self) -> None:
        """So that an edit binds machines about which no call is made."""
        await self._policies.follow()
        for tenant in {network.tenant for network in self._networks.values()}:
            with suppress(FirecellError):
                await self._policies.current(tenant)

    async def follow_host_settings(self) -> None:
        """So that a running machine gets a mirror's new token."""
        networks = self._networks.values()
        if any(network.permissions.allow and network.supervisor.guest for network in networks):
            await self.proxy.settings.refresh()
            for tenant in {network.tenant for network in networks}:
                self._review(tenant)

    async def record_uploads(self) -> None:
        for machine_id, network in list(self._networks.items()):
            if machine_id in self._networks:
                self._meter_uploads(network)
            if (size_bytes := network.gateway.uploaded_bytes) != network.recorded_upload_bytes:
                await self._store.run(tables.set_uploaded_bytes, machine_id, size_bytes)
                network.recorded_upload_bytes = size_bytes

    def _meter_uploads(self, network: MachineNetwork) -> None:
        if new_bytes := network.gateway.uploaded_bytes - network.metered_upload_bytes:
            self._meter.add(network.tenant, "uploaded_bytes", new_bytes)
            network.metered_upload_bytes += new_bytes

    async def change(
        self, network: MachineNetwork, changed: Callable[[NetworkPermissions], NetworkPermissions]
    ) -> None:
        async with network.changing:
            permissions = changed(network.permissions)
            # So that a cut holds even if the disk is full.
            if permissions.is_within(network.permissions):
                network.permissions = permissions
                self._review(network.tenant)
            await self._store.run(
                tables.set_permissions, network.machine_id, permissions.model_dump_json()
            )
            network.permissions = permissions
            self._review(network.tenant)
        await self._store.flush()  # A power cut must not give back what was taken away.

    def _url(self, label: str) -> str | None:
        return (self.coordinator_url or self.ingress.url)(label)

    async def expose(self, network: MachineNetwork, port: int) -> None:
        if self.coordinator_url is None:
            await open_ingress(self.ingress)
        async with network.changing:
            if port in network.ports:
                return
            check_port_count(len(network.ports) + 1)
            row = tables.PortRow(new_label(), network.machine_id, port)
            await self._store.run(tables.add_port, row)
            if row.machine_id not in self._networks:
                raise network.lifecycle.error()
            self.enter_port(network, port, row.label)

    async def withdraw(self, network: MachineNetwork, port: int) -> None:
        async with network.changing:
            if network.machine_id not in self._networks:  # Its URL may live on with a fork.
                raise network.lifecycle.error()
            if (label := network.ports.get(port)) is not None:
                await self._store.run(tables.remove_port, label)
                del network.ports[port]
                self._exposed.pop(label, None)
                self.ingress.review()
                self.inbound.review()
        await self._store.flush()

    def enter_port(self, network: MachineNetwork, port: int, label: str) -> None:
        network.ports[port], self._exposed[label] = label, (network, port)

    def find_exposed(self, label: str) -> tuple[MachineNetwork, int] | None:
        found = self._exposed.get(label)
        return found if found and found[0].allows_ingress() else None

    def _review(self, tenant: str) -> None:
        for network in self._networks.values():
            if network.tenant == tenant:
                network.gateway.review()
        self.ingress.review()
        self.inbound.review()


def check_port_count(count: int) -> None:
    if count > MAX_EXPOSED_PORTS:
        raise limit_reached(
            f"A machine can have {MAX_EXPOSED_PORTS} exposed ports. Close one first."
        )


async def open_ingress(ingress: IngressProxy) -> None:
    try:
        await ingress.open()
    except OSError as error:
        raise HostFaultError(
            "not_ready", f"Exposed ports cannot be served: {error}. Check [ingress] in config.toml."
        ) from error
