"""Machines, with no knowledge of MCP.

The public Python API is what this package exports at its top level. Every other module is private.
"""

from typing import TYPE_CHECKING

from sandbox_core.credentials.provider import CredentialProvider, Order, ProviderError, Secret
from sandbox_core.errors import FirecellError

if TYPE_CHECKING:
    from sandbox_core.client import AsyncFirecell, AsyncMachine, ExecResult, Firecell, Machine

__all__ = [
    "AsyncFirecell",
    "AsyncMachine",
    "CredentialProvider",
    "ExecResult",
    "Firecell",
    "FirecellError",
    "Machine",
    "Order",
    "ProviderError",
    "Secret",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Late, so that every command and the daemon do not pay for importing these."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from sandbox_core import client

        return getattr(client, name)
