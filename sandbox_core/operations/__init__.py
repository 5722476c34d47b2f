"""What the daemon does for each request, by subject. Importing a subject registers it."""

from sandbox_core.operations import diffs, files, jobs, machines, networks, saving, trees
from sandbox_core.operations.base import OPERATIONS, Call, Daemon

__all__ = [
    "OPERATIONS",
    "Call",
    "Daemon",
    "diffs",
    "files",
    "jobs",
    "machines",
    "networks",
    "saving",
    "trees",
]
