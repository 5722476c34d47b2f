"""A service on another node, as the machines of this one reach it."""

import ssl
from dataclasses import dataclass, field

from sandbox_core.cluster.line import Opening, open_tunnel
from sandbox_core.network.streams import Pace, Stream


@dataclass(frozen=True)
class ServiceElsewhere:
    """Equal to another for as long as a connection to it can go on."""

    machine_id: str
    address: str
    joined: tuple[str, ...] = field(compare=False)
    context: ssl.SSLContext = field(compare=False)

    def networks(self) -> list[str]:
        return list(self.joined)

    def on_traffic(self) -> None:
        """Its own node sees that."""

    async def connect(self, port: int, pace: Pace, *, localhost: bool) -> Stream:
        opening = Opening(purpose="service", key=self.machine_id, port=port, networks=self.joined)
        return await open_tunnel(self.address, self.context, opening, pace)
