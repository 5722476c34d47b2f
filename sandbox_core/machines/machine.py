"""One machine: its parts, and how it is shown to callers."""

import json
import time
from collections.abc import Container
from dataclasses import dataclass, field

import anyio

from policies.limits import Boundary
from sandbox_core.api import Caller
from sandbox_core.api.machines import ListedMachine, MachineInfo, RunningJob
from sandbox_core.api.reports import ShownMachine, kind_of
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.machines import lifetimes
from sandbox_core.machines.jobs.jobs import Jobs
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine_network import MachineNetwork
from sandbox_core.machines.refusals import paused
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.saver import Saver
from sandbox_core.machines.state import HELD
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.store import tables


@dataclass(eq=False)
class Machine:
    lifecycle: Lifecycle
    supervisor: Supervisor
    saver: Saver
    network: MachineNetwork
    jobs: Jobs
    saved_states: SavedStates
    editing: anyio.Lock = field(default_factory=anyio.Lock)
    diffing: anyio.Lock = field(default_factory=anyio.Lock)
    # The calls that may change it. A migration lets no more begin, and waits for them to end.
    open_calls: int = 0
    is_leaving: bool = False

    @property
    def row(self) -> tables.MachineRow:
        return self.lifecycle.row

    @property
    def size(self) -> Size:
        return self.supervisor.manifest.size

    @property
    def boundary(self) -> Boundary:
        return self.supervisor.manifest.capabilities.boundary

    @property
    def delegator(self) -> str | None:
        return self.network.permissions.delegator

    @property
    def holds_work(self) -> bool:
        run = self.network.permissions.run
        return run is not None and run.holds_work

    def expiry_notes(self) -> list[str]:
        return [] if self.holds_work else lifetimes.warnings(self.row, time.time())

    def latest_row(self) -> tables.MachineRow:
        return self.row._replace(
            permissions=self.network.permissions.model_dump_json(),
            uploaded_bytes=self.network.gateway.uploaded_bytes,
        )

    def checkpoints(self) -> list[tables.SavedRow]:
        return self.saved_states.of(self.row.tenant, self.row.id)

    async def save_for_forks(self) -> tuple[Bundle, list[tables.JobRow]]:
        """A bundle, which the caller owns, and the jobs that run in it."""
        with self.jobs.copying():
            async with self.supervisor.locked():
                await self.supervisor.awake_guest()
                await self.saver.require_installed_engine()
                saved, jobs = await self.saver.save(durable=False)
                return saved, self.jobs.rows(jobs)

    def is_visible_to(self, caller: Caller) -> bool:
        return caller.can_see(self.row.id, self.row.ancestors, self.network.permissions)

    def info(self) -> MachineInfo:
        life, manifest = self.lifecycle, self.supervisor.manifest
        ceiling = self.network.permissions.ceiling
        is_stuck = life.state in HELD or life.shown_state == "failed"
        notes = [life.error().message] if is_stuck else []
        notes += [paused(self.row.name).message] if self.row.pause_rank else []
        if self.holds_work and life.has_expired:
            notes.append(lifetimes.kept_for_its_work(self.row))
        return MachineInfo(
            machine=self.row.name,
            state=life.shown_state,
            boundary=self.boundary,
            backend=manifest.backend,
            image=manifest.image,
            **manifest.size.model_dump(),
            egress=self.network.egress(),
            egress_ceiling=None if ceiling is None else list(ceiling),
            labels=json.loads(self.row.labels),
            created_at=lifetimes.shown_birth(self.row.created_at),
            expires_at=lifetimes.shown(self.row.expires_at),
            persistent=life.is_persistent,
            notes=notes,
        )

    def listing(self, caller: Caller) -> ListedMachine:
        row, info = self.row, self.info()
        return ListedMachine(
            **dict(info) | {"notes": info.notes + self.expiry_notes()},
            jobs=[
                RunningJob(job=job.name, command=job.command, left_running=job.left_running)
                for job in self.jobs.with_processes()
            ],
            checkpoints=[each.name for each in self.checkpoints()],
            parent=None if row.id == caller.machine_id else row.parent,
            service=self.network.permissions.service,
            kind=kind_of(self.network.permissions),
            networks=self.network.networks(),
            peers=list(self.network.peers()),
            ports=self.network.urls() if caller.may_use("expose_port") else {},
        )

    def for_the_console(self, caller: Caller, ids_shown: Container[str]) -> ShownMachine:
        row = self.row
        return ShownMachine(
            **dict(self.listing(caller)),
            machine_id=row.id,
            ancestor_id=next((each for each in row.ancestors.split() if each in ids_shown), None),
            parent_id=None if row.id == caller.machine_id else row.ancestors.split(" ")[0] or None,
            pause_rank=row.pause_rank,
        )
