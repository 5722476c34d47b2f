"""One call, as its handler sees it, and the table in which the dispatcher finds that handler."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, get_args

from policies.limits import Limits
from policies.policy import Policy
from sandbox_core.api import Caller, Request, Result
from sandbox_core.audit.trail import Trail
from sandbox_core.concurrency.progress import Progress
from sandbox_core.daemon.delegates import check_delegated
from sandbox_core.errors import policy_denied
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.refusals import moving, paused
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.state import GONE
from sandbox_core.tenants.meter import Meter
from sandbox_core.tenants.policies import Policies

Handler = Callable[..., Awaitable[Result]]
_Handler = TypeVar("_Handler", bound=Handler)


class Handlers:
    """A handler takes the call, the request, and then each part of the process that it uses."""

    def __init__(self) -> None:
        self.by_request: dict[type[Request[Any]], Handler] = {}

    def add(self, handler: _Handler) -> _Handler:
        """A decorator. The annotation of the parameter `request` says what it handles."""
        kind = handler.__annotations__["request"]
        self.by_request.update(dict.fromkeys(get_args(kind) or [kind], handler))
        return handler

    def bind(self, *parts: object) -> dict[type[Request[Any]], Handler]:
        """Give each its parts, by their types. One that is missing is a KeyError, at start-up."""
        by_type = {type(part): part for part in parts}

        def bound(handler: Handler) -> Handler:
            _, _, *wanted = inspect.signature(handler).parameters.values()
            return partial(handler, **{each.name: by_type[each.annotation] for each in wanted})

        return {kind: bound(handler) for kind, handler in self.by_request.items()}


handlers = Handlers()


@dataclass(eq=False)
class BaseCall:
    """What a call is at a daemon and at a cluster's coordinator alike."""

    tenant: str
    progress: Progress
    caller: Caller
    _policies: Policies
    # The job that it has started.
    job: str | None = field(default=None, init=False)
    # Whether it has been passed to a node, whose audit log then has it.
    is_on_record: bool = field(default=False, init=False)

    async def policy(self) -> Policy:
        return await self._policies.current(self.tenant)

    async def limits(self) -> Limits:
        return (await self.policy()).limits

    async def policy_if_any(self) -> tuple[Policy | None, list[str]]:
        return await self._policies.if_any(self.tenant, hosted=self.caller.hosted)

    def policy_notes(self) -> list[str]:
        return self._policies.notes(self.tenant, hosted=self.caller.hosted)

    @property
    def may_be_approved(self) -> bool:
        """On HTTP it is the tenant who would be asked, so only the operator's own word counts."""
        if self.caller.delegate_of is not None:
            return False
        return not self.caller.hosted or self._policies.turns_ask_on(self.tenant)

    @property
    def approved(self) -> tuple[str, ...]:
        return self.caller.approved if self.may_be_approved else ()

    def admit(self, request: Request[Any]) -> None:
        """Raises FirecellError, unless its caller may make this request at all."""
        if (tool := request.tool_needed()) is not None:
            self.caller.check_tool(tool)

    def trail(self) -> Trail | None:
        """The part of the audit log that it belongs in, if that is a machine's."""
        return None

    def take_notes(self) -> list[str]:
        """What its result must also say."""
        return []

    def close(self) -> None:
        """When it has ended, in whatever way."""


@dataclass(eq=False)
class Call(BaseCall):
    _registry: Registry
    _meter: Meter
    # The machine that it is about, whose notes go out with its result.
    _machine: Machine | None = field(default=None, init=False)

    def run(self) -> Machine | None:
        """The machine from which it comes, if its caller is a run that delegates."""
        if self.caller.delegate_of is None:
            return None
        for machine in self._registry.machines(self.tenant):
            given = machine.network.permissions.run
            if machine.row.id == self.caller.delegate_of and given and given.delegate:
                return machine
        raise policy_denied("This run has ended.")

    def admit(self, request: Request[Any]) -> None:
        super().admit(request)
        if (run := self.run()) is not None:
            check_delegated(request, run)

    async def policy(self) -> Policy:
        return self._narrowed(await super().policy())

    async def policy_if_any(self) -> tuple[Policy | None, list[str]]:
        policy, notes = await super().policy_if_any()
        return policy and self._narrowed(policy), notes

    def _narrowed(self, policy: Policy) -> Policy:
        run = self.run()
        return policy if run is None else run.network.for_delegates(policy)

    def within_run(self, expires_at: float) -> float:
        run = self.run()
        return expires_at if run is None else min(expires_at, run.row.expires_at)

    def look_at(self, name: str) -> Machine:
        """Unlike `find`, this leaves an idle machine idle, and keeps its notes for its user."""
        return self._registry.get(self.tenant, name, self.caller)

    def find(self, name: str) -> Machine:
        if self._machine is None and self.look_at(name).is_leaving:
            raise moving(name)
        machine = self._machine or self.be_about(self.look_at(name))
        self.check_outranks_pause(machine)
        return machine

    def check_outranks_pause(self, machine: Machine) -> None:
        if self.caller.rank < machine.row.pause_rank:
            raise paused(machine.row.name)

    def be_about(self, machine: Machine) -> Machine:
        machine.lifecycle.touch()
        machine.open_calls += 1
        self._machine = machine
        return machine

    async def use(self, name: str, user: str = "agent") -> Machine:
        """A policy that has been tightened also binds the machines that were made before."""
        machine, limits = self.find(name), await self.limits()
        limits.check_boundary(machine.boundary)
        if user != "agent":
            limits.check_root()
        self._meter.check_hours(self.tenant)
        return machine

    def trail(self) -> Trail | None:
        return self._machine.lifecycle.trail if self._machine else None

    def take_notes(self) -> list[str]:
        if self._machine is None or self.caller.at_console:  # They are for the machine's user.
            return []
        life = self._machine.lifecycle
        notes, life.notes = life.notes, []
        return notes + ([] if life.state in GONE else self._machine.expiry_notes())

    def close(self) -> None:
        if self._machine is not None:
            self._machine.open_calls -= 1
