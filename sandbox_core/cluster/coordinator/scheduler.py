"""Asking Ray where machines should go."""

from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from sandbox_core.cluster.coordinator.ray_messages import Load, RayQuestion
from sandbox_core.cluster.coordinator.remote_node import Awake, NodeLostError, RemoteNode
from sandbox_core.engines.bundle import Size
from sandbox_core.errors import FirecellError, HostFullError

if TYPE_CHECKING:
    from sandbox_core.cluster.coordinator.members import Cluster

# A node that has the snapshot comes first, until it has this many more awake machines than another.
NEAR_LEAD = 4

_LEAST_LOAD = (1, 1)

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


class Scheduler:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._starting: set[_Starting] = set()

    def is_starting_on(self, node: RemoteNode) -> bool:
        return any(each.node is node for each in self._starting)

    def _awake(self) -> dict[RemoteNode, Awake]:
        """With those that are about to be."""
        awake = {node: node.awake for node in self._cluster.directory.nodes.values()}
        for each in self._starting:
            if each.node in awake:
                awake[each.node] = awake[each.node].plus(each.size, each.count)
        return awake

    def loads(self) -> dict[str, Load]:
        hosts, awake = self._cluster.ray.ids(), self._awake()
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
        await self._cluster.ray.wait_until_tried()
        if not self._cluster.ray.is_connected:
            raise _no_ray()
        hosts = self._cluster.ray.ids()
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

        def has_room(node: RemoteNode, awake: Awake) -> bool:
            """By its own limit, of which Ray knows nothing."""
            most_mib = node.inventory.max_awake_memory_mib
            return not count or awake.plus(size, count).memory_mib <= most_mib

        def among() -> list[list[RemoteNode]]:
            awake, nearby = self._awake(), near()
            roomy = [node for node in left if node in awake and has_room(node, awake[node])]
            most = min((awake[node].machines for node in roomy), default=0) + NEAR_LEAD
            return [[n for n in roomy if n in nearby and awake[n].machines < most], roomy]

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
        offered: dict[str | None, RemoteNode] = {}

        def question() -> RayQuestion:
            hosts = self._cluster.ray.ids()
            lists = [{hosts[n.name]: n for n in nodes if n.name in hosts} for nodes in among()]
            offered.update(pair for each in lists for pair in each.items())
            return RayQuestion(loads=self.loads(), wanted=wanted, among=list(map(list, lists)))

        if (answer := await self._cluster.ray.ask(question)) is None:
            raise _no_ray()
        if (node := offered.get(answer.placed_on)) is None:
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
