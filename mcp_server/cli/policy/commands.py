"""The commands and their flags."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from mcp_server.cli.policy.allowing import allow_entries
from mcp_server.cli.policy.explaining import explain_host, explain_policy
from mcp_server.cli.policy.files import read_checked, read_current
from mcp_server.cli.policy.verdicts import depends_on_file_hosts, parse_target
from mcp_server.cli.shared import AsJson, Tenant, command_group, find_home
from mcp_server.cli.terminal import tell
from policies.names import LOCAL_TENANT
from policies.network import advice
from policies.toml_file import BadFileError
from sandbox_core.concurrency import clock
from sandbox_core.config import load_config
from sandbox_core.home import cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings import read_host_settings, with_file_hosts
from sandbox_core.tenants.policy_file import PolicyFile

commands = command_group()


@commands.command()
def check(file: Path, tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    """Validate a policy file. Exits with 1 if it is bad."""
    home = find_home()
    try:
        policy = read_checked(file, tenant).policy
        if os.path.realpath(file) == os.path.realpath(home.policy(tenant)):
            PolicyFile(home, tenant).check()
    except BadFileError as error:
        if as_json:
            place = {"line": error.line, "key": error.key or None}
            print(json.dumps({"ok": False, **place, "error": str(error)}))
        else:
            tell(str(error))
        raise typer.Exit(1) from None
    warnings = list(advice.warnings(policy))
    if as_json:
        resolved = policy.model_dump(mode="json")
        print(json.dumps({"ok": True, "warnings": warnings, "policy": resolved}))
    else:
        print(f"{file} is valid.", *(f"warning: {each}" for each in warnings), sep="\n")


@commands.command()
def explain(
    host: Annotated[str | None, typer.Argument(help="A host, host:port or URL.")] = None,
    method: Annotated[str | None, typer.Option(help="Of a request to that host or URL.")] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Show the policy, or what it decides for one host. Exits with 1 if that is refused."""
    if host is None and method is not None:
        raise typer.BadParameter("give a host or a URL too", param_hint="--method")
    home, target = find_home(), None if host is None else parse_target(host, method)
    current = read_current(home, tenant)
    settings = clock.run(read_host_settings, home, Cache(cache_directory()), load_config(home))
    if target is None or depends_on_file_hosts(current.policy, settings.presets, target):
        settings = clock.run(with_file_hosts, settings)
    if target is None:
        explain_policy(current, settings, tenant, as_json=as_json)
    elif not explain_host(current, settings, tenant, target, as_json=as_json):
        raise typer.Exit(1)


@commands.command()
def allow(
    entries: Annotated[
        list[str], typer.Argument(help="Such as @pip, example.com, *.example.com or host:port.")
    ],
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Add to the policy's egress.allow. Asks first, and only on a terminal."""
    allow_entries(find_home(), tenant, entries)
