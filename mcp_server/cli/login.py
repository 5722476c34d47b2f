"""`firecell login` and `firecell logout`. What they do is imported late, for a quick `--help`."""

import os
import select
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_server.cli.shared import Tenant, find_home

if TYPE_CHECKING:
    from sandbox_core.home import Home

# The rest of a paste comes within this, also over SSH.
_PASTE_GAP_S = 0.3
# So that a key that was given as an argument is not quoted back as an unexpected one.
_Words = Annotated[list[str], typer.Argument(metavar="AGENT", help="claude, codex or gemini.")]


def login(words: _Words, tenant: Tenant = "local") -> None:
    """Keep an agent's API key or token on this host. It is asked for, or read from a pipe."""
    home, agent = find_home(), _agent(words)
    from mcp_server.cli.accounts.tenants import known_tenants
    from sandbox_core.errors import not_found

    if tenant != "local" and tenant not in known_tenants(home):
        raise not_found(f"There is no tenant {tenant}. See `firecell tenant list`.")
    ask_and_save(home, tenant, agent)


def ask_and_save(home: "Home", tenant: str, agent: str) -> None:
    from mcp_server.cli.operator import put_on_record
    from mcp_server.cli.terminal import tell
    from policies.credentials import pasted
    from policies.logins import KIND_NAMES, login_for
    from sandbox_core.credentials.logins import SavedLogins
    from sandbox_core.errors import invalid_argument, not_ready

    if sys.stdin is None:
        given = b""
    elif sys.stdin.isatty():
        given = _read_hidden(f"Paste {pasted.WANTED[agent]}.\nIt is not shown: ")
    else:
        given = sys.stdin.buffer.read(pasted.MAX_PASTED_BYTES + 1)
    try:
        key = pasted.read_key(agent, given)
        SavedLogins(home).save(tenant, agent, key)
    except pasted.BadKeyError as error:
        raise invalid_argument(f"{error} Nothing was saved.") from None
    except OSError as error:
        raise not_ready(f"Cannot write in {home.logins(tenant)}: {error.strerror}.") from None
    kind = login_for(agent, key).kind
    put_on_record(home, "login_saved", tenant, agent=agent, kind=kind)
    if pasted.agent_of_key(key) is None:
        tell(f"warning: that does not look like {pasted.WANTED[agent]}.")
    tell(f"Saved the {KIND_NAMES[kind]} for {agent}. Machines get only a placeholder for it.")


def logout(words: _Words, tenant: Tenant = "local") -> None:
    """Remove an agent's saved key or token. Runs that use it lose it at once."""
    home, agent = find_home(), _agent(words)
    from mcp_server.cli.operator import put_on_record
    from mcp_server.cli.terminal import tell
    from sandbox_core.credentials.logins import SavedLogins
    from sandbox_core.errors import not_ready

    try:
        was_saved = SavedLogins(home).remove(tenant, agent)
    except OSError as error:
        raise not_ready(f"Cannot write in {home.logins(tenant)}: {error.strerror}.") from None
    if was_saved:
        put_on_record(home, "login_removed", tenant, agent=agent)
        tell(f"Removed the login for {agent}. The key itself works until you revoke it.")
    else:
        tell(f"No login is saved for {agent}.")


def _agent(words: list[str]) -> str:
    from policies.logins import AGENTS

    if len(words) > 1 or words[0] not in AGENTS:
        raise typer.BadParameter(
            f"give only one of {', '.join(AGENTS)}. A key is never an argument, since other users "
            "and the shell's history would see it: paste it when asked, or pipe it in",
            param_hint="AGENT",
        )
    return words[0]


def _read_hidden(prompt: str) -> bytes:
    """Unlike getpass, this takes every line of a paste, so that the shell gets no part of a key."""
    import termios

    terminal = sys.stdin.fileno()
    usual, hidden = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    hidden[3] &= ~termios.ECHO
    try:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, hidden)
        print(prompt, end="", file=sys.stderr, flush=True)
        given = more = os.read(terminal, 4096)
        # From here on, a line that has no end yet can be seen too.
        hidden[3] &= ~termios.ICANON
        hidden[6][termios.VMIN], hidden[6][termios.VTIME] = 1, 0
        termios.tcsetattr(terminal, termios.TCSANOW, hidden)
        while more:
            wait_s = _PASTE_GAP_S if given.endswith(b"\n") else None
            more = os.read(terminal, 4096) if select.select([terminal], [], [], wait_s)[0] else b""
            given += more
        return given
    finally:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, usual)
        print(file=sys.stderr)
