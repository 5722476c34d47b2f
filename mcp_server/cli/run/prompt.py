"""firecell's own prompt in a run, and allowing a host.

Only a key opens it, and meanwhile nothing of the guest's reaches the terminal. An answer is a whole
line, and a guest can make a terminal send no line's end.
"""

import sys
import termios
from collections.abc import Mapping, Sequence
from typing import Literal

from mcp_server.cli.machine.attachment import STDIN, read_stdin
from mcp_server.cli.operator import as_operator
from mcp_server.cli.run.record import Run
from sandbox_core.api.machines import GetMachine
from sandbox_core.api.networks import SetEgress
from sandbox_core.errors import FirecellError
from sandbox_core.rpc.client import SocketHost

PROMPT_KEY, PROMPT_KEY_NAME = b"\x1d", "Ctrl-]"
Choice = Literal["back", "detach", "take_over", "send_key"]
_MAX_OFFERED_HOSTS = 9
WARNING = "The machine could then send it anything that it has."


async def allow(run: Run, entries: Sequence[str], *, is_approved: bool) -> None:
    """For this machine only. Beyond the policy, it takes a person's yes and `egress.ask`."""
    operator = run.operator
    present = (await operator.ask(GetMachine(machine=run.name))).egress
    request = SetEgress.parse({"machine": run.name, "allow": [*present, *entries]})
    approved = tuple(request.allow[len(present) :]) if is_approved else ()
    caller = as_operator().model_copy(update={"approved": approved, "can_ask": True})
    await SocketHost(operator.home).call(operator.tenant, request, caller=caller)


async def ask(run: Run, refused: Mapping[str, str], allowed: set[str], *, headless: bool) -> Choice:
    """The terminal must be reading whole lines. Adds to `allowed`."""
    choices: dict[str, tuple[Choice, str]] = {"d": ("detach", "Detach. The agent goes on.")}
    if headless:
        choices["t"] = "take_over", "Interrupt the agent, and go on with it in this terminal."
    else:
        choices["k"] = "send_key", f"Send {PROMPT_KEY_NAME} to the agent."
    # Fixed now, so that no later refusal changes what a number means.
    hosts = [host for host in refused if host not in allowed][-_MAX_OFFERED_HOSTS:]
    offered = {str(number): host for number, host in enumerate(hosts, 1)}
    _say(f"\nfirecell: the run {run.name}\n")
    for number, host in offered.items():
        _say(f"  {number}  Allow {host} ({refused[host]})")
    for key, (_, meaning) in choices.items():
        _say(f"  {key}  {meaning}")
    while answer := await _answer("\nChoose one, or only Enter to go back:"):
        if answer in choices:
            return choices[answer][0]
        if answer in offered and await _offer(run, offered[answer]):
            allowed.add(offered[answer])
    return "back"


async def _offer(run: Run, host: str) -> bool:
    if await _answer(f"Allow {host} for this run? {WARNING} [y/N]") not in ("y", "yes"):
        return False
    try:
        await allow(run, [host], is_approved=True)
    except FirecellError as error:
        _say(error.message)
        return False
    _say(f"Allowed {host}. The agent can try again.")
    return True


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stdout, flush=True)


async def _answer(question: str) -> str:
    # What was typed, pasted or sent by the terminal before the question is no answer to it.
    termios.tcflush(STDIN, termios.TCIFLUSH)
    _say(question, end=" ")
    return (await read_stdin()).decode(errors="replace").strip().lower()
