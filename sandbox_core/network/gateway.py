"""One machine's only way out. It answers the guest's DNS, and takes each of its connections.

The gateway outlives the machine's guests, so going back to an earlier one gives back no egress
and no upload allowance.
"""

import logging
import operator
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from ipaddress import IPv4Address
from typing import Protocol
from weakref import WeakSet

import anyio

from policies.names import is_name
from policies.network.access import Access
from policies.network.hosts import Pattern
from policies.network.permissions import NetworkPermissions
from policies.network.presets import Presets
from policies.network.route import DeniedError, EgressRoute
from policies.policy import Policy
from sandbox_core.api.runs import DELEGATION_HOST
from sandbox_core.audit.trail import Trail
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.engines.listeners import Listeners
from sandbox_core.guest.agent.protocol import FORWARD_ADDRESS, HOST_ADDRESS
from sandbox_core.network import dns
from sandbox_core.network.connections import OpenConnections, accept_each
from sandbox_core.network.dialer import UpstreamDialer
from sandbox_core.network.egress import EgressConnection
from sandbox_core.network.http import OutageError
from sandbox_core.network.injection.leases import Leases
from sandbox_core.network.loopback import Loopback
from sandbox_core.network.outbound import EgressContext
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.redirects import Redirects
from sandbox_core.network.reverse import ReverseConnections
from sandbox_core.network.streams import (
    FairScheduler,
    Flow,
    Stream,
    TcpStream,
    reset_on_close,
    tunnel,
)
from sandbox_core.network.traffic import TrafficMonitor

logger = logging.getLogger(__name__)

_MIB = 1024 * 1024


class Peer(Protocol):
    async def connect(self, port: int, flow: Flow, *, localhost: bool) -> Stream:
        """Raises OutageError."""

    def on_traffic(self) -> None: ...


class Owner(Protocol):
    """A machine, as it is at each moment. It calls `review` when any of this has changed."""

    tenant: str
    name: str
    permissions: NetworkPermissions

    @property
    def has_expired(self) -> bool: ...

    def policy(self) -> Policy | None: ...

    def peers(self) -> Mapping[str, Peer]: ...

    def on_traffic(self) -> None: ...


class Gateway:
    def __init__(
        self,
        proxy: Proxy,
        owner: Owner,
        uploaded_bytes: int,
        trail: Trail | None = None,
        within: "Gateway | None" = None,
    ) -> None:
        """`within` is the gateway of the run that made this machine, whose limits it shares."""
        self._within = within
        # What answers at DELEGATION_HOST, for a run that delegates.
        self.delegation_server: Peer | None = None
        self._proxy = proxy
        self._owner = owner
        self.uploaded_bytes = uploaded_bytes
        self.monitor = TrafficMonitor(trail)
        self.reverse_connections = ReverseConnections()
        self.fake_ips = dns.FakeIpTable()
        self.leases = Leases()
        self._scheduler = FairScheduler()
        self._open = OpenConnections()
        self._slots_taken = 0
        self._known: tuple[tuple[object, ...], Access] | None = None
        self._redirects = Redirects(self._access, self.review_connections)
        self._context = EgressContext(
            UpstreamDialer(proxy.uplink),
            self.monitor,
            self.leases,
            self._redirects,
            settings=lambda: proxy.settings.current,
            trust=lambda protocol: proxy.trust(owner.tenant, self._policy(), protocol),
            identity=lambda host: proxy.identity(owner.tenant, host),
            meter=self._meter,
            slot=self._connection_slot,
        )

    async def serve(self, listeners: Listeners) -> None:
        """Until they are closed."""
        await self.leases.wait_until_caught_up()
        inbound = WeakSet[TcpStream]()

        async def handle(accepted: socket.socket) -> None:
            reset_on_close(accepted)
            address, port = accepted.getsockname()
            if address != HOST_ADDRESS:
                await self._carry(accepted, IPv4Address(address), port)
            elif stream := await self.reverse_connections.identify(accepted):
                inbound.add(stream)

        async def accept() -> socket.socket:
            await self.monitor.wait_for_room()
            return await listeners.accept()

        try:
            await first_of(
                lambda: accept_each(accept, handle, self._scheduler),
                lambda: self._answer_queries(listeners),
            )
        finally:
            for stream in inbound:
                stream.abort()

    def review(self) -> None:
        """End each lease, and close each connection, that would not be allowed now."""
        self.leases.follow(self._owner.policy())
        self.review_connections()

    def review_connections(self) -> None:
        self._open.review()

    def may_reach(self, entry: str) -> bool:
        return self._owner.policy() is not None and self._access().reaches_some_of(entry)

    async def _answer_queries(self, listeners: Listeners) -> None:
        with suppress(anyio.ClosedResourceError):
            while True:
                await self._scheduler.take()
                await self.monitor.wait_for_room()
                query, sender = await listeners.receive_query()
                if reply := dns.answer(query, self._resolve):
                    listeners.send_reply(reply, sender)

    def _resolve(self, host: str) -> IPv4Address | None:
        try:
            return self._fake_ip(host)
        except Exception:
            logger.exception("A lookup was refused by a fault")
            return None

    def _fake_ip(self, host: str) -> IPv4Address | None:
        try:
            if host not in self._peers():
                self._access().check_name(host)
        except DeniedError as error:
            # Programs ask for service records unbidden, as apt does, and go on without them.
            if not host.startswith("_"):
                self._deny(host, None, error)
            return None
        return self.fake_ips.address(host)

    async def _carry(self, accepted: socket.socket, address: IPv4Address, port: int) -> None:
        host = str(address)
        if port == 0:
            return
        try:
            host = self._host_meant(address)
            with self._connection_slot():
                if peer := self._peer(host, port):
                    await self._to_peer(accepted, host, port, peer)
                else:
                    await self._to_upstream(accepted, self._route(host, port))
        except DeniedError as error:
            self._deny(host, port, error)

    def _peers(self) -> Mapping[str, Peer]:
        if self.delegation_server is None:
            return self._owner.peers()
        return {**self._owner.peers(), DELEGATION_HOST: self.delegation_server}

    def _peer(self, host: str, port: int) -> Peer | None:
        if self._owner.policy() is None:
            return None
        if self._is_forwarded(host, port):
            return Loopback(self._proxy.uplink)
        return self._peers().get(host)

    def _is_forwarded(self, host: str, port: int | None) -> bool:
        run = self._owner.permissions.run
        return host == FORWARD_ADDRESS and run is not None and port in run.forwards

    def _label(self, host: str, port: int | None) -> str:
        is_forwarded = self._is_forwarded(host, port)
        return f"localhost:{port}" if is_forwarded else str(Pattern.of(host, port))

    def _host_meant(self, address: IPv4Address) -> str:
        if address not in dns.FAKE_IP_RANGE:
            return str(address)
        if host := self.fake_ips.recover(address, self._named_hosts()):
            return host
        raise DeniedError("this address stands for no name", "Look the name up again.")

    def _named_hosts(self) -> Iterator[str]:
        yield from self._peers()
        yield from (e.partition(":")[0] for e in self._owner.permissions.allow if e[0] not in "@*")
        presets, policy = self._proxy.settings.current.presets, self._owner.policy()
        for sources in (policy.with_own_presets(presets) if policy else presets).values():
            yield from (source.host for source in sources)

    @contextmanager
    def _connection_slot(self) -> Iterator[None]:
        most = self._policy().egress.max_connections
        if self._slots_taken >= most:
            raise DeniedError(f"over egress.max_connections ({most})", "Open fewer at once.")
        if self._proxy.free_connections <= 0:
            raise DeniedError("this host has all the connections that it can hold", "Try again.")
        self._proxy.free_connections -= 1
        self._slots_taken += 1
        try:
            yield
        finally:
            self._proxy.free_connections += 1
            self._slots_taken -= 1

    def _stream(self, accepted: socket.socket, on_traffic: Callable[[], None]) -> TcpStream:
        on_traffic()  # A flow tells of none in the first moments, which may be all that it lasts.
        flow = Flow(self._scheduler, self._policy().egress.idle_timeout_s, on_traffic)
        return TcpStream(accepted, flow)

    async def _to_upstream(self, accepted: socket.socket, route: EgressRoute) -> None:
        self._meter(len(route.host))  # Under a wildcard, the name itself can carry data out.
        guest = self._stream(accepted, self._owner.on_traffic)
        connection = EgressConnection(guest, route, self._context)

        def is_allowed() -> bool:
            if connection.has_outlived_a_lease:
                return False
            try:
                connection.follow(self._route(route.host, route.port))
            except DeniedError as error:
                self._deny(route.host, route.port, error)
                return False
            return True

        with self._open.hold(guest.flow, is_allowed):
            await connection.run()

    async def _to_peer(self, accepted: socket.socket, host: str, port: int, peer: Peer) -> None:
        def on_traffic() -> None:
            self._owner.on_traffic()
            peer.on_traffic()

        guest, label = self._stream(accepted, on_traffic), self._label(host, port)
        with self._open.hold(guest.flow, lambda: self._peer(host, port) == peer):
            self.monitor.allowed(label)
            try:
                server = await peer.connect(port, guest.flow, localhost=False)
            except OutageError as error:
                self.monitor.failed(label, str(error))
                return
            with closing(server):
                self.monitor.reached(label)
                await tunnel(guest, server)

    def _meter(self, size_bytes: int) -> None:
        if self._within is not None:  # Or each new machine would bring a new allowance.
            self._within._meter(size_bytes)
            return
        most_mib = self._policy().egress.max_upload_mib
        if self.uploaded_bytes + size_bytes > most_mib * _MIB:
            raise DeniedError(
                f"this machine has sent all that egress.max_upload_mib ({most_mib}) allows",
                "Ask the operator to raise it.",
            )
        self.uploaded_bytes += size_bytes

    def _deny(self, host: str, port: int | None, error: DeniedError) -> None:
        # A name with no dot, which no list has, was hardly meant for outside.
        policy = self._owner.policy()
        on_offer = (entry.partition(":")[0] for entry in policy.egress.allow) if policy else ()
        if is_name(host) and host not in (*self._named_hosts(), *on_offer):
            error = DeniedError(
                "not a service on one of this machine's networks",
                "See `peers` and `networks` in list_machines, and call set_networks.",
            )
        self.monitor.denied(self._label(host, port), error)

    def _policy(self) -> Policy:
        if (policy := self._owner.policy()) is None:
            if self._owner.has_expired:
                raise DeniedError("this machine has expired", "Use another.")
            raise DeniedError("there is no usable policy", "Ask the operator to fix it.")
        return policy

    def _route(self, host: str, port: int) -> EgressRoute:
        """The guard on foreign keys that a run's login brings also binds what the run makes."""
        route = self.leases.with_logins(self._access().route(host, port))
        return self._within.leases.with_logins(route) if self._within else route

    def _access(self) -> Access:
        """A change to a run gives the machines that it has made a new policy."""
        policy, redirects = self._policy(), self._redirects.sources
        inputs = policy, self._owner.permissions, self._proxy.settings.current.presets, redirects
        if self._known is None or not all(map(operator.is_, inputs, self._known[0])):
            self._known = inputs, self._new_access(redirects)
        return self._known[1]

    def _new_access(self, redirects: Presets) -> Access:
        owner, presets = self._owner, self._proxy.settings.current.presets
        within = self._within._new_access(redirects) if self._within else None
        return Access(
            self._policy(), owner.permissions, presets, owner.tenant, owner.name, redirects, within
        )
