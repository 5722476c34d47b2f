"""One named machine: its state, and the only ways from one state to another.

    running ──▶ hibernated ──▶ running
       └──────────┴──▶ failed

The store always names a bundle that is whole. Each change makes a new bundle, commits its name
and only then removes the old one, so a daemon can die at any point and the next finds one or the
other.
"""

import logging
import sqlite3
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import anyio
from anyio import to_thread

from sandbox_core.api.machines import MachineInfo, MachineState
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.channel import ClosedError, UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.machines.guests import (
    GUEST_FAULTS,
    Guest,
    adopt_guest,
    describe_fault,
    end_stray_vmm,
    remove_bundle,
)
from sandbox_core.machines.services import Services
from sandbox_core.store import tables
from sandbox_core.system.files import sync_directory
from sandbox_core.vmm.bundle import Bundle, Manifest
from sandbox_core.vmm.errors import VmmError
from sandbox_core.vmm.vmm import BOUNDARIES, Boundary

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Machine:
    def __init__(self, services: Services, row: tables.MachineRow) -> None:
        self._services = services
        self.row = row
        self.manifest = Manifest.model_validate_json(row.manifest)
        self._guest: Guest | None = None
        # Held for each change of state. Requests to the agent wait for it but do not hold it.
        self._lock = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()
        self._destroyed = False
        self._unsettled = False
        # Unlike failure this can pass: the host may only have been busy.
        self.unresponsive = False

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def state(self) -> MachineState:
        return "failed" if self.unresponsive else self.row.state

    @property
    def boundary(self) -> Boundary:
        return BOUNDARIES[self.manifest.backend]

    @property
    def finished(self) -> bool:
        """Whether nothing will ever run in it again."""
        return self._destroyed or self.row.state == "failed"

    @property
    def _bundle(self) -> Bundle:
        return Bundle(self._services.home.bundles / self.row.bundle)

    def info(self) -> MachineInfo:
        return MachineInfo(
            machine=self.name,
            state=self.state,
            boundary=self.boundary,
            backend=self.manifest.backend,
            image=self.manifest.image,
            **self.manifest.size.model_dump(),
            egress=[],
            expires_at=datetime.fromtimestamp(int(self.row.expires_at), UTC),
            notes=[self.error().message] if self.state == "failed" else [],
        )

    def error(self) -> FirecellError:
        """Why the machine cannot be used."""
        if self._destroyed:
            return FirecellError(
                "not_found", f"Machine `{self.name}` has been destroyed. Create another."
            )
        if self.row.state == "failed":
            why = f"has failed: {self.row.problem}. Destroy it and create another."
        else:
            why = "does not answer. It may recover, so try once more; if not, destroy it."
        return FirecellError("machine_failed", f"Machine `{self.name}` {why}")

    async def ask(self, call: Callable[[Agent], Awaitable[_T]], *, wake: bool = True) -> _T:
        """Make a request of the agent, again if a change of state cuts it short.

        Without `wake`, a suspended machine is waited for. Raises FirecellError or RefusedError.
        """
        while True:
            guest = await self._running_guest(wake)
            try:
                answer = await call(guest.agent)
            except ClosedError:
                continue
            except (UnresponsiveError, ProtocolError, VmmError) as error:
                if guest is self._guest:
                    async with self._lock:
                        await self._on_fault(guest, error)
                if self.unresponsive or self.finished:
                    raise self.error() from None
            else:
                self.unresponsive = False
                return answer

    def forget_job(self, job: str) -> None:
        if self._guest is not None:
            self._guest.agent.forget(job)

    async def with_bundle(self, work: Callable[[Bundle], _T]) -> _T:
        """Do blocking work on the machine's bundle, while no change of state can replace it."""
        async with self._lock:
            if self._destroyed:
                raise self.error()
            return await to_thread.run_sync(work, self._bundle)

    async def wake(self) -> None:
        await self._running_guest(wake=True)

    async def _running_guest(self, wake: bool) -> Guest:
        while True:
            async with self._lock:
                if self.finished:
                    raise self.error()
                if wake and self.row.state == "hibernated":
                    await self._restore()
                if self._guest is not None:
                    await self._settle(self._guest)
                    return self._guest
                changed = self._changed
            await changed.wait()

    async def _settle(self, guest: Guest) -> None:
        """No request reaches a guest that has stood still before its clock has been set."""
        if self._unsettled:
            try:
                await guest.vmm.resume()
                await guest.agent.refresh(None)
            except GUEST_FAULTS as error:
                await self._on_fault(guest, error)
                raise self.error() from None
            self._unsettled = self.unresponsive = False

    async def _on_fault(self, guest: Guest, error: Exception) -> None:
        """A fault's own message can quote the guest, so it goes to the log and not to callers."""
        if guest is not self._guest or self._destroyed:
            return
        logger.warning("Machine %s of %s: %s", self.name, self.row.tenant, describe_fault(error))
        if isinstance(error, ProtocolError):
            await self._fail(f"its agent sent {error}")
        elif not guest.vmm.alive:
            await self._fail("it crashed or was shut down")
        else:
            self.unresponsive = True

    def attach(self, guest: Guest, *, settled: bool) -> None:
        """Take ownership of the guest that runs in this machine's bundle."""
        self._guest, self._unsettled = guest, not settled
        self._services.start_soon(self._watch, guest)

    async def _watch(self, guest: Guest) -> None:
        await guest.vmm.wait_ended()
        async with self._lock:
            await self._on_fault(guest, VmmError(f"the VMM ended: {guest.vmm.last_words()}"))

    async def adopt(self) -> None:
        """Take over from an earlier daemon."""
        if self.row.state != "running":
            await end_stray_vmm(self._bundle)
        elif (guest := await adopt_guest(self._bundle, self.manifest)) is None:
            await self._fail("it stopped while no daemon was running")
        else:
            # That daemon may have died during a save, and left it paused.
            self.attach(guest, settled=False)
            self._services.start_soon(self.wake)

    async def hibernate(self) -> None:
        """Save to disk and end the VMM. If that fails, the machine runs on."""
        async with self._lock:
            guest = self._guest
            if guest is None:
                return
            saved = Bundle.unused(self._services.home.bundles)
            with anyio.CancelScope(shield=True):
                try:
                    await guest.save(saved, resume=False)
                    await to_thread.run_sync(sync_directory, saved.path)
                    await self._commit(state="hibernated", bundle=saved.name)
                except BaseException:
                    await remove_bundle(saved)
                    await guest.vmm.resume()
                    raise
                self._guest = None
                await self._services.store.flush()
                await guest.destroy()

    async def _restore(self) -> None:
        saved = self._bundle
        guests = await self._services.backends.guests(self.manifest.backend)
        with anyio.CancelScope(shield=True):
            try:
                guest = await guests.restore(saved, self.manifest, share_disk=True)
            except VmmError as error:
                raise FirecellError(
                    "machine_failed",
                    f"Machine `{self.name}` could not be woken: {describe_fault(error)}. "
                    "It is unchanged. Run `firecell doctor`, then try again.",
                ) from error
            try:
                # Before it runs: from then on the shared disk no longer matches the saved memory.
                await self._commit(state="running", bundle=guest.bundle.name)
            except BaseException:
                await guest.destroy()
                raise
            self.attach(guest, settled=False)
            await self._services.store.flush()
            await remove_bundle(saved)

    async def _fail(self, problem: str) -> None:
        """Its disk stays until it is destroyed."""
        guest, self._guest = self._guest, None
        self.row = self.row._replace(state="failed", problem=problem)
        with anyio.CancelScope(shield=True):
            if guest is not None:
                await guest.stop()
            try:
                await self._commit()
            except Exception:
                # The next daemon finds no VMM, and comes to the same conclusion.
                logger.exception("Could not record that")

    async def _commit(self, **changes: Any) -> None:
        row = self.row._replace(**changes)
        await self._services.store.run(tables.update_machine, row)
        self.row = row
        self._announce()

    def _announce(self) -> None:
        self.unresponsive = False
        self._changed.set()
        self._changed = anyio.Event()

    async def destroy(self) -> None:
        self._destroyed = True
        if self._guest is not None:
            self._guest.vmm.kill_nowait()  # So that nothing holds the lock to wait for it.
        with anyio.CancelScope(shield=True):
            async with self._lock:
                guest, self._guest = self._guest, None
                self._announce()
                try:
                    await self._services.store.run(tables.remove_machine, self.row.id)
                    forgotten = True
                except sqlite3.OperationalError:
                    forgotten = False  # On a full disk, the store first needs the machine's room.
                await (guest.destroy() if guest else remove_bundle(self._bundle))
                if not forgotten:
                    await self._services.store.run(tables.remove_machine, self.row.id)

    async def release(self) -> None:
        """Leave the VMM, if there is one, for the next daemon."""
        guest, self._guest = self._guest, None
        if guest is not None:
            await guest.release()
