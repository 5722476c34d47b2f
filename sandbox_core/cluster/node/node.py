"""Joining a cluster, and following what its coordinator says."""

import errno
import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

import anyio
from anyio import to_thread
from pydantic import BaseModel, Field, ValidationError

from sandbox_core.api import Caller, Request
from sandbox_core.api.machines import CreateMachine
from sandbox_core.api.runs import CreateRun
from sandbox_core.api.saving import Checkpoint, Fork, SaveSnapshot
from sandbox_core.cluster.connection import ConnectRequest, NodeDialer
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.messages import LABEL_MARK, ClusterView, Contact, JoinCluster, NodeRequest
from sandbox_core.cluster.node.server import NodeServer
from sandbox_core.daemon.call import Call
from sandbox_core.errors import FirecellError, HostFaultError, not_ready, policy_denied
from sandbox_core.home import Home
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.network.streams import Flow, Stream
from sandbox_core.system.addresses import Address
from sandbox_core.system.files import replace_whole
from sandbox_core.tenants.policy_file import PolicyFile

logger = logging.getLogger(__name__)

_MAX_STEM_CHARS = 40


class Membership(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """Stored, so fields can only be added."""

    coordinator_certificate: str = Field(alias="front_certificate")
    address: str
    view: ClusterView = ClusterView()


@dataclass(frozen=True)
class RemoteService:
    """A service on another node. Equal to another for as long as a connection to it can go on."""

    machine_id: str
    node: str
    joined: tuple[str, ...] = field(compare=False)
    dialer: NodeDialer = field(compare=False)

    def networks(self) -> list[str]:
        return list(self.joined)

    def on_traffic(self) -> None:
        """Its own node sees that."""

    async def connect(self, port: int, flow: Flow, *, localhost: bool) -> Stream:
        request = ConnectRequest(
            purpose="service", key=self.machine_id, port=port, networks=self.joined
        )
        return await self.dialer.open_tunnel(request, flow)


@dataclass(eq=False)
class Node:
    """Every daemon has one. It does nothing, and opens no port, until the daemon has joined."""

    _home: Home
    _port: int
    _server: NodeServer
    _network: HostNetwork
    _registry: Registry
    _saved_states: SavedStates

    def __post_init__(self) -> None:
        self._path = self._home.node / "membership.json"
        self._member: tuple[TlsIdentity, Membership] | None = None
        # Of the granted calls that are under way.
        self.claims: list[str] = []
        # Held for each join and each sync.
        self.changing = anyio.Lock()

    def check_member(self) -> tuple[TlsIdentity, Membership]:
        if self._member is None:
            raise not_ready("This host is not a node of a cluster.")
        return self._member

    @property
    def identity(self) -> TlsIdentity:
        return self.check_member()[0]

    async def load(self) -> None:
        if (membership := await to_thread.run_sync(self._read)) is not None:
            await self._follow(await to_thread.run_sync(self._open_identity), membership)

    async def start(self) -> None:
        """Once the machines have been adopted."""
        if self._member is not None:
            try:
                async with self.changing:
                    await self._join(self._member[1].coordinator_certificate, None)
            except FirecellError as error:  # The coordinator has it join again, at its new address.
                logger.warning("%s", error.message)

    @contextmanager
    def serving(self, request: Request[Any], caller: Caller) -> Iterator[None]:
        """Around every call. Only the coordinator knows which names and how much quota are free."""
        if isinstance(request, NodeRequest):
            caller.check_operator()
        if self._member is not None and isinstance(request, CreateRun):
            raise policy_denied("This host is a cluster's node, and a cluster does not take runs.")
        if caller.grant is not None:
            self.claims.append(caller.grant.claim)
        elif (
            self._member is not None
            and not caller.operator
            and isinstance(request, CreateMachine | Fork | Checkpoint | SaveSnapshot)
        ):
            raise policy_denied("This host is a cluster's node. Make this call at its coordinator.")
        try:
            yield
        finally:
            if caller.grant is not None:
                self.claims.remove(caller.grant.claim)

    async def join(self, call: Call, request: JoinCluster) -> Contact:
        async with self.changing:
            with anyio.CancelScope(shield=True):
                contact = await self._join(request.coordinator_certificate, request.ip_address)
        return contact

    async def _join(self, coordinator_certificate: str, ip: str | None) -> Contact:
        """With no `ip`, it listens where it last did."""
        before = await to_thread.run_sync(self._read)
        if before is not None and before.coordinator_certificate != coordinator_certificate:
            # That one may have none of the policies that bind this node's machines now.
            raise policy_denied(
                f"It belongs to another coordinator. Use its home, or remove {self._path} on "
                "the node."
            )
        if before is None:
            await self._check_first_join(coordinator_certificate)
        identity = await to_thread.run_sync(self._open_identity)
        last = Address.parse(before.address) if before else Address("", 0)
        host = last.host if ip is None else str(ip_address(ip))
        if before is None or not self._server.is_listening or host != last.host:
            self._server.stop()
            listener = await self._listen(Address(host, self._port or last.port))
            try:
                before = Membership(
                    coordinator_certificate=coordinator_certificate,
                    address=str(Address(host, listener.getsockname()[1])),
                    view=before.view if before else ClusterView(),
                )
                await self._save(identity, before)
            except BaseException:
                listener.close()
                raise
            self._server.start(listener)
            logger.info("Listening as the node %s on %s", identity.name, before.address)
        return Contact(name=identity.name, address=before.address, certificate=identity.certificate)

    async def _check_first_join(self, coordinator_certificate: str) -> None:
        """No machine is taken from under the operator's own policy unasked."""
        home, machines = self._home, self._registry.machines()
        tenants = {machine.row.tenant for machine in machines} | self._saved_states.tenants()

        def own_policies() -> list[str]:
            if home.is_coordinator():
                own = TlsIdentity.open(home.coordinator, "coordinator")
                if own.certificate == coordinator_certificate:
                    return []
            files = [PolicyFile(home, tenant) for tenant in sorted(tenants)]
            return [str(path) for file in files for path in (file.path, file.copy) if path.exists()]

        if paths := await to_thread.run_sync(own_policies):
            raise policy_denied(
                f"It has machines or snapshots under {', '.join(paths)}, which the cluster's "
                "would replace. Copy those files to the coordinator's home, then remove them here."
            )

    async def _listen(self, address: Address) -> socket.socket:
        try:
            return await to_thread.run_sync(address.listen)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and address.port and not self._port:
                return await self._listen(address._replace(port=0))
            raise HostFaultError(
                "not_ready",
                f"Cannot listen on {address}: {error.strerror}. Check cluster_port in config.toml.",
            ) from None

    async def take_view(self, view: ClusterView) -> None:
        identity, membership = self.check_member()
        if not view.ip_addresses:
            view = view.model_copy(update={"ip_addresses": membership.view.ip_addresses})
        if view != membership.view:
            membership = membership.model_copy(update={"view": view})
            try:
                await self._save(identity, membership)
            except OSError as error:  # With a full disk it must still be drained, or emptied.
                logger.warning("Cannot store %s: %s", self._path, error)
                await self._follow(identity, membership)

    async def _save(self, identity: TlsIdentity, membership: Membership) -> None:
        await to_thread.run_sync(replace_whole, self._path, membership.model_dump_json().encode())
        await self._follow(identity, membership)

    async def _follow(self, identity: TlsIdentity, membership: Membership) -> None:
        view, network = membership.view, self._network
        nodes = {node.name: node for node in view.nodes}
        dialers = {
            name: await to_thread.run_sync(identity.dialer, nodes[name])
            for name in {service.node for service in view.services}
        }
        certificates = [node.certificate for node in view.nodes]
        await self._server.trust(identity, membership.coordinator_certificate, certificates)
        self._member = identity, membership
        network.coordinator_url = lambda label: view.url and view.url.replace(LABEL_MARK, label)
        network.proxy.uplink.cluster.clear()
        network.proxy.uplink.cluster.update(map(ip_address, view.ip_addresses))
        network.set_services_elsewhere(
            {
                (each.tenant, each.name): RemoteService(
                    each.machine_id, each.node, each.networks, dialers[each.node]
                )
                for each in view.services
                if each.node != identity.name
            }
        )

    def _open_identity(self) -> TlsIdentity:
        words = re.findall("[a-z0-9]+", socket.gethostname().partition(".")[0].lower())
        stem = "-".join(words)[:_MAX_STEM_CHARS].rstrip("-")
        return TlsIdentity.open(self._home.node, stem or "node")

    def _read(self) -> Membership | None:
        try:
            return Membership.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise HostFaultError(
                "not_ready", f"{self._path} is damaged. Remove it, and the node joins anew."
            ) from None
