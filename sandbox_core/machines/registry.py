"""The machines of a home, by tenant and name."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel
from anyio import to_thread

from policies.limits import Limits
from policies.network.reach import Reach
from sandbox_core.api import Caller, Request
from sandbox_core.api.machines import MachineInfo
from sandbox_core.credentials.issuer import Issuer
from sandbox_core.machines.guests import Guest
from sandbox_core.machines.jobs import Jobs
from sandbox_core.machines.keyed_lock import KeyedLock
from sandbox_core.machines.lending import Lending
from sandbox_core.machines.link import Link
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.naming import Wanted, name_taken
from sandbox_core.machines.network import Network
from sandbox_core.machines.refusals import made_and_destroyed, no_such_machine, reused_request_id
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.services import Services
from sandbox_core.network.dns import StandIns
from sandbox_core.store import tables
from sandbox_core.vmm.bundle import Size


@dataclass(frozen=True)
class Entry:
    machine: Machine
    link: Link
    jobs: Jobs
    saved_states: SavedStates
    editing: anyio.Lock = field(default_factory=anyio.Lock)
    diffing: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def size(self) -> Size:
        return self.machine.manifest.size

    def is_visible_to(self, caller: Caller) -> bool:
        row = self.machine.row
        return caller.can_see(row.id, row.ancestors, is_service=self.link.reach.service)

    def info(self) -> MachineInfo:
        ceiling = self.link.reach.ceiling
        return self.machine.info(self.link.egress(), None if ceiling is None else list(ceiling))

    def latest_row(self) -> tables.MachineRow:
        return self.machine.row._replace(
            reach=self.link.reach.model_dump_json(), uploaded_bytes=self.link.gateway.uploaded_bytes
        )

    def checkpoints(self) -> list[tables.SavedRow]:
        return self.saved_states.of(self.machine.row.tenant, self.machine.row.id)

    def marks(self) -> list[str]:
        """What its journal of changes must go on knowing, besides its birth."""
        return [row.bundle for row in self.checkpoints()]


@dataclass(frozen=True, eq=False)
class Reserved:
    """Holds the place of a machine that is being made or destroyed."""

    size: Size


class Retry(NamedTuple):
    """What lets a repeated request be known."""

    request_id: str
    digest: str

    @classmethod
    def of(cls, request_id: str | None, request: Request[Any], caller: Caller) -> "Retry | None":
        """Callers who see different machines cannot replay, or use up, each other's ids."""
        if request_id is None:
            return None
        return cls(f"{caller.machine_id or ''} {request_id}", request.digest())


class Birth(NamedTuple):
    """What new machines begin with, besides their guests."""

    expires_at: float
    mark: str
    jobs: Sequence[tables.JobRow]
    reach: Reach
    who: str
    parent: tables.MachineRow | None = None
    stand_ins: StandIns | None = None

    @classmethod
    def by_fork(
        cls, parent: tables.MachineRow, mark: str, jobs: Sequence[tables.JobRow], who: str
    ) -> "Birth":
        """`parent` is from `Entry.latest_row`."""
        reach = Reach.model_validate_json(parent.reach)
        return cls(parent.expires_at, mark, jobs, reach, who, parent)


class Registry:
    def __init__(
        self, services: Services, saved_states: SavedStates, network: Network, issuer: Issuer
    ) -> None:
        self._services = services
        self._network = network
        self._issuer = issuer
        self._saved_states = saved_states
        self._tenants: dict[str, dict[str, Entry | Reserved]] = {}
        self._requests = KeyedLock[tuple[str, str]]()
        services.capacity.awake_mib = lambda: sum(each.size.memory_mib for each in self.awake())

    def entries(self, tenant: str | None = None) -> list[Entry]:
        tenants = self._tenants.values() if tenant is None else [self._tenants.get(tenant, {})]
        return [entry for names in tenants for entry in names.values() if isinstance(entry, Entry)]

    def awake(self, tenant: str | None = None) -> list[Entry]:
        return [entry for entry in self.entries(tenant) if entry.machine.guest is not None]

    def visible(self, tenant: str, caller: Caller) -> list[Entry]:
        return [entry for entry in self.entries(tenant) if entry.is_visible_to(caller)]

    def get(self, tenant: str, name: str, caller: Caller) -> Entry:
        entry = self._tenants.get(tenant, {}).get(name)
        if isinstance(entry, Entry) and entry.is_visible_to(caller):
            return entry
        raise no_such_machine(name, [entry.machine.name for entry in self.visible(tenant, caller)])

    async def load(self) -> set[str]:
        """Adopt the machines in the store, and return the bundles to keep."""
        keep = set()
        for row in await self._services.store.run(tables.machines):
            entry = self.enter(row)
            await entry.machine.adopt()
            keep |= {row.bundle, *await entry.jobs.adopt()}
        return keep

    @asynccontextmanager
    async def made_before(self, tenant: str, retry: Retry | None) -> AsyncIterator[list[Entry]]:
        """The machines that this request has made already. Its repeats wait for the block."""
        if retry is None:
            yield []
            return
        async with self._requests.hold((tenant, retry.request_id)):
            row = await self._services.store.run(tables.find_request, tenant, retry.request_id)
            if row is not None and row.digest != retry.digest:
                raise reused_request_id()
            ids = row.machine_ids.split() if row else []
            made = [entry for entry in self.entries(tenant) if entry.machine.row.id in ids]
            if ids and not made:
                raise made_and_destroyed()
            yield made

    @contextmanager
    def reserve(
        self, tenant: str, wanted: Wanted, size: Size, limits: Limits
    ) -> Iterator[list[str]]:
        """Hold names, and room in the quotas and on the host. It never waits, so it cannot race."""
        taken = {name: each.size for name, each in self._tenants.get(tenant, {}).items()}
        chosen = wanted.choose(taken, size, limits)
        self._services.meter.check_hours(tenant)
        with (
            self._services.capacity.starting(size.memory_mib, len(chosen)),
            self.holding(tenant, chosen, size),
        ):
            yield chosen

    @contextmanager
    def holding(self, tenant: str, chosen: Sequence[str], size: Size) -> Iterator[None]:
        """Keep these names for machines that are entered within the block."""
        names, place = self._tenants.setdefault(tenant, {}), Reserved(size)
        if taken := names.keys() & chosen:
            raise name_taken(min(taken))
        names.update(dict.fromkeys(chosen, place))
        try:
            yield
        finally:
            for name in chosen:
                if names.get(name) is place:
                    del names[name]

    async def add(
        self, tenant: str, guests: Mapping[str, Guest], birth: Birth, retry: Retry | None
    ) -> list[Entry]:
        """Give reserved names their guests, all or none. On failure the guests are destroyed."""
        now, parent = time.time(), birth.parent
        rows = [
            tables.MachineRow(
                id=secrets.token_hex(8),
                tenant=tenant,
                name=name,
                state="running",
                bundle=guest.bundle.name,
                manifest=guest.manifest.model_dump_json(),
                created_at=now,
                expires_at=birth.expires_at,
                birth_mark=birth.mark,
                parent=parent.name if parent else None,
                reach=birth.reach.model_dump_json(),
                uploaded_bytes=parent.uploaded_bytes if parent else 0,
                ancestors=f"{parent.id} {parent.ancestors}".strip() if parent else "",
                problem=None,
                lineage_created_at=parent.lineage_created_at if parent else now,
            )
            for name, guest in guests.items()
        ]
        is_persistent = birth.expires_at == math.inf
        request = retry and tables.RequestRow(tenant, *retry, " ".join(row.id for row in rows), now)
        try:
            for guest in guests.values() if is_persistent else ():
                await to_thread.run_sync(guest.bundle.sync)
            await anyio.lowlevel.checkpoint_if_cancelled()
            await self._services.store.run(tables.add_machines, rows, birth.jobs, request)
        except BaseException:
            for guest in guests.values():
                await guest.destroy()
            raise
        entries = [self.enter(row) for row in rows]
        for entry, guest in zip(entries, guests.values(), strict=True):
            if birth.stand_ins is not None:
                entry.link.gateway.stand_ins = birth.stand_ins.copy()
            entry.machine.attach(guest)
            entry.machine.trail.record(
                "machine_created",
                who=birth.who,
                parent=entry.machine.row.parent,
                boundary=entry.machine.boundary,
                **entry.size.model_dump(),
                egress=entry.link.egress(),
            )
        self._services.meter.add(tenant, "machines_created", len(entries))
        for entry in entries:
            await entry.jobs.take_on(birth.jobs)
        if is_persistent:
            await self._services.store.flush()
        return entries

    def enter(self, row: tables.MachineRow) -> Entry:
        machine = Machine(self._services, row)
        link = self._network.add(machine)
        lending = Lending(self._services, self._issuer, link)
        jobs = Jobs(self._services, machine, link, lending)
        entry = Entry(machine, link, jobs, self._saved_states)
        machine.marks = entry.marks
        self._tenants.setdefault(row.tenant, {})[row.name] = entry
        return entry

    async def destroy(self, entry: Entry, reason: str) -> None:
        await self.remove(entry, "machine_destroyed", reason=reason)

    async def remove(self, entry: Entry, event: str, **fields: str) -> None:
        names, name = self._tenants[entry.machine.row.tenant], entry.machine.name
        if names.get(name) is entry:
            names[name] = Reserved(entry.size)
            entry.link.gateway.loans.end_all()
            self._network.remove(entry.link)
            entry.machine.trail.flush_repeats()
            entry.machine.trail.record(event, **fields)
            try:
                with anyio.CancelScope(shield=True):
                    await entry.machine.destroy()
                    for row in entry.checkpoints():
                        await self._saved_states.remove(row)
                    await entry.jobs.discard_undo()
            finally:
                del names[name]

    def expired(self, now: float) -> list[Entry]:
        return [entry for entry in self.entries() if entry.machine.row.expires_at <= now]
