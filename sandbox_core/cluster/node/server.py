"""The lines that the coordinator and other nodes open to this one."""

import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import anyio

from sandbox_core.api import Host
from sandbox_core.cluster.connection import (
    HANDSHAKE_TIMEOUT_S,
    IDLE_TIMEOUT_S,
    VERSION,
    ConnectReply,
    ConnectRequest,
    NodeConnection,
)
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.node import transfer
from sandbox_core.cluster.node.sender import TransferSender
from sandbox_core.home import Home
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine_network import MachineNetwork
from sandbox_core.network.connections import accept, accept_each
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import FairScheduler
from sandbox_core.network.tunnels import tunnel
from sandbox_core.rpc.protocol import CallMessage
from sandbox_core.rpc.server import answer

# Connections that have yet to show a certificate. The oldest gives way to a new one.
MAX_UNAUTHENTICATED = 1024

_TUNNEL_IDLE_TIMEOUT_S = 900


class Pins(NamedTuple):
    context: ssl.SSLContext
    # Certificates, in DER.
    coordinator: bytes
    nodes: frozenset[bytes]

    @classmethod
    def of(cls, identity: TlsIdentity, coordinator: str, nodes: Iterable[str]) -> "Pins":
        """Blocks."""
        nodes = list(nodes)
        return cls(
            identity.server_context([coordinator, *nodes]),
            ssl.PEM_cert_to_DER_cert(coordinator),
            frozenset(map(ssl.PEM_cert_to_DER_cert, nodes)),
        )


class NodeServer:
    def __init__(
        self, home: Home, network: HostNetwork, host: Host, sender: TransferSender, pins: Pins
    ) -> None:
        self._home = home
        self._network = network
        self._host = host
        self._sender = sender
        self.pins = pins
        # In the order in which they came.
        self._unauthenticated: dict[anyio.CancelScope, None] = {}
        self._scope = anyio.CancelScope()

    async def run(self, listener: socket.socket) -> None:
        """Until `stop`, which also cancels the calls under way."""
        with listener, self._scope:
            await accept_each(lambda: accept(listener), self._handle, FairScheduler())

    def stop(self) -> None:
        self._scope.cancel()

    async def _handle(self, accepted: socket.socket) -> None:
        connection = NodeConnection(accepted, self.pins.context)
        if (request := await self._authenticate(connection)) is None:
            return
        certificate = connection.stream.peer_certificate()
        is_coordinator, is_node = (
            certificate == self.pins.coordinator,
            certificate in self.pins.nodes,
        )
        if request.version != VERSION:
            await _reply(connection, "its node is from another release of firecell")
        elif request.purpose == "calls" and is_coordinator:
            await self._answer_calls(connection)
        elif request.purpose == "port" and is_coordinator:
            find = partial(self._network.find_exposed, request.key)
            await self._tunnel(connection, find, localhost=True)
        elif request.purpose == "service" and is_node:
            await self._tunnel(connection, partial(self._find_service, request), localhost=False)
        elif request.purpose == "transfer" and is_node and request.key in self._sender.offers:
            offer = self._sender.offers[request.key]
            await _reply(connection)
            await transfer.send(connection, self._home, offer.header, offer.jobs)
        else:
            await _reply(connection, "its node refused")

    async def _authenticate(self, connection: NodeConnection) -> ConnectRequest | None:
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.cancel()
        with anyio.move_on_after(HANDSHAKE_TIMEOUT_S) as scope:
            self._unauthenticated[scope] = None
            try:
                await connection.stream.handshake()
                return await connection.receive(ConnectRequest)
            finally:
                self._unauthenticated.pop(scope, None)
        return None

    async def _answer_calls(self, connection: NodeConnection) -> None:
        await _reply(connection)
        while True:
            with anyio.fail_after(IDLE_TIMEOUT_S):
                call = await connection.receive(CallMessage)
            if not await answer(connection, self._host, call):
                return

    def _find_service(self, request: ConnectRequest) -> tuple[MachineNetwork, int] | None:
        network = self._network.find_service(request.key)
        is_peer = network is not None and not set(network.networks()).isdisjoint(request.networks)
        return (network, request.port) if network and is_peer else None

    async def _tunnel(
        self,
        connection: NodeConnection,
        find: Callable[[], tuple[MachineNetwork, int] | None],
        *,
        localhost: bool,
    ) -> None:
        if (target := find()) is None:
            await _reply(connection, "the machine has gone, or no longer allows this")
            return
        network, port = target
        policy = network.policy()
        connection.flow.on_traffic = network.on_traffic
        connection.flow.set_idle_timeout(
            max(_TUNNEL_IDLE_TIMEOUT_S, policy.egress.idle_timeout_s if policy else 0)
        )
        with self._network.inbound.hold(connection.flow, lambda: find() == target):
            try:
                server = await network.connect(port, connection.flow, localhost=localhost)
            except OutageError as error:
                await _reply(connection, str(error))
                return
            with closing(server):
                await _reply(connection)
                await tunnel(connection.stream, server)


async def _reply(connection: NodeConnection, refusal: str | None = None) -> None:
    with anyio.fail_after(HANDSHAKE_TIMEOUT_S):
        await connection.send(ConnectReply(refusal=refusal))
    if refusal is not None:
        await connection.stream.finish()
