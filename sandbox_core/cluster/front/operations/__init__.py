"""What the front does for each request that it does not simply pass on to a machine's node."""

from sandbox_core.cluster.front.operations import making, nodes, passing_on, reports, saving
from sandbox_core.cluster.front.operations.base import OPERATIONS, Call

__all__ = ["OPERATIONS", "Call", "making", "nodes", "passing_on", "reports", "saving"]
