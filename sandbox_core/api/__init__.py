"""The `Host` API: every operation as a request model and a result model.

A request's docstring and field descriptions are what a model reads about the tool of that name.
"""

from sandbox_core.api import (
    attached,
    cluster,
    copies,
    daemon,
    files,
    jobs,
    machines,
    networks,
    reports,
    saving,
    trees,
)
from sandbox_core.api.base import REQUESTS, Caller, Host, Request, Result

__all__ = [
    "REQUESTS",
    "Caller",
    "Host",
    "Request",
    "Result",
    "attached",
    "cluster",
    "copies",
    "daemon",
    "files",
    "jobs",
    "machines",
    "networks",
    "reports",
    "saving",
    "trees",
]
