"""`firecell token`."""

import json
import time
from typing import Annotated, Any

import typer

from mcp_server.cli.accounts.tenants import known_tenants, tell_if_new, with_accounts
from mcp_server.cli.operator import Operator, put_on_record
from mcp_server.cli.shared import (
    AnyTenant,
    AsJson,
    TenantName,
    command_group,
    find_home,
    parse_duration_s,
)
from mcp_server.cli.terminal import print_table, tell
from mcp_server.http.auth.accounts import PREFIXES, Accounts, Token
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.api.hosted import check_tools
from sandbox_core.api.reports import OPERATORS_TOOLS, VIEWERS_TOOLS
from sandbox_core.errors import invalid_argument, not_found
from sandbox_core.system.logs import timestamp

commands = command_group()

_MAX_LIFETIME_DAYS = 3650
_KINDS = {None: "all", OPERATORS_TOOLS: "(console)", VIEWERS_TOOLS: "(console, view only)"}


@commands.command("create")
def create_token(
    tenant: TenantName,
    lifetime: Annotated[str, typer.Option(help="Such as 90s, 30m, 12h or 7d.")] = "30d",
    machine: Annotated[
        str | None, typer.Option(help="Let it see only this machine and its forks.")
    ] = None,
    tool: Annotated[
        list[str] | None, typer.Option(help="Let it use only this tool. Can be repeated.")
    ] = None,
    e2b: Annotated[
        bool, typer.Option("--e2b", help="In the form that E2B's SDKs ask for.")
    ] = False,
    console: Annotated[
        bool, typer.Option("--console", help="For a person: only the console, with runs in it.")
    ] = False,
    view_only: Annotated[
        bool, typer.Option("--view-only", help="As --console, but it can change nothing.")
    ] = False,
) -> None:
    """Print a new token, once. Makes the tenant if need be."""
    lifetime_s = parse_duration_s(lifetime, "--lifetime")
    if lifetime_s > _MAX_LIFETIME_DAYS * 86400:
        raise typer.BadParameter(f"give at most {_MAX_LIFETIME_DAYS}d", param_hint="--lifetime")
    home = find_home()
    try:
        tools = check_tools(tool) if tool else None
    except ValueError as error:
        raise invalid_argument(f"With --tool, {error}.") from None
    if console or view_only:
        if tool or e2b:
            raise invalid_argument("A console token has no tools. Leave out --tool and --e2b.")
        tools = VIEWERS_TOOLS if view_only else OPERATORS_TOOLS
    machine_id = None
    if machine is not None:
        asked = IdentifyMachine.parse({"machine": machine})
        machine_id = Operator(home, tenant).call(asked).machine_id

    async def create(accounts: Accounts) -> tuple[str, Token]:
        await accounts.add_tenant(tenant)
        return await accounts.create_token(
            tenant,
            time.time() + lifetime_s,
            machine=machine,
            machine_id=machine_id,
            tools=tools,
            for_e2b=e2b,
        )

    known = known_tenants(home)
    secret, token = with_accounts(home, create)
    put_on_record(home, "token_created", tenant, **token.for_the_record())
    tell_if_new(tenant, known, "the standard policy, which allows root and package downloads")
    tell(f"Token {token.id} expires at {timestamp(token.expires_at)}. It is shown only this once.")
    print(secret)


@commands.command("list")
def list_tokens(tenant: AnyTenant = None, as_json: AsJson = False) -> None:
    """List the tokens that still work."""
    home = find_home()
    tokens = [t for t in with_accounts(home, Accounts.tokens) if tenant in (None, t.tenant)]
    if as_json:
        print(json.dumps({"tokens": list(map(_shown, tokens))}))
        return
    rows = [
        {
            "id": each.id,
            "tenant": each.tenant,
            "machine": each.machine or "any",
            "tools": _KINDS.get(each.tools) or " ".join(each.tools or ()),
            "expires": timestamp(each.expires_at),
        }
        for each in tokens
    ]
    print_table(rows, "There are no tokens.")


def _shown(token: Token) -> dict[str, Any]:
    times = {"created_at": timestamp(token.created_at), "expires_at": timestamp(token.expires_at)}
    return {name: each for name, each in token._asdict().items() if name != "machine_id"} | times


@commands.command("revoke")
def revoke_token(
    given: Annotated[str, typer.Argument(metavar="ID", help="Its id, or the token itself.")],
) -> None:
    """Revoke a token and those that it made, at once."""
    home = find_home()

    async def revoke(accounts: Accounts) -> Token | None:
        find = accounts.by_secret if given.startswith(PREFIXES) else accounts.by_id
        if token := await find(given.encode(errors="replace").decode()):
            await accounts.revoke(token.id)
        return token

    if (token := with_accounts(home, revoke)) is None:
        raise not_found("There is no such token. See `firecell token list`.")
    put_on_record(home, "token_revoked", token.tenant, token=token.id)
    print(f"Revoked the token {token.id}.")
