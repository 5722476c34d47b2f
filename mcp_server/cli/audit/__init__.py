"""`firecell audit` and its flags. It reads the files, so it needs no daemon."""

import re
import time
from datetime import UTC, datetime
from typing import Annotated

import typer

from mcp_server.cli.shared import AnyTenant, AsJson, find_home, parse_duration_s

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def show(
    context: typer.Context,
    tenant: AnyTenant = None,
    machine: Annotated[str | None, typer.Option(help="Only this machine's.")] = None,
    who: Annotated[str | None, typer.Option(help="Only this caller's, as token:ID.")] = None,
    event: Annotated[
        list[str] | None, typer.Option(help="Only this event, such as egress. Can be repeated.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="As 2h, 7d or 2030-01-31T12:00 (UTC).")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each line as stored.")] = False,
) -> None:
    """Show the audit log, oldest first."""
    if context.invoked_subcommand is not None:
        return
    home = find_home()
    from mcp_server.cli.audit.reading import EVENTS, Filter, print_records

    if not set(event or ()) <= set(EVENTS):
        raise typer.BadParameter(f"use one of {', '.join(EVENTS)}", param_hint="--event")
    wanted = Filter(tenant, machine, who, event or [], _moment(since) if since else 0)
    print_records(home, wanted, follow=follow, as_json=as_json)


@commands.command()
def verify(
    anchor: Annotated[
        str | None, typer.Option(help="A hash that an earlier run printed. It must still be there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that no record has been changed or removed. Exits with 1 if one has."""
    home = find_home()
    from mcp_server.cli.audit.reading import verify_log

    raise typer.Exit(0 if verify_log(home, anchor, as_json=as_json) else 1)


def _moment(text: str) -> float:
    if re.fullmatch(r"[0-9]+[a-z]*", text):
        return max(0, time.time() - parse_duration_s(text, "--since"))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter("give 2h, 7d or 2030-01-31T12:00", param_hint="--since") from None
    return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
