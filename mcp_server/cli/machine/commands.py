"""Importing a subject adds its commands to the group."""

from mcp_server.cli.machine import copying, lifecycle, networking, running, saving, ssh  # noqa: F401
from mcp_server.cli.machine.group import commands

__all__ = ["commands"]
