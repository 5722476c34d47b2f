"""One named machine: its state, and the only ways from one state to another.

    running ──▶ hibernated ──▶ running
       └──────────┴──▶ failed

The store always names a bundle that is whole. Each change makes a new bundle, commits its name
and only then removes the old one, so a daemon can die at any point and the next finds one or the
other.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from policies.output import clean_line
from sandbox_core.api.machines import MachineInfo, MachineState
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.channel import ClosedError, UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.home import Home
from sandbox_core.machines.backends import Backends
from sandbox_core.machines.guests import GUEST_FAULTS, Guest, end_stray_vmm, remove_bundle
from sandbox_core.store import tables
from sandbox_core.store.store import Store
from sandbox_core.system.files import sync_directory
from sandbox_core.vmm.bundle import Bundle, Manifest
from sandbox_core.vmm.errors import VmmError
from sandbox_core.vmm.vmm import BOUNDARIES

logger = logging.getLogger(__name__)

_MAX_PROBLEM_CHARS = 800
_T = TypeVar("_T")


@dataclass(frozen=True)
class Services:
    """What every machine of a daemon uses."""

    home: Home
    store: Store
    backends: Backends
    tasks: TaskGroup


def describe_fault(error: Exception) -> str:
    """A fault's message can quote the guest, so it is cleaned before anyone sees it."""
    prefix = "its agent sent " if isinstance(error, ProtocolError) else ""
    return prefix + clean_line(str(error), _MAX_PROBLEM_CHARS)[0]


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
        # Unlike failure this can pass: the host may only have been busy.
        self.unresponsive = False

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def state(self) -> MachineState:
        return "failed" if self.unresponsive else self.row.state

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
            boundary=BOUNDARIES[self.manifest.backend],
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
            except UnresponsiveError:
                self.unresponsive = guest is self._guest
            except (ProtocolError, VmmError) as error:
                await self._fail_if_current(guest, describe_fault(error))
            else:
                self.unresponsive = False
                return answer
            if self.unresponsive or self.finished:
                raise self.error()

    async def _running_guest(self, wake: bool) -> Guest:
        while True:
            async with self._lock:
                if self.finished:
                    raise self.error()
                if wake and self.row.state == "hibernated":
                    await self._wake()
                if self._guest is not None:
                    return self._guest
                changed = self._changed
            await changed.wait()

    def attach(self, guest: Guest) -> None:
        """Take ownership of the guest that runs in this machine's bundle."""
        self._guest = guest
        self._services.tasks.start_soon(self._watch, guest)

    async def _watch(self, guest: Guest) -> None:
        await guest.vmm.wait_ended()
        words = guest.vmm.last_words()
        reason = "it was shut down or crashed" + (f" (its last words: {words})" if words else "")
        await self._fail_if_current(guest, describe_fault(VmmError(reason)))

    async def adopt(self) -> None:
        """Take over from an earlier daemon."""
        if self.row.state != "running":
            await end_stray_vmm(self._bundle)
            return
        try:
            guests = await self._services.backends.guests(self.manifest.backend)
            guest = await guests.adopt(self._bundle, self.manifest)
        except FirecellError as error:
            await end_stray_vmm(self._bundle)
            await self._fail(error.message)
            return
        if guest is None:
            await self._fail("it stopped while no daemon was running")
            return
        self.attach(guest)
        await self._services.tasks.start(self._resume_adopted, guest)

    async def _resume_adopted(self, guest: Guest, *, task_status: Any) -> None:
        """That daemon may have died during a save. One slow VMM must not delay start-up."""
        async with self._lock:
            task_status.started()
            try:
                await guest.vmm.resume()
                await guest.agent.refresh(None)
            except GUEST_FAULTS as error:
                logger.warning("Adopted %s, but: %s", self.name, describe_fault(error))
                self.unresponsive = True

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

    async def _wake(self) -> None:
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
                await self._services.store.flush()
            except BaseException:
                await guest.destroy()
                raise
            self.attach(guest)
            await remove_bundle(saved)
            try:
                await guest.vmm.resume()
                await guest.agent.refresh(None)
            except GUEST_FAULTS as error:
                await self._fail(describe_fault(error))
                raise self.error() from error

    async def _fail_if_current(self, guest: Guest, problem: str) -> None:
        async with self._lock:
            if guest is self._guest:
                await self._fail(problem)

    async def _fail(self, problem: str) -> None:
        """Its disk stays until it is destroyed."""
        logger.warning("Machine %s of %s failed: %s", self.name, self.row.tenant, problem)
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
        with anyio.CancelScope(shield=True):
            async with self._lock:
                guest, self._guest = self._guest, None
                self._destroyed = True
                self._announce()
                # The files go first: on a full disk, the store needs the room.
                await (guest.destroy() if guest else remove_bundle(self._bundle))
                await self._services.store.run(tables.remove_machine, self.row.id)

    async def release(self) -> None:
        """Leave the VMM, if there is one, for the next daemon."""
        guest, self._guest = self._guest, None
        if guest is not None:
            await guest.release()
