"""What every operation has to work with."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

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
from sandbox_core.operations.under_way import UnderWay
from sandbox_core.progress import Progress

if TYPE_CHECKING:
    from sandbox_core.cluster.node.node import Node


@dataclass
class Daemon:
    services: Services
    policies: Policies
    registry: Registry
    network: Network
    supply: Supply
    saved_states: SavedStates
    issuer: Issuer
    node: "Node" = field(init=False)
    under_way: UnderWay = field(default_factory=UnderWay)
    reading_timelines: anyio.Lock = field(default_factory=anyio.Lock)
    # From then on a cancelled call is our doing, and must not kill its job.
    stopping: bool = False


@dataclass(eq=False)
class Call:
    daemon: Daemon
    tenant: str
    progress: Progress
    caller: Caller

    # The machines that it has been about, whose notes go out with its result.
    machines: list[Machine] = field(default_factory=list)
    # The one that it has started.
    job: str | None = None

    async def policy(self) -> Policy:
        return await self.daemon.policies.current(self.tenant)

    async def limits(self) -> Limits:
        return (await self.policy()).limits

    async def policy_if_any(self) -> tuple[Policy | None, list[str]]:
        return await self.daemon.policies.if_any(self.tenant, hosted=self.caller.hosted)

    def policy_notes(self) -> list[str]:
        return self.daemon.policies.notes(self.tenant, hosted=self.caller.hosted)

    @property
    def may_be_approved(self) -> bool:
        """On HTTP it is the tenant who would be asked, so only the operator's own word counts."""
        return not self.caller.hosted or self.daemon.policies.turns_ask_on(self.tenant)

    @property
    def approved(self) -> tuple[str, ...]:
        return self.caller.approved if self.may_be_approved else ()

    def look_at(self, machine: str) -> Entry:
        """Unlike `find`, this leaves an idle machine idle, and keeps its notes for its user."""
        return self.daemon.registry.get(self.tenant, machine, self.caller)

    def find(self, machine: str) -> Entry:
        entry = self.look_at(machine)
        entry.machine.used_at = time.monotonic()
        if entry.machine not in self.machines:
            entry.machine.begin_call(self)
            self.machines.append(entry.machine)
        return entry

    async def use(self, machine: str, user: str = "agent") -> Entry:
        """A policy that has been tightened also binds the machines that were made before."""
        entry, limits = self.find(machine), await self.limits()
        if entry.machine.boundary == "emulated":
            limits.check_emulated()
        if user == "root":
            limits.check_root()
        self.daemon.services.meter.check_hours(self.tenant)
        return entry


Operation = Callable[[Call, Any], Awaitable[Result]]
_Operation = TypeVar("_Operation", bound=Operation)

OPERATIONS: dict[type[Request[Any]], Operation] = {}


def operation(function: _Operation) -> _Operation:
    """Make `function` the one that carries out requests of the type that it takes."""
    OPERATIONS[function.__annotations__["request"]] = function
    return function
