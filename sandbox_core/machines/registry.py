"""The machines of a home, by tenant and name, and how each is put together from its parts."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, NamedTuple, TypeVar

import anyio
import anyio.lowlevel
from anyio import to_thread

from policies import delegation
from policies.limits import Limits
from policies.network.permissions import NetworkPermissions
from sandbox_core.api import Caller, Request
from sandbox_core.audit.auditor import Auditor
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.tasks import Background
from sandbox_core.credentials.issuer import SecretIssuer
from sandbox_core.credentials.logins import SavedLogins
from sandbox_core.engines.bundle import Size
from sandbox_core.engines.engines import Engines
from sandbox_core.engines.guests import Guest
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.host_network import HostNetwork, check_port_count
from sandbox_core.machines.jobs.credentials import CredentialBroker
from sandbox_core.machines.jobs.jobs import Jobs
from sandbox_core.machines.jobs.records import JobRecords
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.naming import Wanted, name_taken
from sandbox_core.machines.refusals import made_and_destroyed, no_such_machine, reused_request_id
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.saver import Saver
from sandbox_core.machines.state import FINISHED
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.network.dns import FakeIpTable
from sandbox_core.store import Store, tables
from sandbox_core.tenants.meter import Meter
from sandbox_core.tenants.policies import Policies

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Reserved:
    """Holds the place of a machine that is being made or destroyed."""

    size: Size
    delegator: str | None = None


class Retry(NamedTuple):
    """What lets a repeated request be known."""

    request_id: str
    digest: str

    @classmethod
    def of(cls, request_id: str | None, request: Request[Any], caller: Caller) -> "Retry | None":
        """Callers who see different machines cannot replay, or use up, each other's ids."""
        if request_id is None:
            return None
        scope = f"run:{caller.delegate_of}" if caller.delegate_of else caller.machine_id
        return cls(f"{scope or ''} {request_id}", request.digest())

    def made(self, row: tables.RequestRow | None, by_id: Mapping[str, _T]) -> list[_T]:
        """What is left of the machines that were made for the stored request."""
        if row is not None and row.digest != self.digest:
            raise reused_request_id()
        ids = row.machine_ids.split() if row else []
        if ids and by_id.keys().isdisjoint(ids):
            raise made_and_destroyed()
        return [by_id[each] for each in ids if each in by_id]


class Birth(NamedTuple):
    """What new machines begin with, besides their guests."""

    expires_at: float
    mark: str
    jobs: Sequence[tables.JobRow]
    permissions: NetworkPermissions
    who: str
    # These two are in JSON.
    env: str
    labels: str
    parent: tables.MachineRow | None = None
    fake_ips: FakeIpTable | None = None
    # Only then do the lasting credentials of its parent's jobs work in a fork.
    by_operator: bool = False

    @classmethod
    def by_fork(
        cls, parent: tables.MachineRow, mark: str, jobs: Sequence[tables.JobRow], who: str
    ) -> "Birth":
        """`parent` is from `Machine.latest_row`."""
        permissions = NetworkPermissions.model_validate_json(parent.permissions).holding_work(False)
        return cls(
            parent.expires_at, mark, jobs, permissions, who, parent.env, parent.labels, parent
        )


@dataclass(eq=False)
class Registry:
    _auditor: Auditor
    _engines: Engines
    _background: Background
    _capacity: Capacity
    _issuer: SecretIssuer
    _logins: SavedLogins
    _meter: Meter
    _network: HostNetwork
    _policies: Policies
    _saved_states: SavedStates
    _store: Store

    def __post_init__(self) -> None:
        self._tenants: dict[str, dict[str, Machine | Reserved]] = {}
        self._requests = KeyedLock[tuple[str, str]]()
        # So that neither side of a replacement is removed in the middle of it.
        self._names_changing = anyio.Lock(fast_acquire=True)
        self._capacity.awake_mib = lambda: sum(each.size.memory_mib for each in self.awake())

    def machines(self, tenant: str | None = None) -> list[Machine]:
        tenants = self._tenants.values() if tenant is None else [self._tenants.get(tenant, {})]
        return [each for names in tenants for each in names.values() if isinstance(each, Machine)]

    def awake(self, tenant: str | None = None) -> list[Machine]:
        return [each for each in self.machines(tenant) if each.supervisor.guest is not None]

    def visible(self, tenant: str, caller: Caller) -> list[Machine]:
        return [machine for machine in self.machines(tenant) if machine.is_visible_to(caller)]

    def get(self, tenant: str, name: str, caller: Caller) -> Machine:
        aliases = [delegation.own_name(name, caller.delegate_of)] if caller.delegate_of else []
        for machine in map(self._tenants.get(tenant, {}).get, (name, *aliases)):
            if isinstance(machine, Machine) and machine.is_visible_to(caller):
                return machine
        raise no_such_machine(name, [machine.row.name for machine in self.visible(tenant, caller)])

    async def load(self) -> set[str]:
        """Adopt the machines in the store, and return the bundles to keep."""
        keep = set()
        for row in await self._store.run(tables.machines):
            machine = self.enter(row)
            with machine.network.gateway.leases.catching_up():
                await machine.supervisor.adopt()
                keep |= {row.bundle, *await machine.jobs.adopt()}
        return keep

    @asynccontextmanager
    async def made_before(self, tenant: str, retry: Retry | None) -> AsyncIterator[list[Machine]]:
        """The machines that this request has made already. Its repeats wait for the block."""
        if retry is None:
            yield []
            return
        async with self._requests.hold((tenant, retry.request_id)):
            row = await self._store.run(tables.find_request, tenant, retry.request_id)
            yield retry.made(row, {each.row.id: each for each in self.machines(tenant)})

    @contextmanager
    def reserve(
        self, tenant: str, wanted: Wanted, size: Size, limits: Limits
    ) -> Iterator[list[str]]:
        """Hold names, and room in the quotas and on the host. It never waits, so it cannot race."""
        places = self._tenants.get(tenant, {})
        if wanted.delegator is not None:
            own = sum(each.delegator == wanted.delegator for each in places.values())
            delegation.check_count(existing=own, adding=wanted.number)
        chosen = wanted.choose({name: each.size for name, each in places.items()}, size, limits)
        self._meter.check_hours(tenant)
        with (
            self._capacity.starting(size.memory_mib, len(chosen)),
            self.holding(tenant, chosen, size, wanted.delegator),
        ):
            yield chosen

    @contextmanager
    def holding(
        self, tenant: str, chosen: Sequence[str], size: Size, delegator: str | None = None
    ) -> Iterator[None]:
        """Keep these names for machines that are entered within the block."""
        names, place = self._tenants.setdefault(tenant, {}), Reserved(size, delegator)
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
    ) -> list[Machine]:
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
                permissions=birth.permissions.model_dump_json(),
                uploaded_bytes=parent.uploaded_bytes if parent else 0,
                ancestors=f"{parent.id} {parent.ancestors}".strip() if parent else "",
                problem=None,
                lineage_created_at=parent.lineage_created_at if parent else now,
                env=birth.env,
                labels=birth.labels,
            )
            for name, guest in guests.items()
        ]
        is_persistent = birth.expires_at == math.inf
        request = retry and tables.RequestRow(tenant, *retry, " ".join(row.id for row in rows), now)

        def add_rows(db: Connection) -> None:
            tables.add_machines(db, rows, birth.jobs, request)
            if parent and birth.by_operator:
                tables.inherit_placeholders(db, parent.id, rows)

        try:
            for guest in guests.values() if is_persistent else ():
                await to_thread.run_sync(guest.bundle.sync)
            await anyio.lowlevel.checkpoint_if_cancelled()
            await self._store.run(add_rows)
        except BaseException:
            for guest in guests.values():
                await guest.destroy()
            raise
        machines = [self.enter(row) for row in rows]
        for machine, guest in zip(machines, guests.values(), strict=True):
            if birth.fake_ips is not None:
                machine.network.gateway.fake_ips = birth.fake_ips.copy()
            machine.supervisor.attach(guest)
            machine.lifecycle.trail.record(
                "machine_created",
                who=birth.who,
                parent=machine.row.parent,
                boundary=machine.boundary,
                **machine.size.model_dump(),
                egress=machine.network.egress(),
            )
        self._meter.add(tenant, "machines_created", len(machines))
        with ExitStack() as stack:  # Nothing has been awaited since their guests were attached.
            for machine in machines:
                stack.enter_context(machine.network.gateway.leases.catching_up())
            for machine in machines:
                await machine.jobs.take_on(birth.jobs, by_operator=birth.by_operator)
        if is_persistent:
            await self._store.flush()
        return machines

    def enter(self, row: tables.MachineRow) -> Machine:
        """It has no guest yet."""
        engines, capacity, states = self._engines, self._capacity, self._saved_states
        meter, store, background = self._meter, self._store, self._background
        life = Lifecycle(row, store, self._auditor, capacity.disk)
        supervisor = Supervisor(
            life, engines, capacity, states, self._policies, meter, store, background
        )
        saver = Saver(life, supervisor, engines, capacity.disk)
        network = self._network.add(life, supervisor)
        broker = CredentialBroker(life, network, self._issuer, self._logins, background)
        records = JobRecords(row, store, meter, capacity.disk)
        jobs = Jobs(life, supervisor, saver, network, broker, records, background)
        machine = Machine(life, supervisor, saver, network, jobs, states)
        self._tenants.setdefault(row.tenant, {})[row.name] = machine
        return machine

    async def destroy(self, machine: Machine, reason: str) -> None:
        await self.remove(machine, "machine_destroyed", reason=reason)

    async def remove(self, machine: Machine, event: str, **fields: str) -> None:
        names, name = self._tenants[machine.row.tenant], machine.row.name
        with anyio.CancelScope(shield=True):
            async with self._names_changing:
                if names.get(name) is not machine:
                    return
                names[name] = Reserved(machine.size)
                self._cut_off(machine, event, **fields)
            await self._free(machine, name)

    async def replace(self, machine: Machine, fork: Machine) -> None:
        """Destroy `machine`, and give `fork` its name and exposed ports.

        That is one transaction, so after any crash the name belongs to one or the other.
        """
        old, names, former_name = machine.row, self._tenants[machine.row.tenant], fork.row.name
        with anyio.CancelScope(shield=True):
            async with self._names_changing, machine.network.changing, fork.network.changing:
                if names.get(old.name) is not machine:
                    raise machine.lifecycle.error()
                if names.get(former_name) is not fork or fork.lifecycle.state in FINISHED:
                    raise fork.lifecycle.error()
                check_port_count(len(machine.network.ports | fork.network.ports))
                await self._store.run(tables.replace_machine, old, fork.row)
                self._network.move_ports(machine.network, fork.network)
                self._cut_off(machine, "machine_destroyed", reason=f"replaced by {former_name}")
                names[old.name], names[former_name] = fork, Reserved(machine.size)
                fork.lifecycle.take_name_of(old)
                self._network.rename(fork.network)
                for each in self.machines(old.tenant):
                    each.lifecycle.follow_renaming(fork.row)
            await self._store.flush()  # Or a power cut could bring back a machine with no files.
            await self._free(machine, former_name)

    def _cut_off(self, machine: Machine, event: str, **fields: str) -> None:
        machine.network.gateway.leases.end_all()
        self._network.remove(machine.network)
        machine.lifecycle.trail.flush_repeats()
        machine.lifecycle.trail.record(event, **fields)

    async def _free(self, machine: Machine, reserved_name: str) -> None:
        try:
            await machine.supervisor.destroy()
            for row in machine.checkpoints():
                await self._saved_states.remove(row)
            await machine.jobs.discard_undo()
        finally:
            del self._tenants[machine.row.tenant][reserved_name]

    async def forget(self, tenant: str) -> None:
        for machine in self.machines(tenant):
            await self.destroy(machine, "its tenant was removed")

    def expired(self) -> list[Machine]:
        return [machine for machine in self.machines() if machine.lifecycle.has_expired]

    async def expire(self, machine: Machine) -> None:
        """A run's work may be waiting for a host that slept, or for its person to come back."""
        if machine.holds_work:
            self._network.cut_off(machine.network)
        else:
            await self.destroy(machine, "expired")
