"""Exposed ports. The coordinator serves them all, so a URL outlasts its machine's migration."""

import logging
from dataclasses import dataclass, field

from sandbox_core.cluster.connection import UNREACHABLE, ConnectRequest
from sandbox_core.cluster.coordinator.directory import Directory, Placed, real
from sandbox_core.cluster.coordinator.remote_node import RemoteNode
from sandbox_core.cluster.messages import WakePort
from sandbox_core.errors import FirecellError
from sandbox_core.machines.host_network import open_ingress
from sandbox_core.network.http import OutageError
from sandbox_core.network.ingress import IngressProxy
from sandbox_core.network.streams import Flow, Stream

logger = logging.getLogger(__name__)


@dataclass
class RemotePort:
    """Equal to every other of its machine. Its node knows the port by its label."""

    node: RemoteNode
    tenant: str
    machine_id: str
    label: str = field(compare=False)

    def on_traffic(self) -> None:
        """Its own node sees that."""

    async def wake(self) -> None:
        if not self.node.is_reachable:
            raise OutageError(UNREACHABLE)
        try:
            answer = await self.node.tell(self.tenant, WakePort(label=self.label))
        except FirecellError:
            raise OutageError(UNREACHABLE) from None
        if answer.notes:
            raise OutageError(answer.notes[0])

    async def connect(self, port: int, flow: Flow, *, localhost: bool) -> Stream:
        request = ConnectRequest(purpose="port", key=self.label)
        return await self.node.dialer.open_tunnel(request, flow)


def find_exposed(directory: Directory, label: str) -> tuple[RemotePort, int] | None:
    nodes = directory.nodes.values()
    for node, machine in real(Placed(n, n.exposed[label]) for n in nodes if label in n.exposed):
        return RemotePort(node, machine.tenant, machine.id, label), 0
    return None


async def serve_exposed(directory: Directory, ingress: IngressProxy) -> None:
    """For ports that were exposed before the coordinator started."""
    if any(node.exposed for node in directory.nodes.values()):
        try:
            await open_ingress(ingress)
        except FirecellError as error:
            logger.warning("%s", error.message)
        directory.announce_change()
