"""The links of all machines. A change to one is stored, and then holds at once."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

from policies.network.reach import Reach
from sandbox_core.config import IngressSite
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.machines.link import Link, Service
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.services import Services
from sandbox_core.machines.tenants import Policies
from sandbox_core.network.connections import OpenConnections
from sandbox_core.network.ingress import Ingress, new_label
from sandbox_core.network.proxy import Proxy
from sandbox_core.store import tables

logger = logging.getLogger(__name__)

MAX_EXPOSED_PORTS = 16


class Network:
    def __init__(
        self, services: Services, policies: Policies, proxy: Proxy, site: IngressSite | None
    ) -> None:
        self._services = services
        self._store = services.store
        self._policies = policies
        self.proxy = proxy
        self._links: dict[str, Link] = {}
        # By tenant, and then by name.
        self._services_here = defaultdict[str, dict[str, Service]](dict)
        self._services_elsewhere = defaultdict[str, dict[str, Service]](dict)
        self._exposed: dict[str, tuple[Link, int]] = {}
        self.ingress = Ingress(services.home.ingress_port, self.find_exposed, site)
        # On a node of a cluster it is the front that serves exposed ports, and this is their URL.
        self.front_url: Callable[[str], str | None] | None = None
        # The connections that have come from the front or from another node.
        self.inbound = OpenConnections()
        policies.on_change = self._review

    def add(self, machine: Machine) -> Link:
        here = self._services_here[machine.row.tenant]
        services = ChainMap(here, self._services_elsewhere[machine.row.tenant])
        link = self._links[machine.row.id] = Link(machine, self.proxy, self._policies, services)
        machine.serve_network, machine.allows_root = link.serve, link.allows_root
        if link.reach.service:
            here[link.name] = link
        return link

    def find_service(self, machine_id: str) -> Link | None:
        link = self._links.get(machine_id)
        return link if link and link.reach.service else None

    def set_services_elsewhere(self, services: Mapping[tuple[str, str], Service]) -> None:
        """By tenant and name."""
        for names in self._services_elsewhere.values():
            names.clear()
        for (tenant, name), service in services.items():
            self._services_elsewhere[tenant][name] = service
        for link in self._links.values():
            link.gateway.review_connections()

    def remove(self, link: Link) -> None:
        del self._links[link.machine.row.id]
        self._meter_uploads(link)
        self._services_here[link.tenant].pop(link.name, None)
        for label in link.ports.values():
            del self._exposed[label]
        if link.reach.service or link.ports:
            self._review(link.tenant)

    async def start(self) -> None:
        """Once the stored machines have been added."""
        self._services.start_soon(self.proxy.settings.ensure)
        self._services.start_soon(self.ingress.run)
        for row in await self._store.run(tables.ports):
            self.enter_port(self._links[row.machine_id], row.port, row.label)
        await self.follow_policies()
        if self._exposed and self.front_url is None:
            try:
                await self.ingress.open()
            except OSError as error:
                logger.warning("Exposed ports are closed until the next expose_port: %s", error)

    async def follow_policies(self) -> None:
        """So that an edit binds machines about which no call is made."""
        await self._policies.follow()
        for tenant in {link.tenant for link in self._links.values()}:
            with suppress(FirecellError):
                await self._policies.current(tenant)

    async def follow_host_settings(self) -> None:
        """So that a running machine gets a mirror's new token."""
        if any(link.reach.allow and link.machine.guest for link in self._links.values()):
            await self.proxy.settings.refresh()
            for tenant in {link.tenant for link in self._links.values()}:
                self._review(tenant)

    async def record_uploads(self) -> None:
        for machine_id, link in list(self._links.items()):
            if machine_id in self._links:
                self._meter_uploads(link)
            if (size_bytes := link.gateway.uploaded_bytes) != link.recorded_upload_bytes:
                await self._store.run(tables.set_uploaded_bytes, machine_id, size_bytes)
                link.recorded_upload_bytes = size_bytes

    def _meter_uploads(self, link: Link) -> None:
        if new_bytes := link.gateway.uploaded_bytes - link.metered_upload_bytes:
            self._services.meter.add(link.tenant, "uploaded_bytes", new_bytes)
            link.metered_upload_bytes += new_bytes

    async def change(self, link: Link, changed: Callable[[Reach], Reach]) -> None:
        async with link.changing:
            reach = changed(link.reach)
            if reach.is_within(link.reach):  # So that a cut holds even if the disk is full.
                link.reach = reach
                self._review(link.tenant)
            await self._store.run(tables.set_reach, link.machine.row.id, reach.model_dump_json())
            link.reach = reach
            self._review(link.tenant)
        await self._store.flush()  # A power cut must not give back what was taken away.

    def urls(self, link: Link) -> dict[int, str]:
        url_of = self.front_url or self.ingress.url
        urls = {port: url_of(label) for port, label in link.ports.items()}
        return {port: url for port, url in urls.items() if url and _allows_ingress(link)}

    async def expose(self, link: Link, port: int) -> None:
        if self.front_url is None:
            await open_ingress(self.ingress)
        async with link.changing:
            if port in link.ports:
                return
            if len(link.ports) >= MAX_EXPOSED_PORTS:
                raise FirecellError(
                    "limit_reached",
                    f"A machine can have {MAX_EXPOSED_PORTS} exposed ports. Close one first.",
                )
            row = tables.PortRow(new_label(), link.machine.row.id, port)
            await self._store.run(tables.add_port, row)
            if row.machine_id not in self._links:
                raise link.machine.error()
            self.enter_port(link, port, row.label)

    async def withdraw(self, link: Link, port: int) -> None:
        async with link.changing:
            if (label := link.ports.get(port)) is not None:
                await self._store.run(tables.remove_port, label)
                del link.ports[port]
                self._exposed.pop(label, None)
                self.ingress.review()
                self.inbound.review()
        await self._store.flush()

    def enter_port(self, link: Link, port: int, label: str) -> None:
        link.ports[port], self._exposed[label] = label, (link, port)

    def find_exposed(self, label: str) -> tuple[Link, int] | None:
        found = self._exposed.get(label)
        return found if found and _allows_ingress(found[0]) else None

    def _review(self, tenant: str) -> None:
        for link in self._links.values():
            if link.tenant == tenant:
                link.gateway.review()
        self.ingress.review()
        self.inbound.review()


async def open_ingress(ingress: Ingress) -> None:
    try:
        await ingress.open()
    except OSError as error:
        raise HostFaultError(
            "not_ready", f"Exposed ports cannot be served: {error}. Check [ingress] in config.toml."
        ) from error


def _allows_ingress(link: Link) -> bool:
    policy = link.policy()
    return policy is not None and policy.ingress.allow
