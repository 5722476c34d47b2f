"""One named machine: its state, and the way to its agent. `transitions` has the other changes.

    paused ◀──▶ running ◀──▶ hibernated        Any use wakes a suspended machine.
                ▼ ▲ ▼ ▲
           stopped   failed                    Any use boots a stopped one from its disk.
                                               Only an earlier state brings back a failed one.

A machine is also *held* while the host's disk has no room for its writes. That shows as paused, and
is not stored. Its VMM is paused, or runs only its agent, for requests that read or kill.

The store always names a bundle that is whole. Each change makes a new bundle, commits its name
and only then removes the old one, so a daemon can die at any point and the next finds one or the
other.
"""

import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from sqlite3 import Connection
from typing import Any, Literal, TypeVar

import anyio
from anyio import to_thread

from sandbox_core.api.machines import MachineInfo, MachineState
from sandbox_core.audit.trail import Trail
from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError, HostFullError
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.channel import ClosedError, UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.machines import lifetimes
from sandbox_core.machines.guests import (
    GUEST_FAULTS,
    Guest,
    adopt_guest,
    describe_fault,
    end_stray_vmm,
    remove_bundle,
)
from sandbox_core.machines.refusals import held, moving
from sandbox_core.machines.services import Services
from sandbox_core.store import tables
from sandbox_core.vmm.bundle import Bundle, Manifest
from sandbox_core.vmm.errors import VmmError
from sandbox_core.vmm.vmm import BOUNDARIES, Boundary

logger = logging.getLogger(__name__)

_RECORD_DELAY_S = 0.1
# A VMM's sockets close a moment before its jail has ended.
_JAIL_LAG_S = 0.2
# Until its agent has frozen them, a held machine's processes can write.
_FREEZE_TIMEOUT_S = 15
_LOST_MEMORY = (
    "The saved memory of `{name}` could not be loaded, as can happen after an upgrade, so it was "
    "booted from its disk. Its files are whole, but its processes were lost."
)
_BOOTED = "`{name}` was booted from its disk, since {problem}. Its processes were lost."
_WOKEN = "`{name}` was woken from hibernation, with its processes."
# One that reboots again sooner than this waits to be used, so that a loop costs the host nothing.
_REBOOT_GAP_S = 120
_T = TypeVar("_T")


class Machine:
    def __init__(self, services: Services, row: tables.MachineRow) -> None:
        self._services = services
        self.row = row
        self.manifest = Manifest.model_validate_json(row.manifest)
        self.guest: Guest | None = None
        # Held for each change of state. Requests to the agent wait for it but do not hold it.
        self._lock = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()
        self.destroyed = False
        self.used_at = time.monotonic()
        # Counts the times that it has lost its processes and kept its disk.
        self.stops = 0
        # Replaced whenever its files may have gone back, so that a copy under way can tell.
        self.generation = secrets.token_hex(8)
        self._rebooted_at = -math.inf
        # For the next result about this machine.
        self.notes: list[str] = []
        # Those that its guest has been given, to be redacted from whatever it shows.
        self.secrets: Sequence[str] = ()
        self.trail = Trail(services.auditor, row, lambda: self.secrets)
        # Unlike failure this can pass: the host may only have been busy.
        self.unresponsive = False
        self.is_held = False
        self._answers_while_held = False
        # What its journal of changes must go on knowing, besides its birth.
        self.marks: Callable[[], list[str]] = list
        # Those under way that may change it. A move to another node waits for them.
        self.calls: set[object] = set()
        # From the start of such a move no call begins, and once it is packed nothing wakes it.
        self.is_leaving = self.is_packed = False
        # Run for each guest that the machine comes to have.
        self.serve_network: Callable[[Guest], Awaitable[None]] | None = None
        # Asks its tenant's policy.
        self.allows_root: Callable[[], Awaitable[bool]]

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def state(self) -> MachineState:
        if self.is_held:
            return "paused"
        return "failed" if self.unresponsive else self.row.state

    @property
    def boundary(self) -> Boundary:
        return BOUNDARIES[self.manifest.backend]

    @property
    def persistent(self) -> bool:
        return self.row.expires_at == lifetimes.NEVER

    @property
    def suspended(self) -> bool:
        return self.is_held or self.row.state in ("paused", "hibernated", "stopped")

    @property
    def finished(self) -> bool:
        """Whether its processes are gone for good."""
        return self.destroyed or self.row.state == "failed"

    @property
    def bundle(self) -> Bundle:
        return self._services.bundle(self.row.bundle)

    def begin_call(self, call: object) -> None:
        if self.is_leaving:
            raise moving(self.name)
        self.calls.add(call)

    def info(self, egress: list[str], egress_ceiling: list[str] | None) -> MachineInfo:
        return MachineInfo(
            machine=self.name,
            state=self.state,
            boundary=self.boundary,
            backend=self.manifest.backend,
            image=self.manifest.image,
            **self.manifest.size.model_dump(),
            egress=egress,
            egress_ceiling=egress_ceiling,
            expires_at=lifetimes.shown(self.row.expires_at),
            persistent=self.persistent,
            notes=[self.error().message] if self.is_held or self.state == "failed" else [],
        )

    def error(self) -> FirecellError:
        """Why the machine cannot be used."""
        if self.is_packed:  # Not before, when a call under way may have done something.
            return moving(self.name)
        if self.destroyed:
            return FirecellError(
                "not_found", f"Machine `{self.name}` has been destroyed. Create another."
            )
        if self.is_held:
            can_be_read = self._services.capacity.disk.lets_held_kernels_run(self.row.tenant)
            return held(self.name, can_be_read=can_be_read)
        if self.row.state == "stopped":
            why = f"has lost its processes: {self.row.problem}. Any use boots it from its disk."
        elif self.row.state == "failed":
            why = f"has failed: {self.row.problem}. Restore a checkpoint, or destroy it."
        else:
            why = "does not answer. It may recover, so try once more; if not, destroy it."
        return FirecellError("machine_failed", f"Machine `{self.name}` {why}")

    async def ask(
        self, call: Callable[[Agent], Awaitable[_T]], *, wake: bool = True, while_held: bool = False
    ) -> _T:
        """Make a request of the agent, again if a change of state cuts it short.

        Without `wake`, a suspended machine is waited for, and a stopped one is an error. Only a
        request that writes nothing may be made `while_held`. Raises FirecellError or RefusedError.
        """
        stops_before = self.stops
        while True:
            if self.stops > stops_before + 1:  # It may be this very request that brings it down.
                raise self.error()
            guest = await self._running_guest(wake, while_held)
            try:
                answer = await call(guest.agent)
            except ClosedError:
                continue
            except (UnresponsiveError, ProtocolError, VmmError) as error:
                if guest is self.guest:
                    async with self._lock:
                        await self.on_fault(guest, error)
                if self.unresponsive or self.finished:
                    raise self.error() from None
            else:
                self.unresponsive = False
                return answer

    def forget_job(self, job: str) -> None:
        if self.guest is not None:
            self.guest.agent.forget(job)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Keep the machine's state and bundle from changing, and hold back new requests."""
        async with self._lock:
            if self.destroyed:
                raise self.error()
            yield

    async def with_bundle(self, work: Callable[[Bundle], _T]) -> _T:
        async with self.locked():
            return await to_thread.run_sync(work, self.bundle)

    async def wake(self, *, while_held: bool = False) -> None:
        await self._running_guest(wake=True, while_held=while_held)

    async def _running_guest(self, wake: bool, while_held: bool) -> Guest:
        while True:
            async with self._lock:
                if wake and self.suspended:
                    self._services.meter.check_hours(self.row.tenant)
                    await self.end_hold_if_there_is_room()
                if not wake and self.row.state == "stopped":
                    raise self.error()
                if self.is_held and while_held and (wake or self._answers_while_held):
                    return await self._held_guest()
                if wake or self.finished or not self.suspended:
                    try:
                        return await self.awake_guest()
                    except HostFullError:
                        if not self.is_held or (wake and not while_held):
                            raise
                        continue  # It stalled as it woke.
                changed = self._changed
            await changed.wait()

    async def _held_guest(self) -> Guest:
        """The guest, with only its agent running. The caller holds the lock."""
        if (guest := self.guest) is None or self.destroyed:
            raise self.error()
        if not self._answers_while_held:
            disk = self._services.capacity.disk
            await disk.make_room_to_read()
            if not disk.lets_held_kernels_run(self.row.tenant):
                raise self.error()
            with anyio.CancelScope(shield=True):  # Or its processes could be left running.
                try:
                    with anyio.fail_after(scaled(_FREEZE_TIMEOUT_S)):
                        await guest.run_agent_alone([self.row.birth_mark, *self.marks()])
                except (*GUEST_FAULTS, TimeoutError) as error:
                    logger.warning(
                        "Machine %s did not freeze: %s", self.name, describe_fault(error)
                    )
                    await self.hold()
                    raise held(self.name, can_be_read=False) from None
            self._answers_while_held = True
            self._announce()
        return guest

    async def hold(self) -> None:
        """Pause it until the host's disk has room. The caller holds the lock."""
        if (guest := self.guest) is None or (self.row.state != "running" and not self.is_held):
            return
        if not self.is_held:
            self.trail.record("machine_paused", reason="the host's disk is nearly full")
        self.is_held, self._answers_while_held = True, False
        self._announce()
        with anyio.CancelScope(shield=True):
            try:
                await guest.hold()
            except VmmError as error:  # If it has ended, `_watch` is about to say so.
                logger.warning("Could not hold %s: %s", self.name, describe_fault(error))

    async def hold_if_stalled(self, guest: Guest) -> None:
        if await guest.is_stalled():
            async with self._lock:
                if guest is self.guest and not guest.paused:
                    await self.hold()

    async def end_hold_if_there_is_room(self) -> None:
        """The caller holds the lock."""
        if self.is_held:
            await self._services.capacity.disk.measure()
            if not self._services.capacity.disk.is_low:
                self.is_held = False
                self._announce()
                self._services.start_soon(self._run_on)

    async def _run_on(self) -> None:
        with suppress(FirecellError):
            async with self._lock:
                if not self.suspended:
                    await self.awake_guest()

    async def awake_guest(self) -> Guest:
        """The guest, running. The caller holds the lock."""
        await self.end_hold_if_there_is_room()
        if self.finished or self.is_packed or self.is_held:
            raise self.error()
        if self.guest is None:
            await self._services.capacity.disk.make_room_to_wake()
            with self.room_to_wake():
                if self.row.state == "stopped":
                    woken = await self._services.boot_again(self.bundle)
                else:
                    woken = await self._services.revive(
                        self.bundle, self.bundle.birth, share_disk=True, may_boot=True
                    )
                # Before it runs: from then on the shared disk no longer matches the saved memory.
                await self.move_to(woken.bundle, woken)
            if self.persistent and not woken.lost_memory:
                self.notes.append(_WOKEN.format(name=self.name))
        guest = self.guest
        if guest is None:
            raise self.error()
        if self.row.state == "paused":
            # The store can wait. If it says paused after a crash, the next use resumes again.
            self.row = self.row._replace(state="running")
            self._announce()
            self._services.start_soon(self._record_soon)
        try:
            answers = guest.stale
            await guest.settle(allow_root=await self.allows_root())
            self.unresponsive &= not answers
        except GUEST_FAULTS as error:
            await self.on_fault(guest, error)
            raise self.error() from None
        return guest

    def room_to_wake(self) -> AbstractContextManager[None]:
        if self.guest is not None:
            return nullcontext()
        return self._services.capacity.waking(self.manifest.size.memory_mib)

    async def _record_soon(self) -> None:
        await anyio.sleep(_RECORD_DELAY_S)
        async with self._lock:
            await self._services.store.run(tables.update_machine, self.row)

    async def on_fault(self, guest: Guest, error: Exception) -> None:
        """The caller holds the lock.

        A fault's own message can quote the guest, so it goes to the log and not to callers.
        """
        if guest is not self.guest or self.destroyed:
            return
        logger.warning("Machine %s of %s: %s", self.name, self.row.tenant, describe_fault(error))
        if isinstance(error, VmmError):
            with anyio.move_on_after(_JAIL_LAG_S, shield=True):
                await guest.vmm.wait_ended()
        if isinstance(error, ProtocolError):
            await self._lose_guest(f"its agent sent {error}")
        elif guest.vmm.ended_by_reboot():
            await self._end("stopped", "it was rebooted")
            if time.monotonic() - self._rebooted_at > _REBOOT_GAP_S:
                self._services.start_soon(self.wake)
            self._rebooted_at = time.monotonic()
        elif not guest.vmm.alive:
            await self._lose_guest("it crashed or was shut down")
        elif await guest.is_stalled():
            await self.hold()
        else:
            self.unresponsive = True

    def attach(self, guest: Guest, why_stopped: str | None = None) -> None:
        """Take ownership of the guest that runs in this machine's bundle."""
        self.guest = guest
        guest.agent.is_durable = self.persistent
        if guest.lost_memory:
            guest.new_name = self.name
            note = _BOOTED if why_stopped else _LOST_MEMORY
            self.notes.append(note.format(name=self.name, problem=why_stopped))
        self._services.start_soon(self._watch, guest)
        if self.serve_network is not None:
            self._services.start_soon(self.serve_network, guest)

    async def _watch(self, guest: Guest) -> None:
        await guest.vmm.wait_ended()
        async with self._lock:
            await self.on_fault(guest, VmmError(f"the VMM ended: {guest.vmm.last_words()}"))

    async def adopt(self) -> None:
        """Take over from an earlier daemon."""
        if self.row.state not in ("running", "paused"):
            await end_stray_vmm(self.bundle)
            return
        guest = await adopt_guest(self.bundle, self.manifest, self._services.backends.launcher)
        if guest is None:
            await end_stray_vmm(self.bundle)  # For its cgroups.
            await self._lose_guest("it stopped while no daemon was running")
        else:
            self.attach(guest)
            if self.row.state == "running":
                self._services.start_soon(self.wake)

    async def move_to(
        self, bundle: Bundle, guest: Guest | None, also: Callable[[Connection], None] | None = None
    ) -> None:
        """Make `bundle` the machine's, and remove its old one. The caller holds the lock.

        With no guest, the machine is then hibernated. If this fails, `guest` is destroyed.
        """
        old_bundle, old_guest, old_row = self.bundle, self.guest, self.row
        manifest = guest.manifest if guest else self.manifest

        def with_the_move(db: Connection) -> None:
            if guest is not None and guest.lost_memory:
                tables.interrupt_jobs(db, self.row.id)
            if also is not None:
                also(db)

        with anyio.CancelScope(shield=True):
            try:
                await to_thread.run_sync(bundle.take_over_from, old_bundle)
                if guest is not None and self.persistent:
                    await to_thread.run_sync(bundle.sync)
                await self.commit(
                    with_the_move,
                    state="running" if guest else "hibernated",
                    bundle=bundle.name,
                    manifest=manifest.model_dump_json(),
                    problem=None,
                )
            except BaseException:
                if guest is not None:
                    await guest.destroy()
                raise
            self.guest, self.manifest, self.is_held = None, manifest, False
            if guest is not None:
                self.attach(guest, old_row.problem if old_row.state == "stopped" else None)
            if guest is None or old_guest is None or self.persistent:
                # After a power cut, the store must not name a hibernated bundle that has gone.
                await self._services.store.flush()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(
                    old_guest.destroy if old_guest else lambda: remove_bundle(old_bundle)
                )
                if guest is not None:
                    with suppress(FirecellError):  # The next use tries again, and reports it.
                        await self.awake_guest()

    async def _lose_guest(self, problem: str) -> None:
        can_boot = self.persistent or (self.guest is not None and self.guest.disk_is_whole)
        await self._end("stopped" if can_boot else "failed", problem)

    async def fail(self, problem: str) -> None:
        """The caller holds the lock."""
        await self._end("failed", problem)

    async def _end(self, state: Literal["stopped", "failed"], problem: str) -> None:
        """Its disk stays until it is destroyed."""
        guest, self.guest = self.guest, None
        self.stops += 1
        self.is_held = False
        self.generation = secrets.token_hex(8)
        self.row = self.row._replace(state=state, problem=problem)
        self.trail.record(f"machine_{state}", reason=problem)
        self._announce()
        with anyio.CancelScope(shield=True):
            if guest is not None:
                await guest.stop()
            try:
                await self.commit()
            except Exception:
                # The next daemon finds no VMM, and comes to the same conclusion.
                logger.exception("Could not record that")

    async def commit(
        self, also: Callable[[Connection], None] | None = None, **changes: Any
    ) -> None:
        """The caller holds the lock."""
        row = self.row._replace(**changes)

        def transaction(db: Connection) -> None:
            tables.update_machine(db, row)
            if also is not None:
                also(db)

        await self._services.store.run(transaction)
        self.row = self.row._replace(**changes)
        self._announce()

    async def set_expiry(self, expires_at: float) -> None:
        """Without the lock, which a slow change of state could hold until it is too late."""
        await self._services.store.run(tables.set_expiry, self.row.id, expires_at)
        self.row = self.row._replace(expires_at=expires_at)
        await self._services.store.flush()
        if self.destroyed:
            raise self.error()

    def _announce(self) -> None:
        self.unresponsive = False
        self._changed.set()
        self._changed = anyio.Event()

    async def destroy(self) -> None:
        self.destroyed = True
        if self.guest is not None:
            self.guest.vmm.kill_nowait()  # So that nothing holds the lock to wait for it.
        with anyio.CancelScope(shield=True):
            async with self._lock:
                guest, self.guest = self.guest, None
                self._announce()
                await self._services.forget_then_free(
                    lambda db: tables.remove_machine(db, self.row.id),
                    guest.destroy if guest else lambda: remove_bundle(self.bundle),
                )

    async def release(self) -> None:
        """Leave the VMM, if there is one, for the next daemon."""
        guest, self.guest = self.guest, None
        if guest is not None:
            await guest.release()
