"""One call to the coordinator, as its handler sees it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import anyio

from sandbox_core.api.base import Grant, Request, ResultT
from sandbox_core.cluster.coordinator.claims import Claim, OpenClaims
from sandbox_core.cluster.coordinator.directory import Directory, Placed
from sandbox_core.cluster.coordinator.migrator import Migrator
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.cluster.coordinator.syncer import Syncer
from sandbox_core.daemon.call import BaseCall, Handlers
from sandbox_core.errors import FirecellError, HostFullError, MovingError
from sandbox_core.machines.refusals import moving, no_such_machine

# Under the minute after which some MCP clients give up on a call.
_MIGRATION_WAIT_S = 40
# For a migration that has failed, which is cleared up in the background.
_MIGRATION_POLL_S = 1

_T = TypeVar("_T")

handlers = Handlers()


@dataclass(eq=False)
class CoordinatorCall(BaseCall):
    directory: Directory
    claims: OpenClaims
    syncer: Syncer
    migrator: Migrator

    def with_policy_notes(self, result: ResultT) -> ResultT:
        """A node is only ever given the last good policy, so it has none to make."""
        notes = self.policy_notes()
        return result.model_copy(update={"notes": result.notes + notes}) if notes else result

    def find(self, name: str) -> Placed:
        if (placed := self.directory.find(self.tenant, name, self.caller)) is not None:
            return placed
        for claim in self.claims.of(self.tenant) if self.caller.machine_id is None else ():
            node = self.directory.nodes.get(claim.node)
            if name in claim.machines and node is not None and not node.is_reachable:
                raise NodeLostError(was_sent=False)
        visible = self.directory.visible(self.tenant, self.caller)
        raise no_such_machine(name, [each.machine.name for each in visible])

    async def on_machine(self, name: str, attempt: Callable[[Placed], Awaitable[_T]]) -> _T:
        """Wherever it is. If it is migrating, wait for that and try there."""
        deadline = anyio.current_time() + _MIGRATION_WAIT_S
        while anyio.current_time() < deadline:
            placed = self.find(name)
            if (migration := self.migrator.migrations.get(placed.machine.id)) is not None:
                await self.progress("The machine is being moved to another host")
                with anyio.move_on_at(deadline):
                    await migration.wait()
                continue
            if not self.directory.is_reachable(placed):
                raise NodeLostError(was_sent=False)
            try:
                return await attempt(placed)
            except MovingError:
                if placed.machine.id not in self.migrator.migrations:
                    await anyio.sleep(_MIGRATION_POLL_S)
            except FirecellError as error:
                if error.code != "not_found" or not self._has_left(placed):
                    raise
        raise moving(name)

    def _has_left(self, was: Placed) -> bool:
        now = self.directory.find(self.tenant, was.machine.name, self.caller)
        return now is not None and now.machine.id == was.machine.id and now.node is not was.node

    async def send(
        self, node: RemoteNode, request: Request[ResultT], grant: Grant | None = None
    ) -> ResultT:
        self.is_on_record = False
        await self.syncer.prepare(node, self.tenant)
        caller = self.caller if grant is None else self.caller.model_copy(update={"grant": grant})
        self.is_on_record = request.audited
        try:
            return await node.call(self.tenant, request, self.progress, caller)
        except (NodeLostError, MovingError, HostFullError):  # What comes of it is yet to be told.
            self.is_on_record = False
            raise

    async def send_claimed(
        self, node: RemoteNode, request: Request[ResultT], claim: Claim, saved_bytes: int = 0
    ) -> ResultT:
        """When it ends, the directory has what it made."""
        grant = Grant(claim=claim.id, names=tuple(claim.machines), saved_bytes=saved_bytes)
        try:
            async with self.claims.around_call(claim):
                result = await self.send(node, request, grant)
        except FirecellError as error:
            if not isinstance(error, NodeLostError):
                await node.refresh()
            raise
        await node.refresh()
        return result
