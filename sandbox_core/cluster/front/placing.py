"""What Ray does for the front: it lists the hosts, tells of their deaths, and places machines."""

import logging
import math
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import anyio

from sandbox_core.cluster.front.envoy import NO_DAEMON
from sandbox_core.cluster.front.ray_client import RayClient, RayLostError, open_ray
from sandbox_core.cluster.front.ray_messages import Answer, Load, Question
from sandbox_core.cluster.front.remote_node import Awake, NodeLostError, RemoteNode
from sandbox_core.cluster.messages import Contact
from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError, HostFullError
from sandbox_core.vmm.bundle import Size

if TYPE_CHECKING:
    from sandbox_core.cluster.front.cluster import Cluster

logger = logging.getLogger(__name__)

# A node that has the snapshot comes first, until it has this many more awake machines than another.
NEAR_LEAD = 4

_LEAST_LOAD = (1, 1)
_LOOK_S = 0.5
_LOOK_GAP_S = 0.02
_RECONNECT_S = 2
_JOIN_AGAIN_S = 2
# After any other failure than that no daemon runs. Each try may cost that host a new process.
_JOIN_AFTER_FAILURE_S = 10
_CONNECTING_WAIT_S = 10

_T = TypeVar("_T")


class NotHereError(Exception):
    """Nothing was made on that node, so another can be tried."""

    def __init__(self, why: FirecellError) -> None:
        self.why = why


@contextmanager
def or_elsewhere() -> Iterator[None]:
    try:
        yield
    except FirecellError as error:
        raise NotHereError(error) from None


@dataclass(frozen=True, eq=False)
class _Starting:
    node: RemoteNode
    size: Size
    count: int


class Placing:
    def __init__(self, cluster: "Cluster", address: str) -> None:
        self._cluster = cluster
        self._address = address
        self._ray: RayClient | None = None
        self._asking = anyio.Lock(fast_acquire=True)
        # These three are by Ray's id for a living host. The first has the name of its node.
        self._nodes: dict[str, str] = {}
        self._join_at: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._starting: set[_Starting] = set()
        self.ip_addresses: list[str] = []
        # Those of each host's other interfaces.
        self._other_addresses: dict[str, list[str]] = {}
        self._news = anyio.Event()
        self.problem: str | None = None
        self.has_connected = False
        # Set once each host has been tried, or Ray could not be reached.
        self.has_tried = anyio.Event()

    @property
    def is_connected(self) -> bool:
        return self._ray is not None

    def is_in_ray(self, node: RemoteNode) -> bool:
        return node.name in self._nodes.values()

    def is_starting_on(self, node: RemoteNode) -> bool:
        return any(each.node is node for each in self._starting)

    def refusals(self) -> list[str]:
        return list(self._failures.values())

    def hurry(self) -> None:
        """Ray takes a moment to count what has been freed, so it should hear of that early."""
        self._news.set()

    async def run(self) -> None:
        certificate, log = self._cluster.identity.certificate, self._cluster.home.front / "ray.log"
        while True:
            try:
                async with open_ray(self._address, certificate, log) as ray:
                    await self._follow(ray)
            except Exception as error:
                if str(error) != self.problem:
                    is_fault = not isinstance(error, RayLostError)
                    logger.warning("Ray cannot be reached: %s", error, exc_info=is_fault)
                self.problem = str(error)
            finally:
                self._ray = None
            self.has_tried.set()
            await anyio.sleep(_RECONNECT_S)

    async def _follow(self, ray: RayClient) -> None:
        self._join_at = {}
        # Without the lock, since connecting can take long, and no other can ask yet.
        answer = await ray.ask(Question(loads={}))
        logger.info("Connected to Ray")
        self._ray, self.problem, self.has_connected = ray, None, True
        if self.has_tried.is_set():
            self.has_tried = anyio.Event()
        patience_ends = anyio.current_time() + scaled(_CONNECTING_WAIT_S)
        while True:
            await self._take(answer, patience_ends)
            with anyio.move_on_after(_LOOK_S):
                await self._news.wait()
                await anyio.sleep(_LOOK_GAP_S)
            self._news = anyio.Event()
            async with self._asking:
                answer = await ray.ask(Question(loads=self._loads(), join=self._to_join()))

    async def _take(self, answer: Answer, patience_ends: float) -> None:
        cluster, alive = self._cluster, {host.id for host in answer.hosts if host.is_alive}
        for host in self._nodes.keys() - alive:
            if syncing := cluster.syncing.get(self._nodes.pop(host)):
                syncing.doubt()
        self._join_at = {host: self._join_at.get(host, -math.inf) for host in alive}
        self._failures = {host: why for host, why in self._failures.items() if host in alive}
        for each in answer.hosts:
            if each.id in answer.joined:
                await self._take_joining(each.id, each.ip_address, answer.joined[each.id].outcome)
        is_all_tried = -math.inf not in (self._join_at[h] for h in alive - self._nodes.keys())
        if is_all_tried or anyio.current_time() > patience_ends:
            self.has_tried.set()
        self._take_addresses(answer, alive)

    def _take_addresses(self, answer: Answer, alive: set[str]) -> None:
        told = {
            host: each.ip_addresses for host, each in answer.joined.items() if each.ip_addresses
        }
        others = self._other_addresses | told
        self._other_addresses = {host: each for host, each in others.items() if host in alive}
        own = {host.ip_address for host in answer.hosts if host.is_alive} - {""}
        addresses = sorted(own.union(*self._other_addresses.values()))
        # Not before, or a part of the list would replace the whole one that each node has.
        if self.has_tried.is_set() and addresses != self.ip_addresses:
            self.ip_addresses = addresses
            self._cluster.on_change()

    async def _take_joining(self, host: str, ip_address: str, result: Contact | str) -> None:
        self._join_at[host] = anyio.current_time() + _JOIN_AGAIN_S
        refusal = await self._cluster.add(result) if isinstance(result, Contact) else result
        if refusal is None and isinstance(result, Contact):
            self._nodes[host] = result.name
            self._failures.pop(host, None)
            return
        wait_s = _JOIN_AGAIN_S if refusal == NO_DAEMON else _JOIN_AFTER_FAILURE_S
        self._join_at[host] = anyio.current_time() + wait_s
        failure = f"Ray's host at {ip_address} has no node. {refusal}"
        if failure != self._failures.get(host):
            self._failures[host] = failure
            logger.log(logging.INFO if refusal == NO_DAEMON else logging.WARNING, "%s", failure)

    def _to_join(self) -> list[str]:
        """Also a node that does not answer, since it may have a new address."""
        reachable = {node.name for node in self._cluster.directory.reachable()}
        return [
            host
            for host, due in self._join_at.items()
            if self._nodes.get(host) not in reachable and due <= anyio.current_time()
        ]

    def _awake(self) -> dict[RemoteNode, Awake]:
        """With those that are about to be."""
        awake = {node: node.awake for node in self._cluster.directory.nodes.values()}
        for each in self._starting:
            if each.node in awake:
                awake[each.node] = awake[each.node].plus(each.size, each.count)
        return awake

    def _hosts(self) -> dict[str, str]:
        return {name: host for host, name in self._nodes.items()}

    def _loads(self) -> dict[str, Load]:
        hosts, awake = self._hosts(), self._awake()
        return {hosts[n.name]: (a.vcpus, a.memory_mib) for n, a in awake.items() if n.name in hosts}

    @contextmanager
    def counting(self, node: RemoteNode, size: Size, count: int) -> Iterator[None]:
        """Until the node's inventory has these machines."""
        starting = _Starting(node, size, count)
        self._starting.add(starting)
        try:
            yield
        finally:
            self._starting.remove(starting)

    async def open_nodes(self) -> list[RemoteNode]:
        """Those that may be given machines. There is at least one."""
        with anyio.move_on_after(scaled(_CONNECTING_WAIT_S)):
            await self.has_tried.wait()
        if self._ray is None:
            raise _no_ray()
        hosts = self._hosts()
        nodes = [n for n in self._cluster.directory.reachable() if n.name in hosts]
        if not (nodes := [node for node in nodes if not node.is_drained]):
            raise FirecellError(
                "not_ready",
                "No host of the cluster can take a machine now. Try again later, or ask the "
                "operator to look at `firecell cluster status`.",
            )
        return nodes

    async def on_some_node(
        self,
        nodes: Sequence[RemoteNode],
        size: Size,
        count: int,
        attempt: Callable[[RemoteNode], Awaitable[_T]],
        near: Callable[[], Container[RemoteNode]] = tuple,
    ) -> _T:
        """Where Ray says. Another is tried only when it is certain that the last has made nothing.

        With a `count` of 0, nothing will wake there, and it need not have the room.
        """
        left, failure = list(nodes), None
        wanted = (count * size.vcpus, count * size.memory_mib) if count else _LEAST_LOAD

        def among() -> list[list[RemoteNode]]:
            awake, nearby = self._awake(), near()
            # By each node's own limit, of which Ray knows nothing.
            roomy = [
                node
                for node in left
                if node in awake
                and (
                    not count
                    or awake[node].plus(size, count).memory_mib
                    <= node.inventory.max_awake_memory_mib
                )
            ]
            most = min((awake[node].machines for node in roomy), default=0) + NEAR_LEAD
            return [
                [node for node in roomy if node in nearby and awake[node].machines < most],
                roomy,
            ]

        while left or failure is None:
            node = await self._place(wanted, among)
            left.remove(node)
            if node.is_drained:  # Since it was listed.
                continue
            with self.counting(node, size, count):
                try:
                    return await attempt(node)
                except NotHereError as error:
                    failure = error.why
                except HostFullError as error:
                    failure = error
                except NodeLostError as error:
                    if error.was_sent:
                        raise
                    failure = error
        raise failure

    async def _place(self, wanted: Load, among: Callable[[], list[list[RemoteNode]]]) -> RemoteNode:
        """Ray chooses among the first list of nodes that has room. Raises HostFullError."""
        async with self._asking:
            hosts = self._hosts()
            lists = [[node for node in nodes if node.name in hosts] for nodes in among()]
            question = Question(
                loads=self._loads(),
                wanted=wanted,
                among=[[hosts[node.name] for node in nodes] for nodes in lists],
            )
            answer = None
            # Shielded, or each caller who gives up would cost everybody the driver.
            with anyio.CancelScope(shield=True), suppress(RayLostError):
                answer = await self._ray.ask(question) if self._ray else None
        if answer is None:
            raise _no_ray()
        node = next((n for each in lists for n in each if hosts[n.name] == answer.placed_on), None)
        if node is None:
            raise HostFullError(
                "limit_reached",
                "No host of the cluster that can run this has room for it. Destroy or hibernate "
                "a machine, ask for fewer or smaller ones, or try again later.",
            )
        return node


def _no_ray() -> FirecellError:
    return FirecellError(
        "not_ready",
        "No machine can be placed, since the cluster's scheduler cannot be reached. Those that "
        "you have work on, and can be forked. Try again later.",
    )
