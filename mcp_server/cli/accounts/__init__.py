"""`firecell token` and `firecell tenant`, and their flags."""

from typing import Annotated

import typer

from mcp_server.cli.shared import AnyTenant, AsJson, TenantName, Yes, find_home, parse_duration_s

token = typer.Typer(help="Bearer tokens for `firecell serve`.", no_args_is_help=True)
tenant = typer.Typer(
    help="Those who have machines and a policy of their own.", no_args_is_help=True
)

_MAX_LIFETIME_DAYS = 3650


@token.command("create")
def create_token(
    tenant: TenantName,
    lifetime: Annotated[str, typer.Option(help="Such as 90s, 30m, 12h or 7d.")] = "30d",
    machine: Annotated[
        str | None, typer.Option(help="Let it see only this machine and its forks.")
    ] = None,
    tool: Annotated[
        list[str] | None, typer.Option(help="Let it use only this tool. Can be repeated.")
    ] = None,
) -> None:
    """Print a new token, once. Makes the tenant if need be."""
    lifetime_s = parse_duration_s(lifetime, "--lifetime")
    if lifetime_s > _MAX_LIFETIME_DAYS * 86400:
        raise typer.BadParameter(f"give at most {_MAX_LIFETIME_DAYS}d", param_hint="--lifetime")
    home = find_home()
    from mcp_server.cli.accounts import tokens

    tokens.create_token(home, tenant, lifetime_s, machine, tool or None)


@token.command("list")
def list_tokens(tenant: AnyTenant = None, as_json: AsJson = False) -> None:
    """List the tokens that still work."""
    home = find_home()
    from mcp_server.cli.accounts import tokens

    tokens.list_tokens(home, tenant, as_json=as_json)


@token.command("revoke")
def revoke_token(
    token: Annotated[str, typer.Argument(metavar="ID", help="Its id, or the token itself.")],
) -> None:
    """Revoke a token and those that it made, at once."""
    home = find_home()
    from mcp_server.cli.accounts import tokens

    tokens.revoke_token(home, token)


@tenant.command("list")
def list_tenants(as_json: AsJson = False) -> None:
    """List the tenants."""
    home = find_home()
    from mcp_server.cli.accounts import tenants

    tenants.list_tenants(home, as_json=as_json)


@tenant.command("set-policy")
def set_policy(
    tenant: TenantName,
    policy: Annotated[str, typer.Argument(help="A file to copy, or locked, standard or open.")],
) -> None:
    """Check a policy and put it in force. Makes the tenant if need be."""
    home = find_home()
    from mcp_server.cli.accounts import tenants

    tenants.set_policy(home, tenant, policy)


@tenant.command("remove")
def remove_tenant(
    tenant: TenantName,
    yes: Yes = False,
) -> None:
    """Remove a tenant with its tokens, machines, snapshots, policy and usage."""
    home = find_home()
    from mcp_server.cli.accounts import tenants

    tenants.remove_tenant(home, tenant, ask=not yes)
