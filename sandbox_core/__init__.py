"""Machines, with no knowledge of MCP.

The public Python API is what this package exports at its top level. Every other module is private.
"""

from typing import TYPE_CHECKING

from sandbox_core.credentials.provider import CredentialProvider, Order, ProviderError, Secret
from sandbox_core.errors import FirecellError

if TYPE_CHECKING:
    from sandbox_core.client import (
        AsyncFirecell,
        AsyncJob,
        AsyncMachine,
        AsyncWatch,
        CodeResult,
        Copied,
        CopiedOut,
        Diff,
        Display,
        ExecResult,
        FileEvent,
        FileInfo,
        FileText,
        Firecell,
        Job,
        ListedMachine,
        Machine,
        MachineList,
        Output,
        RunResult,
        Watch,
        WatchEvents,
    )

__all__ = [
    "AsyncFirecell",
    "AsyncJob",
    "AsyncMachine",
    "AsyncWatch",
    "CodeResult",
    "Copied",
    "CopiedOut",
    "CredentialProvider",
    "Diff",
    "Display",
    "ExecResult",
    "FileEvent",
    "FileInfo",
    "FileText",
    "Firecell",
    "FirecellError",
    "Job",
    "ListedMachine",
    "Machine",
    "MachineList",
    "Order",
    "Output",
    "ProviderError",
    "RunResult",
    "Secret",
    "Watch",
    "WatchEvents",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Late, so that every command and the daemon do not pay for importing these."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from sandbox_core import client

        return getattr(client, name)
