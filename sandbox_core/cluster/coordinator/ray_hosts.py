"""Ray's hosts: which there are, which has what node, and which have died."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anyio

from sandbox_core.cluster.coordinator.directory import Directory
from sandbox_core.cluster.coordinator.join_actor import NO_DAEMON
from sandbox_core.cluster.coordinator.members import Members
from sandbox_core.cluster.coordinator.ray_client import (
    Load,
    RayAnswer,
    RayClient,
    RayLostError,
    RayQuestion,
    open_ray,
)
from sandbox_core.cluster.coordinator.remote_node import RemoteNode
from sandbox_core.cluster.messages import Contact

logger = logging.getLogger(__name__)

_LOOK_S = 0.5
_LOOK_GAP_S = 0.02
_RECONNECT_S = 2
_JOIN_AGAIN_S = 2
# After any other failure than that no daemon runs. Each try may cost that host a new process.
_JOIN_AFTER_FAILURE_S = 10
_CONNECTING_WAIT_S = 10


@dataclass(eq=False)
class RayHosts:
    _address: str
    _certificate: str
    _log: Path
    _directory: Directory
    _members: Members

    def __post_init__(self) -> None:
        self._ray: RayClient | None = None
        self._asking = anyio.Lock(fast_acquire=True)
        # These three are by Ray's id for a living host. The first has the name of its node.
        self._nodes: dict[str, str] = {}
        self._join_at: dict[str, float] = {}
        self.failures: dict[str, str] = {}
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

    def ids(self) -> dict[str, str]:
        """Ray's id for the host of each node, by that node's name."""
        return {name: host for host, name in self._nodes.items()}

    async def place(
        self, wanted: Load, among: Callable[[], list[list[RemoteNode]]]
    ) -> RemoteNode | None:
        """Ray chooses among the first list of nodes that has room. Raises RayLostError."""
        async with self._asking:
            if self._ray is None:
                raise RayLostError
            ids = self.ids()
            lists = [{ids[n.name]: n for n in nodes if n.name in ids} for nodes in among()]
            question = RayQuestion(loads=self._loads(), wanted=wanted, among=list(map(list, lists)))
            # Shielded, or each caller who gives up would cost everybody the driver.
            with anyio.CancelScope(shield=True):
                host = (await self._ray.ask(question)).placed_on
        return next((each[host] for each in lists if host in each), None)

    def _loads(self) -> dict[str, Load]:
        hosts, nodes = self.ids(), self._directory.nodes.values()
        return {hosts[node.name]: node.awake[1:] for node in nodes if node.name in hosts}

    async def wait_until_tried(self) -> None:
        with anyio.move_on_after(_CONNECTING_WAIT_S):
            await self.has_tried.wait()

    def hurry(self) -> None:
        """Ray takes a moment to count what has been freed, so it should hear of that early."""
        self._news.set()

    async def run(self) -> None:
        while True:
            try:
                async with open_ray(self._address, self._certificate, self._log) as ray:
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
        answer = await ray.ask(RayQuestion(loads={}))
        logger.info("Connected to Ray")
        self._ray, self.problem, self.has_connected = ray, None, True
        if self.has_tried.is_set():
            self.has_tried = anyio.Event()
        patience_ends = anyio.current_time() + _CONNECTING_WAIT_S
        while True:
            await self._take(answer, patience_ends)
            with anyio.move_on_after(_LOOK_S):
                await self._news.wait()
                await anyio.sleep(_LOOK_GAP_S)
            self._news = anyio.Event()
            async with self._asking:
                answer = await ray.ask(RayQuestion(loads=self._loads(), join=self._to_join()))

    async def _take(self, answer: RayAnswer, patience_ends: float) -> None:
        alive = answer.hosts.keys()
        for host in self._nodes.keys() - alive:
            if node := self._directory.nodes.get(self._nodes.pop(host)):
                node.doubt()
        self._join_at = {host: self._join_at.get(host, -math.inf) for host in alive}
        self.failures = {host: why for host, why in self.failures.items() if host in alive}
        self._other_addresses = {h: each for h, each in self._other_addresses.items() if h in alive}
        for host, result in answer.joined.items():
            await self._take_join(host, answer.hosts[host], result.outcome)
            if result.ip_addresses:
                self._other_addresses[host] = result.ip_addresses
        is_all_tried = -math.inf not in (self._join_at[h] for h in alive - self._nodes.keys())
        if is_all_tried or anyio.current_time() > patience_ends:
            self.has_tried.set()
        addresses = sorted(set(answer.hosts.values()).union(*self._other_addresses.values()) - {""})
        # Not before, or a part of the list would replace the whole one that each node has.
        if self.has_tried.is_set() and addresses != self._directory.ip_addresses:
            self._directory.ip_addresses = addresses
            self._directory.announce_change()

    async def _take_join(self, host: str, ip_address: str, result: Contact | str) -> None:
        self._join_at[host] = anyio.current_time() + _JOIN_AGAIN_S
        refusal = await self._members.add(result) if isinstance(result, Contact) else result
        if refusal is None and isinstance(result, Contact):
            self._nodes[host] = result.name
            self.failures.pop(host, None)
            return
        wait_s = _JOIN_AGAIN_S if refusal == NO_DAEMON else _JOIN_AFTER_FAILURE_S
        self._join_at[host] = anyio.current_time() + wait_s
        failure = f"Ray's host at {ip_address} has no node. {refusal}"
        if failure != self.failures.get(host):
            self.failures[host] = failure
            logger.log(logging.INFO if refusal == NO_DAEMON else logging.WARNING, "%s", failure)

    def _to_join(self) -> list[str]:
        """Also a node that does not answer, since it may have a new address."""
        reachable = {node.name for node in self._directory.reachable()}
        return [
            host
            for host, due in self._join_at.items()
            if self._nodes.get(host) not in reachable and due <= anyio.current_time()
        ]
