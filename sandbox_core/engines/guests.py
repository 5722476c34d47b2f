"""A guest is a live bundle, the process that runs it, and its agent."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import ClassVar, NamedTuple

import anyio
from anyio.abc import ByteStream

from policies.output import clean_line
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.engines.bundle import Bundle, Manifest, remove_unused_imports
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.process import GuestProcess
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.guest.remounting import remount_root
from sandbox_core.home import Home

CONTROL_TIMEOUT_S = 10
SAVE_TIMEOUT_S = 300

_MAX_FAULT_CHARS = 1000
# The disk goes on filling meanwhile.
_HOLD_TIMEOUTS_S = 0.1
_HELD_MARK = "held"

GUEST_FAULTS = (EngineError, UnresponsiveError, ProtocolError, RefusedError)
"""Every way in which a guest can fail us. Their messages are hostile text."""


def describe_fault(error: Exception) -> str:
    return clean_line(str(error), _MAX_FAULT_CHARS)[0]


class DiskUse(NamedTuple):
    """Of what a guest has written, by the host's account."""

    # Changes when its files are replaced by others, as by a rollback.
    inode: int
    size_bytes: int
    # Also by a write that failed.
    touched_at_ns: int
    # Since its process started.
    written_bytes: int


class Guest(ABC):
    """Its owner must end it with `destroy`, or with `release` to leave it for the next daemon.

    A save has three steps, so that the guest stands still only for the second: `begin_save`,
    `capture` and `complete_save`. After a `final` save the guest is not meant to run again, so the
    saved bundle may take over its files, and one of the two bundles must then go.
    """

    # Which of the launcher's slots it runs in.
    slot_kind: ClassVar[bytes]

    def __init__(self, process: GuestProcess, manifest: Manifest) -> None:
        self.process = process
        self.bundle = process.bundle
        self.manifest = manifest
        self.agent = Agent(self.connect_agent)
        # What `settle` has yet to do.
        self.paused = False
        self.stale = False
        self.new_name: str | None = None
        # Whether it is in a new network namespace, where no connection of its has another end.
        self.moved = False
        # Whether it was meant to be restored, and had to be booted from its disk instead.
        self.lost_memory = False
        # Whether its disk was synced when it was saved, and no process has run since.
        self.disk_is_whole = False
        # Whether setuid programs work in it, once that is known.
        self.allows_root: bool | None = None
        # What to tell callers if its process ends.
        self.problem = "it crashed or was shut down"
        self._waits: set[anyio.CancelScope] = set()

    @abstractmethod
    async def connect_agent(self) -> ByteStream:
        """Raises ConnectionError if it is worth trying again. The caller sets the deadline."""

    @abstractmethod
    async def _pause(self) -> None: ...

    @abstractmethod
    async def _resume(self) -> None: ...

    @abstractmethod
    async def begin_save(self, target: Bundle, *, final: bool) -> None:
        """Create the unused bundle `target`, and do what needs no pause."""

    @abstractmethod
    async def _capture(self, target: Bundle, final: bool) -> None:
        """Connections to the agent are of no use afterwards."""

    @abstractmethod
    async def complete_save(self, target: Bundle) -> None:
        """The rest of a save, for which the guest can run again."""

    @abstractmethod
    def disk_use(self) -> DiskUse:
        """Blocks. Raises OSError."""

    @abstractmethod
    async def attend(self) -> None:
        """Do what its engine leaves undone, and return if it must be ended."""

    def ended_by_reboot(self) -> bool:
        """If so, it can be booted from its bundle."""
        return not self.process.alive and self.process.wants_reboot()

    async def _is_stalled(self) -> bool:
        return False

    async def wait_for_agent(self, timeout_s: float) -> None:
        """Once it has been started."""
        try:
            await self.agent.ping(timeout_s)
        except UnresponsiveError as error:
            console = self.process.last_words() or "nothing"
            raise EngineError(f"the guest did not boot: {error}, and printed {console}") from error

    async def settle(self, *, allow_root: bool | None = None) -> None:
        """Have it run. No request may reach a guest before this, if it has stood still."""
        if self.paused:
            await self.resume()
        if self.stale or self.new_name or allow_root not in (None, self.allows_root):
            with self._unless_stalled():
                allows_root = await self.agent.refresh(
                    self.new_name, drop_connections=self.moved, allow_root=allow_root
                )
            self.stale, self.new_name, self.moved = False, None, False
            self.disk_is_whole = False
            if allows_root is not None:
                self.allows_root = allows_root
            elif allow_root not in (None, self.allows_root):
                await remount_root(self.agent, allow_root=bool(allow_root))
                self.allows_root = allow_root

    async def pause(self) -> None:
        if self.agent.requests_under_way:  # They would meet their deadlines meanwhile.
            await self.hang_up()
        self.paused = self.agent.clock_is_wrong = True
        with self.process.step("pause", CONTROL_TIMEOUT_S):
            await self._pause()

    async def resume(self) -> None:
        """Unlike `settle`, this leaves its clock wrong and its frozen processes frozen."""
        with self.process.step("resume", CONTROL_TIMEOUT_S):
            await self._resume()
        self.paused = False

    async def hold(self) -> None:
        """Pause at once, and stop its jobs' timeouts if it is quick to answer."""
        self.stale = True  # So that `settle` lets them run again.
        with anyio.move_on_after(_HOLD_TIMEOUTS_S), suppress(*GUEST_FAULTS):
            await self.agent.hold_timeouts()
        await self.pause()

    async def run_agent_alone(self, keep_marks: Sequence[str]) -> None:
        """After `hold`. Its processes and their timeouts stand still until `settle`."""
        await self.resume()
        await self.freeze(_HELD_MARK, keep_marks, sync=False)
        with self._unless_stalled():
            await self.agent.hold_timeouts()

    async def is_stalled(self) -> bool:
        """Whether it has paused by itself, with a write for which the host had no room.

        If it has, a change of state that waits for the agent fails now.
        """
        with suppress(EngineError), self.process.step("tell its state", CONTROL_TIMEOUT_S):
            if await self._is_stalled():
                for scope in self._waits:
                    scope.cancel()
                return True
        return False

    @contextmanager
    def _unless_stalled(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)
        if scope.cancelled_caught:
            raise UnresponsiveError("it waits for room on the host's disk")

    async def hang_up(self) -> None:
        """Fail the requests under way with ClosedError. Later ones open a new connection."""
        old, self.agent = self.agent, self.agent.successor()
        await old.aclose()

    async def freeze(self, mark: str, keep_marks: Sequence[str], *, sync: bool) -> list[str]:
        """As `Agent.freeze`, until `settle`."""
        if self.agent.requests_under_way:  # The agent may now be too busy to answer them.
            await self.hang_up()
        self.stale = True
        with self._unless_stalled():
            return await self.agent.freeze(mark, keep_marks, sync=sync)

    async def capture(self, target: Bundle, *, final: bool) -> None:
        """May leave the guest paused."""
        # An engine cannot be stopped halfway through a save. Each step has a deadline of its own.
        with anyio.CancelScope(shield=True):
            self.stale = True
            await self.hang_up()
            await self._capture(target, final)

    async def save_as_template(self, target: Bundle) -> None:
        """Save a guest that has run nobody's commands, for many to start from, and stop it."""
        await self.begin_save(target, final=True)
        await self.capture(target, final=True)
        await self.complete_save(target)
        await self.stop()

    async def stop(self) -> None:
        """End its process and keep the bundle."""
        await self.agent.aclose()
        await self.process.kill()

    async def destroy(self) -> None:
        await self.stop()
        await finish_in_thread(self.bundle.remove)

    async def release(self) -> None:
        await self.agent.aclose()
        self.process.release()


@asynccontextmanager
async def destroyed_on_failure(guest: Guest) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await guest.destroy()
        raise


async def remove_bundle(bundle: Bundle) -> None:
    """Remove a bundle that no `Guest` owns, and any process that an earlier daemon left in it."""
    await end_stray_process(bundle)
    await finish_in_thread(bundle.remove)


async def end_stray_process(bundle: Bundle) -> None:
    await (await finish_in_thread(GuestProcess.find, bundle)).kill()


async def remove_bundles(home: Home, *, keep: Callable[[Bundle], bool]) -> None:
    for path in await finish_in_thread(lambda: list(home.bundles.glob("*"))):
        if not keep(Bundle(path)):
            await remove_bundle(Bundle(path))
    await finish_in_thread(remove_unused_imports, home.imports)
