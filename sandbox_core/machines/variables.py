"""A machine's `env`: the variables that each of its commands starts with.

The guest agent puts them over the image's. A named shell's, a command's own and a credential's go
over them in turn.
"""

import json
from collections.abc import Mapping

from policies.policy import Policy
from sandbox_core.api.machines import CreateMachine
from sandbox_core.engines.guests import Guest, destroyed_on_failure
from sandbox_core.errors import invalid_argument
from sandbox_core.guest.agent.protocol import MACHINE_VARIABLE_MARK, VARIABLE_MARK
from sandbox_core.guest.agent.setup import ENVIRONMENT
from sandbox_core.guest.client import GuestSetup
from sandbox_core.store.tables import SavedRow


def wanted(request: CreateMachine, snapshot: SavedRow | None) -> dict[str, str]:
    """A snapshot keeps its machine's, since what was installed in it may depend on them."""
    if reserved := sorted(request.env.keys() & ENVIRONMENT):
        raise invalid_argument(
            f"`env` cannot set {', '.join(reserved)}, by which programs use firecell's proxy. "
            "Leave that out, or pass it in the `env` of the one command that needs it."
        )
    inherited = json.loads(snapshot.env) if snapshot else {}
    return CreateMachine.parse({"env": inherited | request.env}).env


def warnings(env: Mapping[str, str], host_setup: GuestSetup, policy: Policy) -> list[str]:
    notes = [
        f"`env` replaces {name}, which leads to this host's mirror."
        for name in env
        if host_setup.get(VARIABLE_MARK + name)
    ]
    return notes + [
        f"A command with the credential `{credential}` gets its {name}, not the one in `env`."
        for credential, offered in policy.credentials.items()
        for name in offered.variables
        if name in env
    ]


async def check_agent(guest: Guest) -> None:
    """That of release 0.1.0 would ignore them. A guest that has it is destroyed."""
    async with destroyed_on_failure(guest):
        if await guest.agent.refresh(None) is None:
            raise invalid_argument(
                "This snapshot has the guest agent of an earlier release, which knows no `env`. "
                "Leave it out, and pass it with each command."
            )


def as_setup(stored_env: str) -> GuestSetup:
    return {MACHINE_VARIABLE_MARK + name: value for name, value in json.loads(stored_env).items()}
