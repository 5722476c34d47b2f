"""The connections that the coordinator and other nodes open to this one."""

import socket
import ssl
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import anyio
from anyio import to_thread

from sandbox_core.api import Host, Result
from sandbox_core.cluster.connection import (
    HANDSHAKE_TIMEOUT_S,
    IDLE_TIMEOUT_S,
    VERSION,
    ConnectReply,
    ConnectRequest,
    NodeConnection,
)
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.messages import WakePort
from sandbox_core.cluster.node import transfer
from sandbox_core.concurrency.tasks import Background
from sandbox_core.daemon.call import Call
from sandbox_core.home import Home
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine_network import MachineNetwork
from sandbox_core.network.connections import accept, accept_each
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import FairScheduler, tunnel
from sandbox_core.rpc.protocol import CallMessage
from sandbox_core.rpc.server import answer

# Connections that have yet to show a certificate. The oldest gives way to a new one.
MAX_UNAUTHENTICATED = 1024

_TUNNEL_IDLE_TIMEOUT_S = 900


@dataclass(eq=False)
class NodeServer:
    """Call `trust` before `start`."""

    _home: Home
    _network: HostNetwork
    _host: Host
    _offers: dict[str, transfer.Offer]
    _background: Background

    def __post_init__(self) -> None:
        # In the order in which they came.
        self._unauthenticated: dict[anyio.CancelScope, None] = {}
        self._scope: anyio.CancelScope | None = None

    async def trust(self, identity: TlsIdentity, coordinator: str, nodes: list[str]) -> None:
        """These certificates, and from now on no others."""
        self._context = await to_thread.run_sync(identity.server_context, [coordinator, *nodes])
        self._coordinator = ssl.PEM_cert_to_DER_cert(coordinator)
        self._nodes = set(map(ssl.PEM_cert_to_DER_cert, nodes))

    @property
    def is_listening(self) -> bool:
        return self._scope is not None

    def start(self, listener: socket.socket) -> None:
        scope = self._scope = anyio.CancelScope()

        async def run() -> None:
            with listener, scope:
                await accept_each(lambda: accept(listener), self._handle, FairScheduler())

        self._background.start_soon(run)

    def stop(self) -> None:
        """It also cancels the calls under way."""
        if self._scope is not None:
            self._scope.cancel()
            self._scope = None

    async def _handle(self, accepted: socket.socket) -> None:
        connection = NodeConnection(accepted, self._context)
        if (request := await self._authenticate(connection)) is None:
            return
        certificate = connection.stream.peer_certificate()
        is_coordinator, is_node = certificate == self._coordinator, certificate in self._nodes
        if request.version != VERSION:
            await _reply(connection, "its node is from another release of firecell")
        elif request.purpose == "calls" and is_coordinator:
            await self._answer_calls(connection)
        elif request.purpose == "port" and is_coordinator:
            find = partial(self._network.find_exposed, request.key)
            await self._tunnel(connection, find, localhost=True)
        elif request.purpose == "service" and is_node:
            await self._tunnel(connection, partial(self._find_service, request), localhost=False)
        elif request.purpose == "transfer" and is_node and (offer := self._offers.get(request.key)):
            await _reply(connection)
            await transfer.send(connection, self._home, offer)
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
            call = await connection.receive(CallMessage, IDLE_TIMEOUT_S)
            if not await answer(connection, self._host, call):
                return

    def _find_service(self, request: ConnectRequest) -> tuple[MachineNetwork, int] | None:
        network = self._network.find_service(request.key)
        is_peer = network is not None and not set(network.networks()).isdisjoint(request.networks)
        return (network, request.port) if network and is_peer else None

    async def wake_port(self, call: Call, request: WakePort) -> Result:
        try:
            if (found := self._network.find_exposed(request.label)) is not None:
                await found[0].wake()
        except OutageError as error:
            return Result(notes=[str(error)])
        return Result()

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
    await connection.send(ConnectReply(refusal=refusal))
    if refusal is not None:
        await connection.stream.finish()
