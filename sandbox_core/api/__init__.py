"""The `Host` API: every operation as a request model and a result model.

A request's docstring and field descriptions are what a model reads about the tool of that name.
"""

from sandbox_core.api import daemon, jobs, machines
from sandbox_core.api.base import REQUESTS, Host, Request, Result

__all__ = ["REQUESTS", "Host", "Request", "Result", "daemon", "jobs", "machines"]
