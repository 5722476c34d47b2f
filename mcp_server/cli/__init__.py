"""The `firecell` command.

A command, or its group, is imported only when it runs. That keeps `--help` quick, and lets a host
that cannot run machines be told so before a Linux-only import fails.
"""

import sys

from mcp_server.cli.app import app
from sandbox_core.errors import FirecellError
from sandbox_core.system.allocator import keep_freed_buffers


def main() -> None:
    keep_freed_buffers()
    try:
        app(prog_name="firecell")
    except FirecellError as error:
        sys.exit(f"firecell: {error.message}")
