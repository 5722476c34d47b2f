"""What `agent.privileges` does, for a saved machine whose agent is from before it."""

import secrets

from sandbox_core.concurrency.clock import real_seconds
from sandbox_core.guest.agent.protocol import TOOLS, RefusedError
from sandbox_core.guest.client import ANSWER_TIMEOUT_S, Agent, Command

# Through these, an image's own variables could have root's bash load what `agent` wrote.
_NO_HOOKS = dict.fromkeys(("BASH_ENV", "LD_AUDIT", "LD_LIBRARY_PATH", "LD_PRELOAD"), "")


async def remount_root(agent: Agent, *, allow_root: bool) -> None:
    """Raises RefusedError if root is forbidden and setuid programs may still work."""
    flags = "suid,dev" if allow_root else "nosuid,nodev"
    job, timeout_s = f"remount-{secrets.token_hex(5)}", real_seconds(ANSWER_TIMEOUT_S)
    script = f"{TOOLS}/mount -o remount,bind,{flags} / /"
    command = Command(script, user="root", cwd="/", env=_NO_HOOKS, timeout_s=timeout_s)
    try:
        end = (await agent.start(job, command, ANSWER_TIMEOUT_S)).end
    except RefusedError:
        end = None
    agent.forget(job)
    if not allow_root and (end is None or end.exit_code != 0):
        raise RefusedError("fault", "setuid programs could not be turned off")
