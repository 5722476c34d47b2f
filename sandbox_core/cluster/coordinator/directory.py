"""Where each machine and snapshot is, and what has been used, by the nodes' last reports."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sandbox_core.api import Caller
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.cluster.inventory import InventoryMachine
from sandbox_core.engines.bundle import Size
from sandbox_core.errors import not_ready
from sandbox_core.machines.refusals import no_such_saved_state
from sandbox_core.store.tables import SavedRow, UsageRow
from sandbox_core.tenants.meter import Counter, this_month


class Placed(NamedTuple):
    node: RemoteNode
    machine: InventoryMachine

    def is_visible_to(self, caller: Caller) -> bool:
        machine = self.machine
        return caller.can_see(machine.id, machine.ancestors, machine.permissions)

    def standing(self) -> tuple[bool, bool]:
        """Of two copies of one machine, the greater is the real one."""
        return self.machine.id not in self.node.handed_over, self.node.is_reachable


class Snapshot(NamedTuple):
    row: SavedRow
    # Those that have a copy.
    nodes: list[RemoteNode]

    def sources(self) -> list[RemoteNode]:
        if not (reachable := [node for node in self.nodes if node.is_reachable]):
            raise NodeLostError(was_sent=False)
        return reachable


class ClusterUsage:
    """Summed over the nodes, also those that are away or forgotten."""

    def __init__(self) -> None:
        # By tenant, month and counter, and then by node.
        self._amounts = defaultdict[tuple[str, str, str], dict[str, float]](dict)

    def take(self, node: str, rows: Iterable[UsageRow]) -> None:
        for tenant, month, counter, amount in rows:
            self._amounts[tenant, month, counter][node] = amount

    def amount(self, tenant: str, month: str, counter: Counter) -> float:
        return sum(self._amounts.get((tenant, month, counter), {}).values())

    def machine_s_beside(self, tenant: str, node: str) -> float:
        by_node = self._amounts.get((tenant, this_month(), "machine_s"), {})
        return sum(amount for name, amount in by_node.items() if name != node)

    def tenants(self, month: str) -> set[str]:
        return {tenant for tenant, each, _ in self._amounts if each == month}

    def nodes(self, tenant: str) -> set[str]:
        return {node for key, each in self._amounts.items() if key[0] == tenant for node in each}

    def forget(self, tenant: str) -> None:
        for key in [key for key in self._amounts if key[0] == tenant]:
            del self._amounts[key]


class Directory:
    def __init__(self) -> None:
        self.nodes: dict[str, RemoteNode] = {}
        # When each was deleted, by its bundle. Some node may still have a copy.
        self.deleted_snapshots: dict[str, float] = {}
        # Of all of Ray's hosts, with a daemon or not.
        self.ip_addresses: list[str] = []
        self.usage = ClusterUsage()
        self.listeners: list[Callable[[], None]] = []

    def announce_change(self) -> None:
        for listener in self.listeners:
            listener()

    def nodes_of(self, tenant: str) -> list[RemoteNode]:
        return [node for node in self.reachable() if tenant in node.tenants]

    def reachable(self) -> list[RemoteNode]:
        return [node for node in self.nodes.values() if node.is_reachable]

    def machines(self, tenant: str) -> list[Placed]:
        """Oldest first."""
        found = real(
            Placed(node, machine)
            for node in self.nodes.values()
            for machine in node.machines.get(tenant, {}).values()
        )
        return sorted(found, key=lambda each: each.machine.created_at)

    def sizes(self, tenant: str) -> dict[str, Size]:
        """By name. This is on the way of every create, so it builds nothing for each machine."""
        sizes, now = dict[str, Size](), time.time()
        for node in self.nodes.values():
            for name, machine in node.machines.get(tenant, {}).items():
                if node.is_reachable or not machine.has_expired(now):
                    sizes[name] = machine.manifest.size
        return sizes

    def visible(self, tenant: str, caller: Caller) -> list[Placed]:
        return [each for each in self.machines(tenant) if each.is_visible_to(caller)]

    def find(self, tenant: str, name: str, caller: Caller) -> Placed | None:
        copies = [
            Placed(node, node.machines[tenant][name])
            for node in self.nodes.values()
            if name in node.machines.get(tenant, ())
        ]
        found = [each for each in real(copies) if each.is_visible_to(caller)]
        running = [each for each in copies if all(each.standing())]
        if found and max(len(found), len(running)) > 1:
            raise not_ready(
                f"More than one host has a machine `{name}`. Ask the operator to remove one, on "
                "its own node; `firecell cluster status --json` shows where they are."
            )
        return found[0] if found else None

    def is_reachable(self, placed: Placed) -> bool:
        """One that has been handed over is stuck until the node that it went to has answered."""
        target = self.nodes.get(placed.node.handed_over.get(placed.machine.id, ""))
        return placed.node.is_reachable and (target is None or target.is_reachable)

    def snapshots(self, tenant: str) -> list[Snapshot]:
        """Oldest first."""
        found: dict[str, Snapshot] = {}
        for node in self.nodes.values():
            for row in node.inventory.snapshots:
                if row.tenant == tenant and row.bundle not in self.deleted_snapshots:
                    found.setdefault(row.bundle, Snapshot(row, [])).nodes.append(node)
        return sorted(found.values(), key=lambda each: each.row.created_at)

    def snapshot(self, tenant: str, name: str) -> Snapshot:
        """Hosts that were once apart may each have one of this name. The oldest is then meant."""
        snapshots = self.snapshots(tenant)
        for each in snapshots:
            if each.row.name == name:
                return each
        raise no_such_saved_state("snapshot", name, [each.row.name for each in snapshots])

    def saved_states(self, tenant: str) -> dict[tuple[str, str], tuple[int, list[RemoteNode]]]:
        """The bytes and nodes of each, by its machine's id (none for a snapshot) and its name."""
        found = {("", row.name): (row.size_bytes, nodes) for row, nodes in self.snapshots(tenant)}
        for node, machine in self.machines(tenant):
            for name, size_bytes in machine.checkpoints.items():
                found[machine.id, name] = size_bytes, [node]
        return found


def real(copies: Iterable[Placed]) -> list[Placed]:
    """One for each machine, but none that has expired on an unreachable node, which destroys it."""
    best, now = dict[str, Placed](), time.time()
    for each in copies:
        if each.node.is_reachable or not each.machine.has_expired(now):
            other = best.setdefault(each.machine.id, each)
            if other is not each and each.standing() > other.standing():
                best[each.machine.id] = each
    return list(best.values())
