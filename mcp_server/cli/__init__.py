"""The `firecell` command.

A command, or its group, is imported only when it runs. That keeps `--help` quick, and lets a host
that cannot run machines be told so before a Linux-only import fails.
"""

import sys

from mcp_server.cli.app import app
from sandbox_core.errors import FirecellError


def main() -> None:
    try:
        app(prog_name="firecell")
    except FirecellError as error:
        sys.exit(f"firecell: {error.message}")
