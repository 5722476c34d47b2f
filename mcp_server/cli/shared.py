"""The flags and the home that commands have in common."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from policies.names import NAME_RULE, is_name

if TYPE_CHECKING:
    from sandbox_core.home import Home


def check_name(name: str | None) -> str | None:
    # It becomes part of a path.
    if name is not None and not is_name(name):
        raise typer.BadParameter(f"use {NAME_RULE}")
    return name


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Tenant = Annotated[str, typer.Option(help="Whose machines and policy to use.", callback=check_name)]
AnyTenant = Annotated[str | None, typer.Option(help="Only this tenant's.", callback=check_name)]
TenantName = Annotated[str, typer.Argument(metavar="TENANT", callback=check_name)]
Variables = Annotated[
    list[str] | None, typer.Option("--env", metavar="NAME=VALUE", help="A variable. Repeatable.")
]
CredentialNames = Annotated[
    list[str] | None,
    typer.Option("--credentials", metavar="NAME", help="One that policy offers. Repeatable."),
]


def command_group() -> typer.Typer:
    return typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)


def parse_duration_s(text: str, flag: str) -> int:
    if (found := re.fullmatch(r"([1-9][0-9]{0,7})([smhd])", text)) is None:
        raise typer.BadParameter("give a number and s, m, h or d, as in 12h", param_hint=flag)
    return int(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]


def parse_pairs(texts: list[str] | None, flag: str) -> dict[str, str] | None:
    if not all("=" in text for text in texts or ()):
        raise typer.BadParameter("give a name, = and a value, as in team=search", param_hint=flag)
    return dict(text.split("=", 1) for text in texts) if texts else None


def find_home() -> "Home":
    from sandbox_core.home import Home
    from sandbox_core.install.checks import require_supported_host

    require_supported_host()
    return Home.from_environment()
