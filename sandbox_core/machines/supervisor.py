"""The owner of one machine's guest. It wakes the guest, carries requests to it, and sees it end."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from sqlite3 import Connection
from typing import TypeVar

import anyio
from anyio import to_thread

from sandbox_core.concurrency.tasks import Background, first_of
from sandbox_core.engines.bundle import Bundle, Manifest
from sandbox_core.engines.engines import Engines
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import (
    GUEST_FAULTS,
    Guest,
    describe_fault,
    end_stray_process,
    remove_bundle,
)
from sandbox_core.errors import FirecellError, HostFullError, machine_failed
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.channel import ClosedError, UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.lifecycle import Lifecycle, Transaction
from sandbox_core.machines.refusals import held
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.state import FINISHED, GONE, HELD, SUSPENDED, Event, State
from sandbox_core.store import Store, tables
from sandbox_core.tenants.meter import Meter
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

_STORE_DELAY_S = 0.1
# An engine's sockets close a moment before its jail has ended.
_JAIL_LAG_S = 0.2
# Until its agent has frozen them, a held machine's processes can write.
_FREEZE_TIMEOUT_S = 15
# A guest that does not answer must not be able to put off a person's pause.
_PAUSE_NOTICE_S = 2
# One that reboots again sooner than this waits to be used, so that a loop costs the host nothing.
_REBOOT_GAP_S = 120
_LOST_MEMORY = (
    "The saved memory of `{name}` could not be loaded, as can happen after an upgrade, so it was "
    "booted from its disk. Its files are whole, but its processes were lost."
)
_BOOTED = "`{name}` was booted from its disk, since {problem}. Its processes were lost."
_WOKEN = "`{name}` was woken from hibernation, with its processes."

_T = TypeVar("_T")


@dataclass(eq=False)
class Supervisor:
    """A method that says "locked" must be called within `locked`."""

    _life: Lifecycle
    _engines: Engines
    _capacity: Capacity
    _saved_states: SavedStates
    _policies: Policies
    _meter: Meter
    _store: Store
    _background: Background

    def __post_init__(self) -> None:
        self._tenant = self._life.row.tenant
        self.manifest = Manifest.model_validate_json(self._life.row.manifest)
        self.guest: Guest | None = None
        # Each is run for every guest that the machine comes to have, until that guest ends.
        self.guest_tasks: list[Callable[[Guest], Awaitable[None]]] = [self._watch]
        # Held for each change of state. Requests to the agent wait for it but do not hold it.
        self._lock = anyio.Lock(fast_acquire=True)
        self._rebooted_at = -math.inf

    @property
    def _name(self) -> str:
        return self._life.row.name

    @property
    def bundle(self) -> Bundle:
        return self._engines.bundle(self._life.row.bundle)

    def marks(self) -> list[str]:
        """What the guest's journal of changes must go on knowing: its birth and its checkpoints."""
        checkpoints = self._saved_states.of(self._tenant, self._life.row.id)
        return [self._life.row.birth_mark, *(row.bundle for row in checkpoints)]

    async def allows_root(self) -> bool:
        policy = await self._policies.known(self._tenant)
        return policy is not None and policy.limits.allow_root

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Keep the machine's state and bundle from changing, and hold back new requests."""
        async with self._lock:
            if self._life.state in GONE:
                raise self._life.error()
            yield

    async def ask(
        self, call: Callable[[Agent], Awaitable[_T]], *, wake: bool = True, while_held: bool = False
    ) -> _T:
        """Make a request of the agent, again if a change of state cuts it short.

        Without `wake`, a suspended machine is waited for, and a stopped one is an error. Only a
        request that writes nothing may be made `while_held`. Raises FirecellError or RefusedError.
        """
        life, stops_before = self._life, self._life.stops
        while True:
            if life.stops > stops_before + 1:  # It may be this very request that brings it down.
                raise life.error()
            guest = await self._running_guest(wake, while_held)
            was_frozen = life.state is State.FROZEN
            try:
                answer = await call(guest.agent)
            except ClosedError:
                continue
            except (UnresponsiveError, ProtocolError, EngineError) as error:
                if guest is self.guest:
                    async with self._lock:
                        await self._on_fault(guest, error)
                hangs = life.state is State.UNRESPONSIVE or (was_frozen and life.state in HELD)
                if hangs or life.state in FINISHED:
                    raise life.error() from None
            else:
                if life.can(Event.ANSWER):
                    life.apply(Event.ANSWER)
                return answer

    def forget_job(self, job: str) -> None:
        if self.guest is not None:
            self.guest.agent.forget(job)

    async def wake(self, *, while_held: bool = False) -> None:
        await self._running_guest(wake=True, while_held=while_held)

    async def _running_guest(self, wake: bool, while_held: bool) -> Guest:
        life = self._life
        while True:
            async with self._lock:
                if wake and life.state in SUSPENDED:
                    life.check_not_paused()
                    self._meter.check_hours(self._tenant)
                    await self.release_if_there_is_room()
                if not wake and life.state is State.STOPPED:
                    raise life.error()
                if while_held and (life.state is State.FROZEN or (wake and life.state in HELD)):
                    return await self._frozen_guest()
                if wake or life.state not in SUSPENDED:
                    try:
                        return await self.awake_guest()
                    except HostFullError:
                        if life.state not in HELD or (wake and not while_held):
                            raise
                        continue  # It stalled as it woke.
                changed = life.changed
            await changed.wait()

    async def awake_guest(self, *, to_suspend: bool = False) -> Guest:
        """Locked. The guest, running. If a person has paused it, that is only `to_suspend` it."""
        life = self._life
        if not to_suspend:
            life.check_not_paused()
        await self.release_if_there_is_room()
        if life.state in (State.HIBERNATED, State.STOPPED):
            await self._start_from_disk()
        if (guest := self.guest) is None or life.state in HELD | GONE:
            raise life.error()
        if life.state is State.PAUSED:
            # The store can wait. If it says paused after a crash, the next use resumes again.
            life.apply(Event.RESUME)
            self._background.start_soon(self._store_soon)
        try:
            must_answer = guest.stale
            await guest.settle(allow_root=await self.allows_root())
        except GUEST_FAULTS as error:
            await self._on_fault(guest, error)
            raise life.error() from None
        if must_answer and life.can(Event.ANSWER):
            life.apply(Event.ANSWER)
        return guest

    async def _start_from_disk(self) -> None:
        await self._capacity.disk.make_room_to_wake(self.bundle)
        with self.room_to_wake():
            if self._life.state is State.STOPPED:
                woken = await self._engines.boot_again(self.bundle)
            else:
                woken = await self._engines.revive(
                    self.bundle, self.bundle.birth, consume=True, may_boot=True
                )
            # Before it runs: from then on the shared disk no longer matches the saved memory.
            await self.move_to(woken.bundle, woken)
        if self._life.is_persistent and not woken.lost_memory:
            self._life.notes.append(_WOKEN.format(name=self._name))

    def room_to_wake(self) -> AbstractContextManager[None]:
        if self.guest is not None:
            return nullcontext()
        return self._capacity.waking(self.manifest.size.memory_mib)

    async def _store_soon(self) -> None:
        await anyio.sleep(_STORE_DELAY_S)
        async with self._lock:
            await self._life.store()

    async def pause(self) -> None:
        """Locked."""
        if self._life.state in HELD:
            await self.hold()
            await self._life.commit(Event.PAUSE)
        elif self._life.state not in SUSPENDED:
            guest = await self.awake_guest(to_suspend=True)
            with anyio.CancelScope(shield=True):
                try:
                    await guest.agent.hold_timeouts()
                    await guest.pause()
                    await self._life.commit(Event.PAUSE)
                except Exception as error:
                    guest.stale = True  # Which lets its timeouts run again.
                    await self.recover(guest, error)
                    raise

    async def pause_until_resumed(self, rank: int) -> None:
        """Locked. Unlike `pause`, this needs no help from the guest."""
        life, guest = self._life, self.guest
        if life.state in FINISHED:
            raise life.error()
        with anyio.CancelScope(shield=True):
            if life.state in SUSPENDED or guest is None:
                await self.pause()
            else:
                if guest.paused:  # After a failed save or an adoption, so it may really run.
                    await guest.resume()
                with anyio.move_on_after(_PAUSE_NOTICE_S), suppress(*GUEST_FAULTS):
                    await guest.agent.hold_timeouts()
                await guest.pause()
                life.apply(Event.PAUSE)
                await life.store()
            await life.set_pause_rank(rank)

    async def hold(self) -> None:
        """Locked. Pause it until the host's disk has room."""
        if (guest := self.guest) is None or not self._life.can(Event.HOLD):
            return
        if self._life.state not in HELD:
            self._life.trail.record("machine_paused", reason="the host's disk is nearly full")
        self._life.apply(Event.HOLD)
        with anyio.CancelScope(shield=True):
            try:
                await guest.hold()
            except EngineError as error:  # If it has ended, `_watch` is about to say so.
                logger.warning("Could not hold %s: %s", self._name, describe_fault(error))

    async def hold_if_stalled(self, guest: Guest) -> None:
        if await guest.is_stalled():
            async with self._lock:
                if guest is self.guest and not guest.paused:
                    await self.hold()

    async def _frozen_guest(self) -> Guest:
        if (guest := self.guest) is None:
            raise self._life.error()
        if self._life.state is not State.FROZEN:
            await self._capacity.disk.make_room_to_read()
            if not self._capacity.disk.lets_held_kernels_run(self._tenant):
                raise self._life.error()
            self._life.apply(Event.FREEZE)
            with anyio.CancelScope(shield=True):  # Or its processes could be left running.
                try:
                    with anyio.fail_after(_FREEZE_TIMEOUT_S):
                        await guest.run_agent_alone(self.marks())
                except (*GUEST_FAULTS, TimeoutError) as error:
                    logger.warning("%s did not freeze: %s", self._name, describe_fault(error))
                    await self.hold()
                    raise held(self._name, can_be_read=False) from None
        return guest

    async def release_if_there_is_room(self) -> None:
        """Locked."""
        if self._life.state in HELD:
            await self._capacity.disk.measure()
            if not self._capacity.disk.is_low:
                self._life.apply(Event.RELEASE)
                self._background.start_soon(self._run_on)
                self._background.start_soon(self._store_soon)

    async def _run_on(self) -> None:
        with suppress(FirecellError):
            async with self._lock:
                if self._life.state not in SUSPENDED:
                    await self.awake_guest()

    async def recover(self, guest: Guest, error: BaseException) -> None:
        """Locked. Run on after a failure. If it was the guest's, raise the caller's error."""
        life = self._life
        if isinstance(error, GUEST_FAULTS):
            await self._on_fault(guest, error)
        if guest is self.guest and life.state not in SUSPENDED:
            with suppress(FirecellError):  # The next use of the machine tries again.
                await self.awake_guest()
        if isinstance(error, GUEST_FAULTS):
            if life.state in FINISHED | HELD | {State.UNRESPONSIVE}:
                raise life.error() from None
            raise machine_failed(
                f"That failed, and `{self._name}` runs on as before. Try again; the cause is in "
                "the daemon's log."
            ) from None

    async def _on_fault(self, guest: Guest, error: Exception) -> None:
        """A fault's own message can quote the guest, so it goes to the log and not to callers."""
        if guest is not self.guest or self._life.state in GONE:
            return
        logger.warning("Machine %s of %s: %s", self._name, self._tenant, describe_fault(error))
        if isinstance(error, EngineError):
            with anyio.move_on_after(_JAIL_LAG_S, shield=True):
                await guest.process.wait_ended()
        if isinstance(error, ProtocolError):
            await self._lose_guest(f"its agent sent {error}")
        elif guest.ended_by_reboot():
            await self.end(Event.STOP, "it was rebooted")
            if anyio.current_time() - self._rebooted_at > _REBOOT_GAP_S:
                self._background.start_soon(self.wake)
            self._rebooted_at = anyio.current_time()
        elif not guest.process.alive:
            await self._lose_guest(guest.problem)
        elif await guest.is_stalled() or self._life.state is State.FROZEN:
            await self.hold()
        elif self._life.can(Event.HANG):
            self._life.apply(Event.HANG)

    async def _watch(self, guest: Guest) -> None:
        ended = guest.process.wait_ended
        if await first_of(ended, guest.attend) != ended and guest is self.guest:
            guest.process.kill_nowait()  # Now, since whoever has the lock may be waiting for it.
            await ended()
        async with self._lock:
            await self._on_fault(guest, EngineError(f"it ended: {guest.process.last_words()}"))

    async def _lose_guest(self, problem: str) -> None:
        is_whole = self._life.is_persistent or (self.guest is not None and self.guest.disk_is_whole)
        await self.end(Event.STOP if is_whole else Event.FAIL, problem)

    async def end(self, event: Event, problem: str) -> None:
        """Locked. End its processes, by STOP or FAIL. Its disk stays until it is destroyed."""
        guest, self.guest = self.guest, None
        self._life.apply(event, problem=problem)
        name = "machine_stopped" if event is Event.STOP else "machine_failed"
        self._life.trail.record(name, reason=problem)
        with anyio.CancelScope(shield=True):
            if guest is not None:
                await guest.stop()
            try:
                await self._life.store()
            except Exception:
                # The next daemon finds no process, and comes to the same conclusion.
                logger.exception("Could not record that")

    def attach(self, guest: Guest, why_stopped: str | None = None) -> None:
        """Take ownership of the guest that runs in this machine's bundle."""
        self.guest = guest
        guest.agent.is_durable = self._life.is_persistent
        if guest.lost_memory:
            guest.new_name = self._name
            note = _BOOTED if why_stopped else _LOST_MEMORY
            self._life.notes.append(note.format(name=self._name, problem=why_stopped))
        for task in self.guest_tasks:
            self._background.start_soon(task, guest)

    async def adopt(self) -> None:
        """Take over from an earlier daemon."""
        if self._life.state not in (State.RUNNING, State.PAUSED):
            await end_stray_process(self.bundle)
        elif guest := await self._engines.adopt(self.bundle, self.manifest):
            self.attach(guest)
            if self._life.state is State.RUNNING:
                self._background.start_soon(self.wake)
        else:
            await self._lose_guest("it stopped while no daemon was running")

    async def move_to(
        self, bundle: Bundle, guest: Guest | None, going_back: Transaction | None = None
    ) -> None:
        """Locked. Make `bundle` the machine's, and remove its old one.

        With no guest, the machine is then hibernated. If this fails, `guest` is destroyed. If
        it is from an earlier time, `going_back` is committed with the change.
        """
        life, old_bundle, old_guest = self._life, self.bundle, self.guest
        why_stopped = life.row.problem if life.state is State.STOPPED else None
        manifest = guest.manifest if guest else self.manifest

        def with_the_move(db: Connection) -> None:
            if going_back or (guest and guest.lost_memory):
                tables.interrupt_jobs(db, life.row.id)
            if going_back:
                going_back(db)

        with anyio.CancelScope(shield=True):
            try:
                await to_thread.run_sync(bundle.take_over_from, old_bundle)
                if guest is not None and life.is_persistent:
                    await to_thread.run_sync(bundle.sync)
                await life.commit(
                    Event.START if guest else Event.HIBERNATE,
                    with_the_move,
                    bundle=bundle.name,
                    manifest=manifest.model_dump_json(),
                    problem=None,
                )
            except BaseException:
                if guest is not None:
                    await guest.destroy()
                raise
            self.guest, self.manifest = None, manifest
            if guest is not None:
                self.attach(guest, why_stopped)
            if guest is None or old_guest is None or life.is_persistent:
                # After a power cut, the store must not name a hibernated bundle that has gone.
                await self._store.flush()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(
                    old_guest.destroy if old_guest else lambda: remove_bundle(old_bundle)
                )
                if guest is not None:
                    with suppress(FirecellError):  # The next use tries again, and reports it.
                        await self.awake_guest()

    async def destroy(self) -> None:
        self._life.apply(Event.DESTROY)
        if self.guest is not None:
            self.guest.process.kill_nowait()  # So that nothing holds the lock to wait for it.
        with anyio.CancelScope(shield=True):
            async with self._lock:
                guest, self.guest = self.guest, None
                await self._store.forget_then_free(
                    lambda db: tables.remove_machine(db, self._life.row.id),
                    guest.destroy if guest else lambda: remove_bundle(self.bundle),
                )

    async def detach(self) -> None:
        """Leave the guest, if there is one, for the next daemon."""
        guest, self.guest = self.guest, None
        if guest is not None:
            await guest.release()
