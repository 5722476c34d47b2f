"""The flags and the home that commands have in common."""

from typing import TYPE_CHECKING, Annotated

import typer

from policies.names import NAME_RULE, is_name

if TYPE_CHECKING:
    from sandbox_core.home import Home


def _check_tenant(name: str) -> str:
    # It becomes part of a path.
    if not is_name(name):
        raise typer.BadParameter(f"use {NAME_RULE}")
    return name


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Tenant = Annotated[
    str, typer.Option(help="Whose machines and policy to use.", callback=_check_tenant)
]


def find_home() -> "Home":
    from sandbox_core.home import Home
    from sandbox_core.install.checks import require_supported_host

    require_supported_host()
    return Home.from_environment()
