"""What the front does for each request that it does not simply pass on to a machine's node."""

from sandbox_core.cluster.coordinator.handlers import making, nodes, passing_on, reports, saving
from sandbox_core.cluster.coordinator.handlers.base import Call, handlers

__all__ = ["Call", "handlers", "making", "nodes", "passing_on", "reports", "saving"]
