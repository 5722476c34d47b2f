"""What every operation has to work with."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from policies.limits import Limits
from policies.policy import Policy
from sandbox_core.api import Caller, Request, Result
from sandbox_core.credentials.issuer import Issuer
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.network import Network
from sandbox_core.machines.registry import Entry, Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.services import Services
from sandbox_core.machines.supply import Supply
from sandbox_core.machines.tenants import Policies
from sandbox_core.progress import Progress


@dataclass
class Daemon:
    services: Services
    policies: Policies
    registry: Registry
    network: Network
    supply: Supply
    saved_states: SavedStates
    issuer: Issuer
    # From then on a cancelled call is our doing, and must not kill its job.
    stopping: bool = False


@dataclass(frozen=True)
class Call:
    daemon: Daemon
    tenant: str
    progress: Progress
    caller: Caller

    # The machines that it has been about, whose notes go out with its result.
    machines: list[Machine] = field(default_factory=list)

    async def policy(self) -> Policy:
        return await self.daemon.policies.current(self.tenant)

    async def limits(self) -> Limits:
        return (await self.policy()).limits

    def find(self, machine: str) -> Entry:
        entry = self.daemon.registry.get(self.tenant, machine, operator=self.caller.operator)
        entry.machine.used_at = time.monotonic()
        self.machines.append(entry.machine)
        return entry

    async def use(self, machine: str, user: str = "agent") -> Entry:
        """A policy that has been tightened also binds the machines that were made before."""
        entry, limits = self.find(machine), await self.limits()
        if entry.machine.boundary == "emulated":
            limits.check_emulated()
        if user == "root":
            limits.check_root()
        return entry


Operation = Callable[[Call, Any], Awaitable[Result]]
_Operation = TypeVar("_Operation", bound=Operation)

OPERATIONS: dict[type[Request[Any]], Operation] = {}


def operation(function: _Operation) -> _Operation:
    """Make `function` the one that carries out requests of the type that it takes."""
    OPERATIONS[function.__annotations__["request"]] = function
    return function
