"""Machines, with no knowledge of MCP.

The public Python API is what this package exports at its top level. Every other module is private.
"""

from sandbox_core.credentials.provider import CredentialProvider, Order, ProviderError, Secret
from sandbox_core.errors import FirecellError

__all__ = ["CredentialProvider", "FirecellError", "Order", "ProviderError", "Secret"]
