"""The machines of a home, by tenant and name."""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from policies.limits import Limits
from sandbox_core.errors import FirecellError
from sandbox_core.machines.guests import Guest
from sandbox_core.machines.jobs import Jobs
from sandbox_core.machines.keyed_lock import KeyedLock
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.refusals import reused_request_id
from sandbox_core.machines.services import Services
from sandbox_core.store import tables

logger = logging.getLogger(__name__)

_MAX_SUGGESTED_NAMES = 20


@dataclass(frozen=True)
class Entry:
    machine: Machine
    jobs: Jobs
    editing: anyio.Lock = field(default_factory=anyio.Lock)


class Retry(NamedTuple):
    """What lets a repeated request be known."""

    request_id: str
    digest: str


class Registry:
    def __init__(self, services: Services) -> None:
        self._services = services
        # None holds the place of a machine that is being made or destroyed.
        self._tenants: dict[str, dict[str, Entry | None]] = {}
        self._requests = KeyedLock[tuple[str, str]]()

    def entries(self, tenant: str | None = None) -> list[Entry]:
        tenants = self._tenants.values() if tenant is None else [self._tenants.get(tenant, {})]
        return [entry for names in tenants for entry in names.values() if entry is not None]

    def get(self, tenant: str, name: str) -> Entry:
        if (entry := self._tenants.get(tenant, {}).get(name)) is not None:
            return entry
        names = [entry.machine.name for entry in self.entries(tenant)][:_MAX_SUGGESTED_NAMES]
        others = f"Use one of: {', '.join(names)}; or create" if names else "Create"
        raise FirecellError(
            "not_found",
            f"There is no machine `{name}`; it may have expired or been destroyed. "
            f"{others} one with create_isolated_machine.",
        )

    async def load(self) -> set[str]:
        """Adopt the machines in the store, and return the bundles to keep."""
        rows = await self._services.store.run(tables.machines)
        for row in rows:
            entry = self._enter(row)
            await entry.machine.adopt()
            await entry.jobs.adopt()
        return {row.bundle for row in rows}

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
                raise FirecellError(
                    "not_found",
                    "What this `request_id` made has since been destroyed. Use a new `request_id`.",
                )
            yield made

    @contextmanager
    def reserve(self, tenant: str, name: str | None, limits: Limits) -> Iterator[str]:
        """Hold a name and a place in the quota. Nothing here waits, so two cannot both pass."""
        names = self._tenants.setdefault(tenant, {})
        if name in names:
            raise FirecellError(
                "already_exists",
                f"There is already a machine `{name}`. Use it, or choose another name.",
            )
        limits.check_count(existing=len(names), adding=1)
        while name is None or name in names:
            name = f"cell-{secrets.token_hex(3)}"
        names[name] = None
        try:
            yield name
        finally:
            if names[name] is None:
                del names[name]

    async def add(
        self, tenant: str, name: str, guest: Guest, lifetime_s: int, retry: Retry | None
    ) -> Entry:
        """Give a reserved name its guest. If this fails, the guest is destroyed."""
        now = time.time()
        row = tables.MachineRow(
            id=secrets.token_hex(8),
            tenant=tenant,
            name=name,
            state="running",
            bundle=guest.bundle.name,
            manifest=guest.manifest.model_dump_json(),
            created_at=now,
            expires_at=now + lifetime_s,
        )
        try:
            request = retry and tables.RequestRow(tenant, *retry, row.id, now)
            await self._services.store.run(tables.add_machines, [row], request)
        except BaseException:
            await guest.destroy()
            raise
        entry = self._enter(row)
        entry.machine.attach(guest, settled=True)
        return entry

    def _enter(self, row: tables.MachineRow) -> Entry:
        machine = Machine(self._services, row)
        entry = Entry(machine, Jobs(self._services, machine))
        self._tenants.setdefault(row.tenant, {})[row.name] = entry
        return entry

    async def destroy(self, entry: Entry) -> None:
        names, name = self._tenants[entry.machine.row.tenant], entry.machine.name
        if names.get(name) is entry:
            names[name] = None
            try:
                await entry.machine.destroy()
            finally:
                del names[name]

    async def destroy_expired(self, now: float) -> None:
        for entry in self.entries():
            if entry.machine.row.expires_at <= now:
                logger.info("Machine %s has expired", entry.machine.name)
                await self.destroy(entry)
