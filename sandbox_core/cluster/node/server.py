"""The lines that the front and other nodes open to this one."""

import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import anyio

from sandbox_core.api import Host
from sandbox_core.cluster.identity import Identity
from sandbox_core.cluster.line import (
    HANDSHAKE_TIMEOUT_S,
    IDLE_TIMEOUT_S,
    VERSION,
    Greeting,
    Line,
    Opening,
)
from sandbox_core.cluster.node import parcels
from sandbox_core.cluster.node.departures import Departures
from sandbox_core.home import Home
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine_network import MachineNetwork
from sandbox_core.network.connections import accept, accept_each
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import FairScheduler
from sandbox_core.network.tunnels import tunnel
from sandbox_core.rpc.calls import answer
from sandbox_core.rpc.protocol import Call

# Connections that have yet to show a certificate. The oldest gives way to a new one.
MAX_STRANGERS = 1024

_TUNNEL_IDLE_TIMEOUT_S = 900


class Pins(NamedTuple):
    context: ssl.SSLContext
    # Certificates, in DER.
    front: bytes
    nodes: frozenset[bytes]

    @classmethod
    def of(cls, identity: Identity, front: str, nodes: Iterable[str]) -> "Pins":
        """Blocks."""
        nodes = list(nodes)
        return cls(
            identity.server_context([front, *nodes]),
            ssl.PEM_cert_to_DER_cert(front),
            frozenset(map(ssl.PEM_cert_to_DER_cert, nodes)),
        )


class Server:
    def __init__(
        self, home: Home, network: HostNetwork, host: Host, departures: Departures, pins: Pins
    ) -> None:
        self._home = home
        self._network = network
        self._host = host
        self._departures = departures
        self.pins = pins
        # In the order in which they came.
        self._strangers: dict[anyio.CancelScope, None] = {}
        self._scope = anyio.CancelScope()

    async def run(self, listener: socket.socket) -> None:
        """Until `stop`, which also cancels the calls under way."""
        with listener, self._scope:
            await accept_each(lambda: accept(listener), self._handle, FairScheduler())

    def stop(self) -> None:
        self._scope.cancel()

    async def _handle(self, accepted: socket.socket) -> None:
        line = Line(accepted, self.pins.context)
        if (opening := await self._hear_opening(line)) is None:
            return
        certificate = line.stream.peer_certificate()
        is_front, is_node = certificate == self.pins.front, certificate in self.pins.nodes
        if opening.version != VERSION:
            await _greet(line, "its node is from another release of firecell")
        elif opening.purpose == "calls" and is_front:
            await self._answer_calls(line)
        elif opening.purpose == "port" and is_front:
            find = partial(self._network.find_exposed, opening.key)
            await self._tunnel(line, find, localhost=True)
        elif opening.purpose == "service" and is_node:
            await self._tunnel(line, partial(self._find_service, opening), localhost=False)
        elif opening.purpose == "parcel" and is_node and opening.key in self._departures.offers:
            offer = self._departures.offers[opening.key]
            await _greet(line)
            await parcels.send(line, self._home, offer.parcel, offer.jobs)
        else:
            await _greet(line, "its node refused")

    async def _hear_opening(self, line: Line) -> Opening | None:
        if len(self._strangers) >= MAX_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        with anyio.move_on_after(HANDSHAKE_TIMEOUT_S) as scope:
            self._strangers[scope] = None
            try:
                await line.stream.handshake()
                return await line.receive(Opening)
            finally:
                self._strangers.pop(scope, None)
        return None

    async def _answer_calls(self, line: Line) -> None:
        await _greet(line)
        while True:
            with anyio.fail_after(IDLE_TIMEOUT_S):
                call = await line.receive(Call)
            if not await answer(line, self._host, call):
                return

    def _find_service(self, opening: Opening) -> tuple[MachineNetwork, int] | None:
        network = self._network.find_service(opening.key)
        is_peer = network is not None and not set(network.networks()).isdisjoint(opening.networks)
        return (network, opening.port) if network and is_peer else None

    async def _tunnel(
        self, line: Line, find: Callable[[], tuple[MachineNetwork, int] | None], *, localhost: bool
    ) -> None:
        if (target := find()) is None:
            await _greet(line, "the machine has gone, or no longer allows this")
            return
        network, port = target
        policy = network.policy()
        line.flow.on_traffic = network.on_traffic
        line.flow.set_idle_timeout(
            max(_TUNNEL_IDLE_TIMEOUT_S, policy.egress.idle_timeout_s if policy else 0)
        )
        with self._network.inbound.hold(line.flow, lambda: find() == target):
            try:
                server = await network.connect(port, line.flow, localhost=localhost)
            except OutageError as error:
                await _greet(line, str(error))
                return
            with closing(server):
                await _greet(line)
                await tunnel(line.stream, server)


async def _greet(line: Line, refusal: str | None = None) -> None:
    with anyio.fail_after(HANDSHAKE_TIMEOUT_S):
        await line.send(Greeting(refusal=refusal))
    if refusal is not None:
        await line.stream.finish()
