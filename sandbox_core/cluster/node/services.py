"""A service on another node, as the machines of this one reach it."""

from dataclasses import dataclass, field

from sandbox_core.cluster.connection import ConnectRequest, NodeDialer
from sandbox_core.network.streams import Flow, Stream


@dataclass(frozen=True)
class RemoteService:
    """Equal to another for as long as a connection to it can go on."""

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
