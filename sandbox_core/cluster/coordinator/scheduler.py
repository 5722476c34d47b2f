"""Asking Ray where machines should go."""

from collections.abc import Awaitable, Callable, Container, Sequence
from typing import TypeVar

from sandbox_core.cluster.coordinator.directory import Directory
from sandbox_core.cluster.coordinator.ray_client import Load, RayLostError
from sandbox_core.cluster.coordinator.ray_hosts import RayHosts
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, NotHereError, RemoteNode
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.errors import FirecellError, HostFullError, not_ready

# A node that has the snapshot comes first, until it has this many more awake machines than another.
NEAR_LEAD = 4

_LEAST_LOAD = (1, 1)

_T = TypeVar("_T")


class Scheduler:
    def __init__(self, directory: Directory, ray: RayHosts) -> None:
        self._directory = directory
        self._ray = ray

    async def open_nodes(self) -> list[RemoteNode]:
        """Those that may be given machines. There is at least one."""
        await self._ray.wait_until_tried()
        if not self._ray.is_connected:
            raise _no_ray()
        hosts = self._ray.ids()
        nodes = [n for n in self._directory.reachable() if n.name in hosts and not n.is_drained]
        if not nodes:
            raise not_ready(
                "No host of the cluster can take a machine now. Try again later, or ask the "
                "operator to look at `firecell cluster status`."
            )
        return nodes

    async def targets(self, manifest: Manifest, source: RemoteNode) -> list[RemoteNode]:
        """The open nodes on which memory that `source` has saved would load."""
        return [
            n for n in await self.open_nodes() if n is not source and n.can_take(manifest, source)
        ]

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

        def has_room(node: RemoteNode) -> bool:
            """By its own limit, of which Ray knows nothing."""
            most_mib = node.inventory.max_awake_memory_mib
            return not count or node.awake.memory_mib + wanted[1] <= most_mib

        def among() -> list[list[RemoteNode]]:
            roomy, nearby = list(filter(has_room, left)), near()
            most = min((node.awake.machines for node in roomy), default=0) + NEAR_LEAD
            return [[n for n in roomy if n in nearby and n.awake.machines < most], roomy]

        while left or failure is None:
            node = await self._place(wanted, among)
            left.remove(node)
            if node.is_drained:  # Since it was listed.
                continue
            with node.counting([size] * count):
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
        try:
            node = await self._ray.place(wanted, among)
        except RayLostError:
            raise _no_ray() from None
        if node is None:
            raise HostFullError(
                "limit_reached",
                "No host of the cluster that can run this has room for it. Destroy or hibernate "
                "a machine, ask for fewer or smaller ones, or try again later.",
            )
        return node


def _no_ray() -> FirecellError:
    return not_ready(
        "No machine can be placed, since the cluster's scheduler cannot be reached. Those that "
        "you have work on, and can be forked. Try again later."
    )
