"""`firecell tenant`."""

import difflib
import hashlib
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mcp_server.cli.operator import Operator, put_on_record
from mcp_server.cli.policy.files import cannot_write, read_checked, write_policy
from mcp_server.cli.shared import AsJson, TenantName, Yes, command_group, find_home
from mcp_server.cli.terminal import confirm, confirm_removal, has_terminal, print_table, tell
from mcp_server.http.auth.accounts import Accounts, open_accounts
from mcp_server.http.e2b.records import open_records
from policies.names import LOCAL_TENANT
from policies.network import advice
from policies.policy import SHIPPED_NAMES
from policies.toml_file import BadFileError
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.api.reports import ListUsage
from sandbox_core.concurrency import clock
from sandbox_core.errors import invalid_argument, not_found, not_ready, policy_denied
from sandbox_core.home import Home
from sandbox_core.tenants.policy_file import PolicyFile, parse_policy, tenants_with_a_policy

_T = TypeVar("_T")
commands = command_group()


def with_accounts(home: Home, work: Callable[[Accounts], Awaitable[_T]]) -> _T:
    """For a command that is not async."""

    async def run() -> _T:
        async with open_accounts(home) as accounts:
            return await work(accounts)

    try:
        return clock.run(run)
    except sqlite3.Error as error:
        raise not_ready(
            f"Cannot use {home.accounts}: {error}. Check the disk, and try again."
        ) from error


def known_tenants(home: Home) -> set[str]:
    return {LOCAL_TENANT, *tenants_with_a_policy(home), *with_accounts(home, Accounts.tenants)}


def tell_if_new(tenant: str, known: set[str], policy: str) -> None:
    """A mistyped name makes a tenant, which has none of the limits of the one that was meant."""
    if tenant in known:
        return
    close = difflib.get_close_matches(tenant, known, n=1)
    tell(
        f"Made the new tenant {tenant}, with {policy}. If you meant "
        f"{close[0] if close else 'another'}, run `firecell tenant remove {tenant}`."
    )


def _machines_by_tenant(home: Home) -> dict[str, int]:
    """A tenant is whatever has been made, has a policy, or has been used by `--tenant`."""
    names = known_tenants(home)
    usages = Operator(home, LOCAL_TENANT).call(ListUsage()).tenants
    return dict.fromkeys(names, 0) | {each.tenant: each.now.machines for each in usages}


def _file_in_force(home: Home, tenant: str) -> str | None:
    file = PolicyFile(home, tenant)
    try:
        return None if file.check().content is None else str(file.path)
    except BadFileError as error:
        tell(f"warning: {error}")
        return str(file.copy if file.copy.exists() else file.path)


@commands.command("list")
def list_tenants(as_json: AsJson = False) -> None:
    """List the tenants."""
    home = find_home()
    tokens = Counter(token.tenant for token in with_accounts(home, Accounts.tokens))
    tenants = [
        {
            "tenant": name,
            "machines": machines,
            "tokens": tokens[name],
            "policy_file": _file_in_force(home, name),
        }
        for name, machines in sorted(_machines_by_tenant(home).items())
    ]
    if as_json:
        print(json.dumps({"tenants": tenants}))
    else:
        for each in tenants:
            each["policy"] = each.pop("policy_file") or "standard"
        print_table(tenants)


@commands.command("set-policy")
def set_policy(
    tenant: TenantName,
    policy: Annotated[str, typer.Argument(help="A file to copy, or locked, standard or open.")],
) -> None:
    """Check a policy and put it in force. Makes the tenant if need be."""
    home = find_home()
    source, target = Path(policy), home.policy(tenant)
    if policy in SHIPPED_NAMES:
        text = f'extends = "{policy}"\n'
        checked = parse_policy(source, text.encode(), local=tenant == LOCAL_TENANT)
    elif not os.path.lexists(source):
        raise not_found(f"There is no {source}. Give a file, or {', '.join(SHIPPED_NAMES)}.")
    else:
        try:
            checked = read_checked(source, tenant)
        except BadFileError as error:
            raise invalid_argument(f"{error} Nothing was changed.") from None
    content = checked.content
    assert content is not None
    # As with `policy allow`: an agent with a shell must not find a command that lifts its own.
    if tenant == LOCAL_TENANT and not (has_terminal() and confirm(f"Replace {target}?")):
        raise policy_denied("Nothing was changed. For the tenant local, answer y on a terminal.")
    known = known_tenants(home)
    try:
        home.create()
        home.policies.mkdir(mode=0o700, exist_ok=True)
        with PolicyFile(home, tenant).replacing():
            write_policy(target.resolve(), content)
    except OSError as error:
        raise cannot_write(target, error) from error
    # Only now, or OAuth could let the tenant in under `standard` first.
    with_accounts(home, lambda accounts: accounts.add_tenant(tenant))
    put_on_record(home, "policy_set", tenant, sha256=hashlib.sha256(content).hexdigest())
    tell_if_new(tenant, known, f"the policy {policy}")
    for warning in advice.warnings(checked.policy):
        tell(f"warning: {warning}")
    print(f"The policy of {tenant} is now {target}.")


async def _forget_sandboxes(home: Home, tenant: str) -> None:
    async with open_records(home) as records:
        await records.forget_tenant(tenant)


@commands.command("remove")
def remove_tenant(tenant: TenantName, yes: Yes = False) -> None:
    """Remove a tenant with its tokens, machines, snapshots, policy and usage."""
    home = find_home()
    if tenant == LOCAL_TENANT:
        raise invalid_argument("The tenant local is this host's own. Remove its machines instead.")
    machines = _machines_by_tenant(home).get(tenant)
    if machines is None:
        raise not_found(f"There is no tenant {tenant}. See `firecell tenant list`.")
    confirm_removal(f"Remove {tenant}, with its tokens, snapshots and {machines} machine(s)?", yes)
    # Its way in goes first and its policy last, so that it never has more than it had.
    with_accounts(home, lambda accounts: accounts.remove_tenant(tenant))
    Operator(home, tenant).call(RemoveTenant())
    clock.run(_forget_sandboxes, home, tenant)
    PolicyFile(home, tenant).remove()
    print(f"Removed the tenant {tenant}.")
