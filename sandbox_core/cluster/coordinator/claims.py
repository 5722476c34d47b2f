"""Names and quota that are held for calls whose outcome no inventory shows yet.

A claim is stored before its call is sent. It ends only when its node has reported, after that call,
what it has. So if either side dies meanwhile, nothing is made a second time elsewhere.
"""

import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import anyio
from pydantic import BaseModel, Field

from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.directory import Directory, Placed
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.engines.bundle import Size
from sandbox_core.machines.registry import Retry
from sandbox_core.store import Store, tables
from sandbox_core.store.tables import RequestRow

_EARLIER_CALL_WAIT_S = 30
_EARLIER_CALL_POLL_S = 0.1


class Claim(BaseModel):
    """Stored, so fields can only be added."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    tenant: str
    node: str = ""
    machines: dict[str, Size] = {}
    retry: Retry | None = None
    # Its machine's id, or nothing for a snapshot, and its name.
    saved_state: tuple[str, str] | None = None

    def made(self, node: RemoteNode) -> RequestRow | None:
        machines = node.machines.get(self.tenant, {})
        ids = [machines[name].id for name in self.machines if name in machines]
        if self.retry is None or not ids:
            return None
        return RequestRow(self.tenant, *self.retry, " ".join(ids), time.time())


class OpenClaims:
    def __init__(self, directory: Directory, store: Store) -> None:
        self._directory = directory
        self._store = store
        self._claims: dict[str, Claim] = {}
        self._under_way: set[str] = set()
        self._retries = KeyedLock[tuple[str, str]]()

    async def load(self) -> None:
        stored = map(Claim.model_validate_json, await self._store.run(records.claims))
        self._claims = {claim.id: claim for claim in stored}

    def of(self, tenant: str) -> list[Claim]:
        return [claim for claim in self._claims.values() if claim.tenant == tenant]

    def on(self, node: str) -> list[Claim]:
        return [claim for claim in self._claims.values() if claim.node == node]

    def ended_on(self, node: str) -> list[Claim]:
        return [claim for claim in self.on(node) if claim.id not in self._under_way]

    def drop(self, claims: Sequence[Claim]) -> None:
        """Once they are out of the store."""
        for claim in claims:
            self._claims.pop(claim.id, None)

    @contextmanager
    def before_placing(self, claim: Claim) -> Iterator[None]:
        """For one with no node yet, which need not be stored."""
        self._claims[claim.id] = claim
        try:
            yield
        finally:
            self.drop([claim])

    @asynccontextmanager
    async def around_call(self, claim: Claim) -> AsyncIterator[None]:
        """It holds from before the first wait, so a check just before this cannot race."""
        self._claims[claim.id] = claim
        self._under_way.add(claim.id)
        try:
            try:
                stored = claim.model_dump_json()
                await self._store.run(records.add_claim, claim.id, claim.node, stored)
            except BaseException:
                self.drop([claim])
                raise
            yield
        except NodeLostError as error:
            if not error.was_sent:
                await self._store.run(records.end_claim, claim.id, None)
                self.drop([claim])
            raise
        finally:
            self._under_way.remove(claim.id)

    @asynccontextmanager
    async def made_before(self, tenant: str, retry: Retry | None) -> AsyncIterator[list[Placed]]:
        """The machines that this request has made already. Its repeats wait for the block."""
        if retry is None:
            yield []
            return
        async with self._retries.hold((tenant, retry.request_id)):
            for claim in self.of(tenant):
                if claim.retry is not None and claim.retry.request_id == retry.request_id:
                    await self._wait_for_end(claim)
            row = await self._store.run(tables.find_request, tenant, retry.request_id)
            machines = self._directory.machines(tenant) if row else []
            yield retry.made(row, {each.machine.id: each for each in machines})

    async def _wait_for_end(self, claim: Claim) -> None:
        """Of a call that was cut short. Only its node knows what came of it."""
        deadline = anyio.current_time() + _EARLIER_CALL_WAIT_S
        while claim.id in self._claims:
            node = self._directory.nodes.get(claim.node)
            if node is None or not node.is_reachable or anyio.current_time() > deadline:
                raise NodeLostError(was_sent=True)
            await node.refresh()
            await anyio.sleep(_EARLIER_CALL_POLL_S)
