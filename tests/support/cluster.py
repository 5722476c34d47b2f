"""A real Ray cluster in a namespace with no uplink: a head, three nodes and a front."""

import json
import selectors
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.ray_hosts import HEAD, NODE_IP_ADDRESSES, ray_environment, ray_start
from sandbox_core.deadlines import scaled
from tests.support import processes
from tests.support.homes import FIRECELL, open_home
from tests.support.hosted import Served, eventually
from tests.support.island import open_island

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

    def kill(self):
        if self._process is not None and self._process.poll() is None:
            kill_tree(self._process)


class Node:
    def __init__(self, sandbox, ray):
        self.sandbox = sandbox
        self.ray = ray
        self.name = None

    def start_daemon(self):
        self.sandbox.cli("daemon", "start")

    def machines(self):
        """By its own store."""
        return {name for (name,) in self.sandbox.query("SELECT name FROM machines")}


class Cluster:
    def __init__(self, island, directory, stack):
        self.island = island
        self.directory = directory
        self.ray_environment = ray_environment(directory) | _QUICK_VERDICTS
        self.front = self._home(stack)
        self.front.environment |= self.ray_environment
        self.served = None
        self.head = RayHost(island, directory, self.front.environment, None, "--num-cpus=0")
        self.nodes = []
        for ip_address in NODE_IP_ADDRESSES:
            sandbox = self._home(stack)
            environment = sandbox.environment | self.ray_environment
            flags = ("--num-cpus=2", f"--memory={8 * 2**30}")
            self.nodes.append(
                Node(sandbox, RayHost(island, directory, environment, ip_address, *flags))
            )
        self._port = stack.enter_context(bridge(island))
        self._ingress_port = stack.enter_context(bridge(island))

    def _home(self, stack):
        sandbox = stack.enter_context(open_home())
        sandbox.command = self.island.command(*FIRECELL, cwd=sandbox.path.parent)
        return sandbox

    def start_ray(self):
        # In turn, since on one machine they would race for the names of their sockets.
        for host in (self.head, *(node.ray for node in self.nodes)):
            host.start()

    def kill_ray(self):
        for host in (self.head, *(node.ray for node in self.nodes)):
            host.kill()

    def start_front(self):
        flags = ("--listen", f"127.0.0.1:{self._port}", "--cluster", HEAD)
        command = [*self.front.command, "serve", *flags]
        process = subprocess.Popen(
            command, env=self.front.environment, stderr=subprocess.PIPE, text=True
        )
        self.served = Served(self.front, process, None)
        self.served.wait_until_listening()
        (self.front.home.front / "ingress.port").write_text(str(self._ingress_port))

    def stop_front(self, signal_number=signal.SIGTERM):
        if (served := self.served) is not None:
            self.served = None
            served.process.send_signal(signal_number)
            with served.process:
                served.close()
            print("".join(served.log)[-8000:])
            assert served.faults() == []
            assert served.process.returncode in (0, -signal.SIGKILL)

    def status(self):
        return json.loads(self.front.cli("cluster", "status", "--json", check=False).stdout)

    def states(self):
        return {each["node"]: each["state"] for each in self.status()["nodes"]}

    def wait_until_ready(self):
        eventually(lambda: list(self.states().values()) == ["ready"] * len(self.nodes), 120)
        names = {each["address"].partition(":")[0]: each["node"] for each in self.status()["nodes"]}
        for node in self.nodes:
            node.name = names[node.ray.ip_address]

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
        stack.callback(cluster.stop_front)
        for node in cluster.nodes:
            node.start_daemon()
        cluster.start_ray()
        cluster.start_front()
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
