"""Machines for agent frameworks. Each module needs its extra, and calls the Python API."""

from sandbox_core.integrations._translation import sanitize

__all__ = ["sanitize"]
