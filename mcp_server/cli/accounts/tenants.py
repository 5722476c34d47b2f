"""`firecell tenant`."""

import hashlib
import json
from collections import Counter
from pathlib import Path

from mcp_server.auth.accounts import Accounts
from mcp_server.cli.accounts.access import with_accounts
from mcp_server.cli.identity import put_on_record
from mcp_server.cli.machine.operator import Operator, tell
from mcp_server.cli.policy.checking import check_on_this_host
from mcp_server.cli.policy.current import Current
from mcp_server.cli.policy.saving import cannot_write, replace_file
from mcp_server.cli.tables import print_table
from mcp_server.cli.terminal import confirm, confirm_removal, has_terminal
from policies import toml_file
from policies.names import LOCAL_TENANT, is_name
from policies.network import advice
from policies.policy import SHIPPED_NAMES
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.api.reports import ListUsage
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home


def _machines_by_tenant(home: Home) -> dict[str, int]:
    """A tenant is whatever has been made, has a policy, or has been used by `--tenant`."""
    files = {path.stem for path in home.policies.glob("*.toml") if is_name(path.stem)}
    names = {LOCAL_TENANT, *files, *with_accounts(home, Accounts.tenants)}
    usages = Operator(home, LOCAL_TENANT).call(ListUsage()).tenants
    return dict.fromkeys(names, 0) | {each.tenant: each.now.machines for each in usages}


def list_tenants(home: Home, *, as_json: bool) -> None:
    tokens = Counter(token.tenant for token in with_accounts(home, Accounts.tokens))
    tenants = [
        {
            "tenant": name,
            "machines": machines,
            "tokens": tokens[name],
            "policy_file": str(home.policy(name)) if home.policy(name).exists() else None,
        }
        for name, machines in sorted(_machines_by_tenant(home).items())
    ]
    if as_json:
        print(json.dumps({"tenants": tenants}))
    else:
        rows = [["standard" if v is None else str(v) for v in each.values()] for each in tenants]
        print_table(("tenant", "machines", "tokens", "policy"), rows)


def set_policy(home: Home, tenant: str, policy: str) -> None:
    source, target = Path(policy), home.policy(tenant)
    try:
        if policy in SHIPPED_NAMES:
            content: bytes | None = f'extends = "{policy}"\n'.encode()
        elif (content := toml_file.read_if_present(source)) is None:
            raise FirecellError(
                "not_found", f"There is no {source}. Give a file, or {', '.join(SHIPPED_NAMES)}."
            )
        checked = Current.of(source, content, tenant)
        check_on_this_host(checked.file)
    except toml_file.BadFileError as error:
        raise FirecellError("invalid_argument", f"{error} Nothing was changed.") from None
    assert content is not None
    # As with `policy allow`: an agent with a shell must not find a command that lifts its own.
    if tenant == LOCAL_TENANT and not (has_terminal() and confirm(f"Replace {target}?")):
        raise FirecellError(
            "policy_denied", "Nothing was changed. For the tenant local, answer y on a terminal."
        )
    try:
        home.create()
        home.policies.mkdir(mode=0o700, exist_ok=True)
        replace_file(target.resolve(), content)
    except OSError as error:
        raise cannot_write(target, error) from error
    # Only now, or OAuth could let the tenant in under `standard` first.
    with_accounts(home, lambda accounts: accounts.add_tenant(tenant))
    put_on_record(home, "policy_set", tenant, sha256=hashlib.sha256(content).hexdigest())
    for warning in advice.warnings(checked.policy):
        tell(f"warning: {warning}")
    print(f"The policy of {tenant} is now {target}.")


def remove_tenant(home: Home, tenant: str, *, ask: bool) -> None:
    if tenant == LOCAL_TENANT:
        raise FirecellError(
            "invalid_argument", "The tenant local is this host's own. Remove its machines instead."
        )
    machines = _machines_by_tenant(home).get(tenant)
    if machines is None:
        raise FirecellError(
            "not_found", f"There is no tenant {tenant}. See `firecell tenant list`."
        )
    if ask:
        confirm_removal(f"Remove {tenant}, with its tokens, snapshots and {machines} machine(s)?")
    # Its way in goes first and its policy last, so that it never has more than it had.
    with_accounts(home, lambda accounts: accounts.remove_tenant(tenant))
    Operator(home, tenant).call(RemoveTenant())
    home.policy(tenant).unlink(missing_ok=True)
    print(f"Removed the tenant {tenant}.")
