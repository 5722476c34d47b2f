"""What the daemon does for each request, by subject. Importing a subject registers it."""

from sandbox_core.operations import files, jobs, machines, trees
from sandbox_core.operations.base import OPERATIONS, Call, Daemon

__all__ = ["OPERATIONS", "Call", "Daemon", "files", "jobs", "machines", "trees"]
