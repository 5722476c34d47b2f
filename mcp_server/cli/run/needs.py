"""What a run needs of the policy and of the person, who is asked the first time."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from mcp_server.cli.operator import Operator
from mcp_server.cli.policy.files import read_current
from mcp_server.cli.run.agents import Agent
from mcp_server.cli.terminal import confirm, has_terminal
from policies import logins
from policies.limits import Limits
from policies.names import LOCAL_TENANT
from policies.network.allowlist import Allowlist, check_preset, parse_entry
from policies.network.hosts import BadHostError
from policies.network.permissions import allow_command
from policies.policy import Version
from sandbox_core.errors import invalid_argument, not_ready, policy_denied
from sandbox_core.system.files import replace_whole


@dataclass(frozen=True)
class Granted:
    egress: list[str]
    login: list[str]
    """The name of its credential, if the agent has one."""
    limits: Limits


def grant(operator: Operator, agent: Agent, egress: Sequence[str]) -> Granted:
    """Blocks. `egress` is what the command line adds. Nothing beyond policy without a yes."""
    current = read_current(operator.home, operator.tenant)
    policy, has_login = current.policy, agent.name in logins.AGENTS
    login = [logins.credential_name(agent.name)] if has_login else []
    if login and login[0] in policy.credentials:
        raise invalid_argument(
            f"The policy has a credential `{login[0]}` of its own, which hides your saved login. "
            f"Rename it in {current.file.path}."
        )
    ceiling = Allowlist(policy.egress.allow)
    api = list(logins.hosts_of(agent.name)) if has_login else []
    presets = [each for each in policy.preset_names if ceiling.covers(each)]
    wanted = list(dict.fromkeys([*api, *presets, *_entries(egress, policy.preset_names)]))
    beyond = [each for each in wanted if not ceiling.covers(each)]
    lacks_login = has_login and not _has_saved_login(operator, agent)
    if has_terminal():
        _ask_once(operator, agent, current, api, presets, beyond)
        if lacks_login:
            from mcp_server.cli.login import ask_and_save

            ask_and_save(operator.home, operator.tenant, agent.name)
    elif beyond or lacks_login:
        raise _cannot_ask(operator, agent, beyond, lacks_login)
    return Granted(wanted, login, policy.limits)


def _has_saved_login(operator: Operator, agent: Agent) -> bool:
    from sandbox_core.credentials.logins import saved_login

    return saved_login(operator.home, operator.tenant, agent.name) is not None


def _entries(texts: Sequence[str], presets: Sequence[str]) -> list[str]:
    try:
        entries = [parse_entry(text) for text in texts]
        for entry in entries:
            check_preset(entry, presets)
    except BadHostError as error:
        raise invalid_argument(f"An entry of --egress {error}.") from None
    return entries


def _cannot_ask(
    operator: Operator, agent: Agent, beyond: Sequence[str], lacks_login: bool
) -> Exception:
    flags = "" if operator.tenant == LOCAL_TENANT else f" --tenant {operator.tenant}"
    log_in = f"No login is saved for {agent.name}. Run: firecell login {agent.name}{flags}"
    if not beyond:
        return not_ready(log_in)
    return policy_denied(
        f"This run needs {', '.join(beyond)}, which egress.allow in the policy refuses, and there "
        f"is no terminal to ask on. In one, run: {allow_command(operator.tenant, beyond)}"
        + f"\n{log_in}"
        * lacks_login
    )


def _ask_once(
    operator: Operator,
    agent: Agent,
    current: Version,
    api: Sequence[str],
    presets: Sequence[str],
    beyond: Sequence[str],
) -> None:
    """And again only if it needs more than was agreed to."""
    path = operator.home.runs(operator.tenant) / f".agreed-{agent.name}.json"
    needed = [agent.name, *api, *presets]
    with suppress(FileNotFoundError, ValueError):
        if not beyond and set(needed) <= set(json.loads(path.read_bytes())):
            return
    from mcp_server.cli.policy.allowing import add_entries, consequences

    lines = [
        f"{agent.title} will run in a machine, on a copy of the project, and gets:",
        f"  {', '.join(presets) or 'no presets'}, read-only",
    ]
    if api:
        lines += [
            f"  its model's API at {', '.join(api)}",
            "  a placeholder for your login, which is kept on this host",
            "  your instructions and harmless settings for it, and its permission prompts off",
            "It is installed once, into an image that is kept.",
        ]
    question = "Go ahead?"
    if beyond:
        lines += consequences(current, operator.tenant, beyond)
        question = f"Add that to egress.allow in {current.file.path}, and go ahead?"
    print(*lines, sep="\n", file=sys.stderr)
    if not confirm(question):
        raise policy_denied("Nothing was changed. To go ahead, answer y.")
    if beyond:
        add_entries(operator.home, operator.tenant, current, beyond)
    replace_whole(path, json.dumps(needed).encode())
