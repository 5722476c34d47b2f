"""A real Ray cluster in a namespace with no uplink: a head, three nodes and a coordinator."""

import json
import selectors
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import httpx2
import psutil

from benchmarks.ray_hosts import HEAD, NODE_IP_ADDRESSES, ray_environment, ray_start
from sandbox_core.api import Caller
from sandbox_core.api.cluster import DrainNode, GetCluster, UndrainNode
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.messages import Contact
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.rpc.client import SocketHost
from tests.support import processes
from tests.support.clock import scaled
from tests.support.homes import FIRECELL, open_home
from tests.support.hosted import Rest, Served, eventually, new_token, set_policy
from tests.support.island import open_island

TENANT = "acme"

_TABLES = '[ingress]\nallow = true\n[networks]\nallow = ["data"]'
# So that Ray declares a host dead within seconds.
_QUICK_VERDICTS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


def kill_tree(process):
    tree = [psutil.Process(process.pid)]
    tree += tree[0].children(recursive=True)
    for each in tree:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait(scaled(30))
    processes.assert_gone(tree[1:])


class RayHost:
    """What `ray start` runs on one host."""

    def __init__(self, island, directory, environment, ip_address, *flags):
        self.ip_address = ip_address
        self._command = island.command(*ray_start(ip_address, *flags), cwd="/")
        self._environment = environment
        self._log = directory / f"{ip_address or 'head'}.out"
        self._process = None

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def has_started():
            assert self._process.poll() is None, self._log.read_text()
            return "Ray runtime started" in self._log.read_text()

        eventually(has_started, 120)

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def kill(self):
        if self.is_running:
            kill_tree(self._process)


class Node:
    def __init__(self, sandbox, ray):
        self.sandbox = sandbox
        self.ray = ray
        self.name = None

    def start_daemon(self):
        self.sandbox.cli("daemon", "start")

    def kill(self):
        """Its daemon and its part of Ray. Its VMMs outlive both."""
        self.sandbox.kill_daemon()
        self.ray.kill()

    def contact(self):
        identity = TlsIdentity.open(self.sandbox.home.node, "")
        address = json.loads((self.sandbox.home.node / "membership.json").read_text())["address"]
        return Contact(name=identity.name, address=address, certificate=identity.certificate)

    def machines(self):
        """By its own store."""
        return {name for (name,) in self.sandbox.query("SELECT name FROM machines")}


class Cluster:
    def __init__(self, island, directory, stack):
        self.island = island
        self.directory = directory
        self.ray_environment = ray_environment(directory) | _QUICK_VERDICTS
        self.coordinator = self._home(stack)
        self.coordinator.environment |= self.ray_environment
        self.served = None
        self.head = RayHost(island, directory, self.coordinator.environment, None, "--num-cpus=0")
        self.nodes = []
        for ip_address in NODE_IP_ADDRESSES:
            sandbox = self._home(stack)
            environment = sandbox.environment | self.ray_environment
            flags = ("--num-cpus=2", f"--memory={2 * 2**30}")
            self.nodes.append(
                Node(sandbox, RayHost(island, directory, environment, ip_address, *flags))
            )
        self._port = stack.enter_context(bridge(island))
        self.ingress_port = stack.enter_context(bridge(island))

    def _home(self, stack):
        sandbox = stack.enter_context(open_home())
        sandbox.command = self.island.command(*FIRECELL, cwd=sandbox.path.parent)
        return sandbox

    def start_ray(self):
        # In turn, since on one machine they would race for the names of their sockets.
        for host in (self.head, *(node.ray for node in self.nodes)):
            if not host.is_running:
                host.start()

    def kill_ray(self):
        for host in (self.head, *(node.ray for node in self.nodes)):
            host.kill()

    def start_coordinator(self):
        flags = ("--listen", f"127.0.0.1:{self._port}", "--cluster", HEAD)
        command = [*self.coordinator.command, "serve", *flags]
        process = subprocess.Popen(
            command, env=self.coordinator.environment, stderr=subprocess.PIPE, text=True
        )
        self.served = Served(self.coordinator, process, None)
        self.served.wait_until_listening()
        (self.coordinator.home.coordinator / "ingress.port").write_text(str(self.ingress_port))

    def stop_coordinator(self, signal_number=signal.SIGTERM):
        if (served := self.served) is not None:
            self.served = None
            served.process.send_signal(signal_number)
            with served.process:
                served.close()
            print("".join(served.log)[-8000:])
            assert served.faults() == []
            assert served.process.returncode in (0, -signal.SIGKILL)

    def rest(self, tenant):
        """The caller closes it. It works on when the coordinator is started again."""
        return Rest(**self.served.client_options(new_token(self.coordinator, tenant)))

    def set_policy(self, limits="", more="", tenant=TENANT):
        set_policy(self.coordinator, tenant, limits, f"{_TABLES}\n{more}")

    def operator(self, *arguments, **options):
        return self.coordinator.cli(*arguments[:2], "--tenant", TENANT, *arguments[2:], **options)

    def ask(self, sandbox, request, operator=True):
        """On the socket in that home. In a thread, since the test may have a loop of its own."""
        call = (SocketHost(sandbox.home).call, TENANT, request, ignore_progress)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(anyio.run, *call, Caller(operator=operator)).result()

    @contextmanager
    def only(self, *nodes):
        """Within the block, new machines go to these. The others must have none."""
        others = [node for node in self.nodes if node not in nodes]
        for node in others:
            assert self.ask(self.coordinator, DrainNode(name=node.name)).moved == {}
        try:
            yield
        finally:
            for node in others:
                self.ask(self.coordinator, UndrainNode(name=node.name))

    def status(self):
        return self.ask(self.coordinator, GetCluster())

    def states(self):
        return {each.node: each.state for each in self.status().nodes}

    def restore(self):
        """Start whatever a test has ended, and take back what it has changed."""
        self.set_policy()
        if not self.head.is_running:
            self.kill_ray()
        self.start_ray()
        for node in self.nodes:
            if node.sandbox.daemon() is None:
                node.start_daemon()
        if self.served is None:
            self.start_coordinator()
        eventually(lambda: len(self.states()) == len(self.nodes), 120)
        for each in self.status().nodes:
            self.ask(self.coordinator, UndrainNode(name=each.node))
        self.wait_until_ready()

    def wait_until_ready(self):
        eventually(lambda: list(self.states().values()) == ["ready"] * len(self.nodes), 120)
        names = {each.address.partition(":")[0]: each.node for each in self.status().nodes}
        for node in self.nodes:
            node.name = names[node.ray.ip_address]

    def one_on_each(self, client):
        """The paths of new machines, in the order of the nodes."""
        made = []
        with ThreadPoolExecutor(len(self.nodes)) as threads:
            # Ray may still count machines that have just been destroyed.
            while missing := set(self.nodes) - set(map(self.node_of, made)):
                assert len(made) < 4 * len(self.nodes)
                made += threads.map(lambda _: client.create(), missing)
        by_node = {self.node_of(machine): machine for machine in made}
        for machine in set(made) - set(by_node.values()):
            client.ok("DELETE", machine)
        return [by_node[node] for node in self.nodes]

    def visit(self, url):
        """The answer of an exposed port."""
        address = f"http://127.0.0.1:{self.ingress_port}/"
        headers = {"Host": urlsplit(url).netloc}
        return httpx2.get(address, headers=headers, trust_env=False, timeout=scaled(60))

    def node_of(self, machine):
        """`machine` is a name, or a path that ends in one."""
        (node,) = [each for each in self.nodes if machine.rpartition("/")[2] in each.machines()]
        return node


@contextmanager
def open_cluster():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        cluster = Cluster(stack.enter_context(open_island()), directory, stack)
        stack.callback(cluster.kill_ray)
        stack.callback(cluster.stop_coordinator)
        for node in cluster.nodes:
            node.start_daemon()
        cluster.start_ray()
        cluster.start_coordinator()
        cluster.wait_until_ready()
        yield cluster


@contextmanager
def bridge(island):
    """A port of this loopback that leads to the same one of the island's."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), island.new_socket() as inner:
                inner.connect(("127.0.0.1", port))
                _join(self.request, inner)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Server(("127.0.0.1", 0), Handler) as server:
        port = server.server_address[1]
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        try:
            yield port
        finally:
            server.shutdown()
            thread.join()


def _join(one, other):
    """Until either ends."""
    with selectors.DefaultSelector() as selector:
        for source, sink in ((one, other), (other, one)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(source, selectors.EVENT_READ, sink)
        while True:
            for key, _ in selector.select():
                if not (data := key.fileobj.recv(2**16)):
                    return
                key.data.sendall(data)
