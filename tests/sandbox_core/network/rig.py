"""A real gateway, between a fake guest and a fake outside.

The gateway's event loop has a thread of its own, so that tests can be written with blocking calls.
Every address here is made up: only the mock servers on loopback are ever connected to.
"""

import errno
import math
import queue
import socket
import ssl
import threading
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import anyio
import dns.message
import pytest

from policies.network.hosts import WEB_PORTS, is_address
from policies.network.permissions import NetworkPermissions
from policies.network.presets import GITHUB
from sandbox_core.network.gateway import Gateway
from sandbox_core.network.host_settings import HostSettings, SettingsCache
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.streams import TcpStream
from sandbox_core.network.traffic import TrafficStats
from sandbox_core.network.uplink import Uplink, connect
from sandbox_core.tenants.policy_file import parse_policy
from tests.sandbox_core.network.http2 import Peer, in_http2
from tests.sandbox_core.network.sockets import CUT, DEADLINE_S, Connection, Server, web

API = "api.example.com"
OTHER = "other.example.com"
MIB = 1024 * 1024
NO_NAME, RESET = "no such name", "reset"
PUBLIC = ip_address("11.0.0.1")

either_scheme = pytest.mark.parametrize("port", [80, 443], ids=["plain", "tls"])
# What the guest and the mock servers speak.
either_version = pytest.mark.parametrize("rig", ["http/1.1", "h2"], indirect=True)
only_http2 = pytest.mark.parametrize("rig", ["h2"], indirect=True)


def rule(keys, host=API):
    return f'[[egress.rules]]\nhost = "{host}"\n{keys}\n'


class TrackedSocket(socket.socket):
    """A socket that the code under test has to close."""

    def __init__(self, connected, dialled=None):
        super().__init__(fileno=connected.detach())
        self._dialled = dialled
        self.released = threading.Event()

    def getsockname(self):
        return self._dialled or super().getsockname()

    def close(self):
        super().close()
        self.released.set()


class FakeListeners:
    def __init__(self):
        self.connections, self._connections = anyio.create_memory_object_stream(math.inf)
        self.queries, self._queries = anyio.create_memory_object_stream(math.inf)
        self.replies = queue.Queue()

    async def accept(self):
        return await self._next(self._connections)

    async def receive_query(self):
        return await self._next(self._queries), ("guest", 53)

    async def _next(self, stream):
        try:
            return await stream.receive()
        except anyio.EndOfStream:
            raise anyio.ClosedResourceError from None

    def send_reply(self, packet, sender):
        self.replies.put(packet)

    def close(self):
        for stream in (self.connections, self.queries, self._connections, self._queries):
            stream.close()


class FakeUplink:
    def __init__(self):
        self.names = {}
        self.own = set()
        self.silent = set()
        self.servers = {}
        self.lookups = []
        self.dialled = []
        self.tracked = []

    def resolve(self, host):
        self.lookups.append(host)
        return [ip_address(each) for each in self.names.get(host, ())]

    def is_own(self, address):
        return str(address) in self.own

    async def connect(self, address, port):
        self.dialled.append(place := (str(address), port))
        if str(address) in self.silent:
            await anyio.sleep_forever()
        if place not in self.servers:
            raise OSError(errno.ECONNREFUSED, "no mock server is there")
        connected = await connect(ip_address("127.0.0.1"), self.servers[place].port)
        self.tracked.append(TrackedSocket(connected))
        return self.tracked[-1]


class FakeOwner:
    tenant, name, has_expired = "local", "box", False

    def __init__(self):
        self.permissions = NetworkPermissions()
        self.current_policy = None
        self.services = {}
        self.was_used = False

    def policy(self):
        return self.current_policy

    def peers(self):
        return self.services

    def on_traffic(self):
        self.was_used = True


class FakeMachine:
    """A peer, or a machine with an exposed port. Each of its ports leads to one mock server."""

    tenant = "local"

    def __init__(self, server):
        self.server = server
        self.calls = []
        self.outage = None
        self.tracked = []

    async def wake(self):
        self.calls.append("wake")

    async def connect(self, port, flow, *, localhost):
        self.calls.append((port, localhost))
        if self.outage:
            raise self.outage
        self.tracked.append(TrackedSocket(await connect(ip_address("127.0.0.1"), self.server.port)))
        return TcpStream(self.tracked[-1], flow)

    def on_traffic(self):
        pass


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname(), DEADLINE_S), listener.accept()[0]


def trusting(pem):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=pem)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


class Rig:
    def __init__(self, portal, home, public_authority, public_file, protocol):
        self.protocol = protocol
        self.call = portal.call
        self.uplink = FakeUplink()
        self.owner = FakeOwner()
        self.listeners = FakeListeners()
        self.public_authority = public_authority
        # Which of these two verifies a connection shows whether its TLS was terminated.
        self.trusts_public = trusting(public_authority.certificate_pem)
        self.trusts_proxy = None
        self.accepted = []
        self._to_close = []
        self._stats = TrafficStats()
        self._settings = HostSettings(presets={"@github": GITHUB}, ca_paths=(str(public_file),))
        self.serving, self.stop = portal.start_task(self._run, home)

    async def _run(self, home, task_status):
        async def read():
            return self._settings

        uplink = Uplink(self.uplink.resolve, self.uplink.is_own, self.uplink.connect)
        self.proxy = Proxy(home, SettingsCache(read, lambda work: None), uplink)
        self.gateway = Gateway(self.proxy, self.owner, 0)
        self.trusts_proxy = trusting(*(await self.proxy.guest_setup(self.owner.tenant)).values())
        if self.protocol == "h2":
            self.trusts_proxy.set_alpn_protocols(["h2"])
        with anyio.CancelScope() as scope, self.gateway.monitor.collecting(self._stats):
            task_status.started(lambda: self.call(scope.cancel))
            await self.gateway.serve(self.listeners)

    def close(self):
        self.stop()
        self.serving.result(DEADLINE_S)
        self.call(self.listeners.close)
        left_open = [each for each in self.accepted + self.uplink.tracked if each.fileno() >= 0]
        for each in left_open + self._to_close:
            each.close()
        assert not left_open

    def allow(self, *entries, offer=None, more="", **permissions):
        """Set the machine's egress and the policy, whose `[egress]` goes on with `more`."""
        text = f"[egress]\nallow = {list(entries if offer is None else offer)}\n{more}"
        policy = parse_policy(
            Path("policy.toml"), text.encode(), local=self.owner.tenant == "local"
        ).policy
        self.change(
            permissions=NetworkPermissions(allow=entries, **permissions), current_policy=policy
        )

    def change(self, **of_owner):
        def change():
            vars(self.owner).update(of_owner)
            self.gateway.review()

        self.call(change)

    def set_host(self, **settings):
        self.proxy.settings.current = replace(self.proxy.settings.current, **settings)

    def keep(self, closable):
        self._to_close.append(closable)
        return closable

    def server(self, handler=web, context=None):
        return self.keep(Server(handler, context))

    def serve(self, host, port=443, handler=web, *, at=None, tls=None, named=None, protocol=None):
        """Put a server in the outside, with TLS on port 443 unless told otherwise."""
        names = self.uplink.names
        at = at or (host if is_address(host) else str(PUBLIC + len(names)))
        at = names.setdefault(host, [at])[0]
        tls = port == 443 if tls is None else tls
        context = self.public_authority.context_for(named or host) if tls else None
        protocol = protocol or self.protocol
        if context:
            context.set_alpn_protocols([protocol])
        if handler and protocol == "h2":
            handler = in_http2(handler)
        server = self.uplink.servers[at, port] = self.server(handler, context)
        return server

    def send_query(self, name, kind="A"):
        self.call(self.listeners.queries.send_nowait, dns.message.make_query(name, kind).to_wire())

    def query(self, name, kind="A"):
        self.send_query(name, kind)
        return dns.message.from_wire(self.listeners.replies.get(timeout=DEADLINE_S))

    def lookup(self, name):
        answer = self.query(name).answer
        return answer[0][0].address if answer else None

    def dial(self, host, port, *, address=None):
        return self.connect(host, port, tls=False, address=address)

    def open(self, host, port=443, **how):
        connection = self.connect(host, port, **how)
        if self.protocol != "h2":
            return connection
        return Peer(connection, "https" if isinstance(connection.socket, ssl.SSLSocket) else "http")

    def connect(self, host, port=443, *, tls=None, trust=None, address=None):
        address = address or (host if is_address(host) else self.lookup(host))
        assert address, f"{host} does not resolve"
        ours, theirs = connected_pair()
        connection = self.keep(Connection(ours, host if port in WEB_PORTS else f"{host}:{port}"))
        if tls := port == 443 if tls is None else tls:
            # Before the gateway has it, since Python leaks a socket that it finds reset here.
            connection.wrap(trust or self.trusts_proxy, server_hostname=host)
        self.hand_over(theirs, address, port)
        if tls:
            connection.socket.do_handshake()
        return connection

    def hand_over(self, connected, address, port):
        """As a connection that the guest has made to that address."""
        self.accepted.append(tracked := TrackedSocket(connected, (address, port)))
        self.call(self.listeners.connections.send_nowait, tracked)

    def fetch(self, host, port=443, line="GET /", *headers, body=b"", **how):
        """The status of one request, or else `NO_NAME` or `RESET`."""
        if not (how.get("address") or is_address(host) or self.lookup(host)):
            return NO_NAME
        try:
            return self.open(host, port, **how).ask(line, *headers, body=body).status
        except CUT:
            return RESET

    def wait_released(self, *sockets):
        for each in sockets:
            assert each.released.wait(DEADLINE_S)
        self.call(anyio.lowlevel.checkpoint)

    @property
    def traffic(self):
        return self.call(self._stats.traffic)

    @property
    def rules_cited(self):
        return " | ".join(denial.rule for denial in self.traffic.denials)
