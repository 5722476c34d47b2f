"""The far end of a forwarded port: a server of the user's own, on this host's loopback."""

from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

import anyio

from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import Flow, Stream, TcpStream
from sandbox_core.network.uplink import Uplink

CONNECT_TIMEOUT_S = 10
_ADDRESSES = (ip_address("127.0.0.1"), ip_address("::1"))


@dataclass(frozen=True)
class Loopback:
    """A `Peer`. Whoever dials it has checked the port."""

    _uplink: Uplink

    async def connect(self, port: int, flow: Flow, *, localhost: bool) -> Stream:
        if self._uplink.cluster:  # The machine may have come from another host.
            raise OutageError("a cluster's node forwards no port")
        for address in _ADDRESSES:
            with suppress(OSError), anyio.fail_after(CONNECT_TIMEOUT_S):
                return TcpStream(await self._uplink.connect(address, port), flow)
        raise OutageError("nothing listens on that port on the host")

    def on_traffic(self) -> None:
        pass
