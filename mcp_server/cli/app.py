"""The commands and their flags."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mcp_server.cli import install, login
from mcp_server.cli.shared import AsJson, Tenant, find_home

# By name: the module that has its `commands`, be they one or many, and its line in the help.
_GROUPS = {
    "run": ("run.command", "Run a coding agent in a machine, on a copy of a project."),
    "runs": ("run.managing", "List runs, allow a host for one, or stop or remove one."),
    "daemon": ("daemon", "The process that owns the machines."),
    "snapshot": ("snapshots", "Saved machines that new ones can start from."),
    "machine": ("machine.commands", "Machines and services, for people."),
    "image": ("image.making", "The root filesystems that machines start from."),
    "policy": ("policy.commands", "The ceiling on what machines may do."),
    "token": ("accounts.tokens", "Bearer tokens for `firecell serve`."),
    "tenant": ("accounts.tenants", "Those who have machines and a policy of their own."),
    "usage": ("usage", "Show what each tenant has used in a month, and what it holds now."),
    "audit": ("audit", "Show the audit log, oldest first."),
    "cluster": ("cluster", "The nodes behind `firecell serve --cluster`. Run these in its home."),
}


class _LazyGroups(TyperGroup):
    """Each group is an empty placeholder until the command line names it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in _GROUPS:
            find_home()  # Which refuses a host that could not import the module.
            module, summary = _GROUPS[name]
            group = typer.main.get_command(import_module(f"mcp_server.cli.{module}").commands)
            group.name, group.help = name, summary
            self.commands[name] = group
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyGroups,
    help="One microVM per task, for AI agents, over MCP.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, (_, _summary) in _GROUPS.items():
    app.add_typer(typer.Typer(help=_summary), name=_name)
app.command()(install.install)
app.command()(login.login)
app.command()(login.logout)


@app.command()
def setup(
    image: Annotated[
        str, typer.Option(help="data or full: build that now too, rather than on first use.")
    ] = "base",
) -> None:
    """Install system packages, build the image and try a machine. Safe to repeat."""
    if image not in ("base", "data", "full"):
        raise typer.BadParameter("use base, data or full", param_hint="--image")
    home = find_home()
    from mcp_server.cli.setup import print_next_steps, run_setup

    run_setup(home, image=image)
    print_next_steps()


@app.command()
def doctor(
    as_json: AsJson = False,
    full: Annotated[
        bool, typer.Option("--full", help="Also try each thing that depends on the engine.")
    ] = False,
) -> None:
    """Check this host, try a boot and a restore, and give a fix for each fault."""
    home = find_home()
    from mcp_server.cli.setup import run_doctor

    raise typer.Exit(0 if run_doctor(home, as_json=as_json, in_full=full) else 1)


@app.command()
def demo() -> None:
    """Show the main job as an MCP client does it. Sets up first if need be."""
    home = find_home()
    from mcp_server.cli.demo import run_demo

    run_demo(home)


@app.command()
def mcp(
    workspace: Annotated[
        Path | None,
        typer.Option(
            help="The directory that copies may use. Default: the client's project.",
            exists=True,
            file_okay=False,
            resolve_path=True,
        ),
    ] = None,
    tenant: Tenant = "local",
) -> None:
    """Serve MCP on standard input and output."""
    home = find_home()
    import signal

    from mcp_server.mcp.stdio import serve_stdio
    from sandbox_core.concurrency import clock

    # There is nothing to clean up, and Python's own handler would wait for a line on stdin.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    clock.run(serve_stdio, home, tenant, workspace)


@app.command()
def serve(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8765",
    public_url: Annotated[
        str | None, typer.Option(help="Where clients reach it, as https://firecell.example.com.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key.")] = None,
    no_auth: Annotated[
        bool,
        typer.Option("--no-auth", help="Let anybody on this host act as `local`. Loopback only."),
    ] = False,
    oauth_issuer: Annotated[
        str | None, typer.Option(help="Also accept this issuer's JWTs.")
    ] = None,
    oauth_jwks_url: Annotated[
        str | None, typer.Option(help="Its keys. Default: as its metadata says.")
    ] = None,
    oauth_audience: Annotated[
        str | None, typer.Option(help="Default: the public URL, with or without /mcp.")
    ] = None,
    oauth_tenant_claim: Annotated[
        str, typer.Option(help="The claim that names the tenant.")
    ] = "tenant",
    cluster: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Serve every node of the Ray cluster with this head."),
    ] = None,
) -> None:
    """Serve MCP at /mcp, REST at /v1 and the console at /."""
    home = find_home()
    from mcp_server.http import running, settings

    flags = settings.Flags(
        listen=listen,
        public_url=public_url,
        tls_cert=tls_cert,
        tls_key=tls_key,
        no_auth=no_auth,
        oauth_issuer=oauth_issuer,
        oauth_jwks_url=oauth_jwks_url,
        oauth_audience=oauth_audience,
        oauth_tenant_claim=oauth_tenant_claim,
        cluster=cluster,
    )
    running.serve(home, flags)
