"""The flags of `firecell run`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mcp_server.cli.operator import operator_for
from mcp_server.cli.run.options import Options, find_project
from mcp_server.cli.shared import CredentialNames, Tenant, Variables, check_name, parse_pairs
from policies.names import LOCAL_TENANT

commands = typer.Typer(add_completion=False, rich_markup_mode=None)
_ARGUMENTS = "firecell.arguments"


class _PassingOn(TyperCommand):
    """Left to the parser, the first word after `--` would be taken for the directory."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_ARGUMENTS] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGUMENTS]"]


@commands.command(cls=_PassingOn)
def run(
    context: typer.Context,
    agent: Annotated[str, typer.Argument(help="claude, codex, gemini or shell.")],
    directory: Annotated[
        Path | None, typer.Argument(help="The project. Default: this checkout or directory.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="Of the run and its branch. The same attaches again.", callback=check_name
        ),
    ] = None,
    egress: Annotated[
        list[str] | None, typer.Option(metavar="ENTRY", help="Another host to reach. Repeatable.")
    ] = None,
    credentials: CredentialNames = None,
    env: Variables = None,
    image: Annotated[str | None, typer.Option(help="What the agent is added to.")] = None,
    forward: Annotated[
        list[int] | None,
        typer.Option(metavar="PORT", help="One on your loopback that it may reach. Repeatable."),
    ] = None,
    delegate: Annotated[
        bool, typer.Option("--delegate", help="Let the agent make machines of its own.")
    ] = False,
    vcpus: int | None = None,
    memory_mib: int | None = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep the machine afterwards, until it expires.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Start it, and return.")] = False,
    take_over: Annotated[
        bool,
        typer.Option("--take-over", help="Interrupt a headless run, and go on in this terminal."),
    ] = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    from mcp_server.cli.run.running import run_agent

    options = Options(
        arguments=context.meta[_ARGUMENTS],
        project=find_project(directory),
        egress=egress or [],
        credentials=credentials or [],
        env=parse_pairs(env, "--env") or {},
        image=image,
        forwards=forward or [],
        delegate=delegate,
        vcpus=vcpus,
        memory_mib=memory_mib,
        keep=keep,
        detach=detach,
        take_over=take_over,
    )
    raise typer.Exit(run_agent(operator_for(tenant), agent, name, options))
