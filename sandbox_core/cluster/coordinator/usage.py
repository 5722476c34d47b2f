"""What each tenant has used, summed over the nodes, also those that are away or forgotten."""

from collections import defaultdict
from collections.abc import Iterable

from sandbox_core.store.tables import UsageRow
from sandbox_core.tenants.meter import Counter, this_month


class ClusterUsage:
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
