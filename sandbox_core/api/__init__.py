"""The `Host` API: every operation as a request model and a result model.

A request's docstring and field descriptions are what a model reads about the tool of that name.
To add a tool, write its request with `@tool` and `@route`, and a handler in daemon/handlers.
"""

from sandbox_core.api import (  # noqa: F401 (importing a request registers it)
    cluster,
    code,
    copies,
    daemon,
    files,
    hosted,
    jobs,
    machines,
    networks,
    paths,
    reports,
    runs,
    saving,
    streams,
    trees,
)
from sandbox_core.api.base import REQUESTS, Caller, Host, Request, Result

__all__ = ["REQUESTS", "Caller", "Host", "Request", "Result"]
