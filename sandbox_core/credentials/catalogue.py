"""Finding a provider by its name. Everything here blocks."""

import functools
from importlib import metadata
from pkgutil import resolve_name
from typing import cast

from policies.credentials.providers import BUILT_IN
from sandbox_core.credentials.provider import CredentialProvider, ProviderError

ENTRY_POINTS = "firecell.credential_providers"


def installed() -> list[str]:
    return sorted({*BUILT_IN, *metadata.entry_points(group=ENTRY_POINTS).names})


@functools.cache
def load(name: str) -> CredentialProvider:
    """No plugin can take the name of one of ours. Raises ProviderError."""
    if name in BUILT_IN:
        # Imported on first use, like a plugin, since botocore would slow the daemon's start.
        module = f"sandbox_core.credentials.providers.{name}"
        make = resolve_name(f"{module}:{BUILT_IN[name].__name__}Provider")
    elif found := metadata.entry_points(group=ENTRY_POINTS, name=name):
        make = next(iter(found)).load()
    else:
        raise ProviderError(
            f"Its provider is not installed. The operator can use: {', '.join(installed())}."
        )
    return cast(CredentialProvider, make())
