"""What the daemon does for each request, by subject. Importing a subject registers it."""

from sandbox_core.operations import (
    attached,
    daemon,
    diffs,
    files,
    jobs,
    machines,
    networks,
    reports,
    saving,
    trees,
)
from sandbox_core.operations.base import OPERATIONS, Call, Daemon

__all__ = [
    "OPERATIONS",
    "Call",
    "Daemon",
    "attached",
    "daemon",
    "diffs",
    "files",
    "jobs",
    "machines",
    "networks",
    "reports",
    "saving",
    "trees",
]
