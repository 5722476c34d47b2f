"""A guest in gVisor: how it is saved, and how runsc and the agent are reached."""

import logging
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import ByteStream

from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import (
    CONTROL_TIMEOUT_S,
    SAVE_TIMEOUT_S,
    DiskUse,
    Guest,
    describe_fault,
)
from sandbox_core.engines.gvisor import files, jail
from sandbox_core.engines.gvisor.limits import Gauge
from sandbox_core.engines.gvisor.pipes import Pipes
from sandbox_core.engines.launch_plan import VETH_SLOT
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.root import DISK
from sandbox_core.system.files import require_room, sync_directory
from sandbox_core.system.jail_users import jail_uid, owner_of
from sandbox_core.system.programs import network_settings, run_program

logger = logging.getLogger(__name__)

_LOOK_S = 0.5
# A busy guest's agent can be slow to act.
_LOOKS_OVER = 4


class GvisorGuest(Guest):
    """It uses the runsc in its own jail, so a machine outlives an upgrade of that program."""

    slot_kind = VETH_SLOT
    _has_saved_files = True
    _is_rebooting = False
    _is_surely_paused = False

    async def connect_agent(self) -> ByteStream:
        if not self.process.alive:
            raise EngineError(f"gVisor has ended: {self.process.last_words() or 'with no reason'}")
        try:
            return Pipes(self.bundle / files.TO_AGENT, self.bundle / files.FROM_AGENT)
        except OSError as error:  # It is ending.
            raise ConnectionError from error

    async def _pause(self) -> None:
        await self._runsc("pause")
        self._is_surely_paused = True

    async def _resume(self) -> None:
        is_paused, self._is_surely_paused = self._is_surely_paused, False
        # An adopted guest counts as paused, and runsc refuses to resume one that is not.
        if is_paused or '"paused"' in await self._runsc("state"):
            await self._runsc("resume")

    async def wait_for_files(self) -> None:
        """gVisor runs a guest while it unpacks its saved files, and also if that has failed."""
        if await to_thread.run_sync(self.bundle.bytes_to_wake):
            try:
                await self._runsc("wait", "--fsrestore", timeout_s=SAVE_TIMEOUT_S)
            except EngineError:
                await to_thread.run_sync(require_room, self.bundle.path, 0)
                raise

    async def settle(self, *, allow_root: bool | None = None) -> None:
        was_stale = self.stale
        await super().settle(allow_root=allow_root)
        if was_stale and self._has_saved_files:
            self._has_saved_files = False
            await to_thread.run_sync(self._drop_saved_files)

    def _drop_saved_files(self) -> None:
        """They no longer say what it has, and gVisor holds open what it has yet to load."""
        for name in files.SAVED:
            (self.bundle / name).unlink(missing_ok=True)

    async def begin_save(self, target: Bundle, *, final: bool) -> None:
        await to_thread.run_sync(self._require_room)
        await to_thread.run_sync(target.create_like, self.bundle, self.manifest)

    async def _capture(self, target: Bundle, final: bool) -> None:
        """runsc pauses it for as long as this takes."""
        try:
            await self._runsc(
                "checkpoint",
                *(
                    "--leave-running",
                    "--compression=none",
                    f"--image-path={jail.WORK / target.name}",
                ),
                f"--fs-checkpoint-paths={files.FILES_PREFIX}={DISK}",
                timeout_s=SAVE_TIMEOUT_S,
            )
            await to_thread.run_sync(self._move_save_to, target)
        except EngineError:
            await to_thread.run_sync(require_room, target.path, 0)
            raise
        finally:
            new = self.bundle / files.WORK / target.name
            await finish_in_thread(lambda: shutil.rmtree(new, ignore_errors=True))

    def _move_save_to(self, target: Bundle) -> None:
        """The jail can write where they are, so no link there is followed."""
        new = os.open(self.bundle / files.WORK / target.name, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for name in files.SAVED:
                os.rename(name, target / name, src_dir_fd=new)
                if not stat.S_ISREG((target / name).lstat().st_mode):
                    raise EngineError(f"gVisor saved no regular file as {name}")
                os.chown(target / name, os.geteuid(), os.getegid())
        finally:
            os.close(new)
        target.seal(*files.SAVED)

    async def complete_save(self, target: Bundle) -> None:
        """The capture has done it all."""

    async def attend(self) -> None:
        looks_over = 0
        while looks_over < _LOOKS_OVER:
            await anyio.sleep(_LOOK_S)
            # If the host has no room for its files yet, it waits.
            if self.process.wants_reboot() and await self._save_in_place():
                self._is_rebooting = True
                return
            try:
                is_over = await to_thread.run_sync(lambda: self._gauge.is_over())
                problem = "it took more memory than its size allows"
            except EngineError as error:
                # It is ending, or else nothing would hold it to its size.
                logger.warning("%s: %s", self.bundle.name, describe_fault(error))
                is_over, problem = True, "the host could not measure its memory"
            except OSError as error:  # No guest is to blame for the daemon's own shortage.
                logger.warning("Could not measure the memory of %s: %r", self.bundle.name, error)
                continue
            looks_over = looks_over + 1 if is_over else 0
        self.problem = problem
        with suppress(EngineError):  # So that it does nothing more which the save would lack.
            await self._pause()
        self.disk_is_whole = await self._save_in_place()

    @cached_property
    def _gauge(self) -> Gauge:
        """Blocks."""
        return Gauge(self.process.pid or 0, self.manifest.size)

    async def _save_in_place(self) -> bool:
        """So that it can be booted from its own bundle, once it has been ended."""
        try:
            # Not `_require_room`, since its memory may be what cannot be measured.
            size_bytes = (await to_thread.run_sync(self.disk_use)).size_bytes
            await to_thread.run_sync(require_room, self.bundle.path, size_bytes)
            self._has_saved_files = False
            await self._capture(self.bundle, final=True)
            await to_thread.run_sync(sync_directory, self.bundle.path)
        except (EngineError, OSError) as error:
            logger.warning("Could not save %s: %s", self.bundle.name, describe_fault(error))
            return False
        return True

    def ended_by_reboot(self) -> bool:
        return self._is_rebooting and not self.process.alive

    def _require_room(self) -> None:
        require_room(self.bundle.path, self.disk_use().size_bytes + self._gauge.programs_bytes())

    def disk_use(self) -> DiskUse:
        status = (self.bundle / files.FILESTORE).stat()
        return DiskUse(status.st_ino, status.st_blocks * 512, status.st_mtime_ns, 0)

    async def _runsc(self, *arguments: str, timeout_s: float = CONTROL_TIMEOUT_S) -> str:
        """In the guest's jail, since it reads what the sandbox answers.

        It is never cancelled. runsc acts first and takes note of that afterwards, and a second
        resume would crash the guest. Nor can a jail end while an orphan in it goes unreaped.
        """
        if (pid := self.process.pid) is None or not self.process.alive:
            raise EngineError(f"gVisor has ended: {self.process.last_words() or 'with no reason'}")
        try:
            with anyio.CancelScope(shield=True), _entering(pid) as enter:
                output = await run_program(
                    [*enter, *jail.RUNSC, *arguments, files.CONTAINER],
                    timeout_s=timeout_s,
                    environment=dict.fromkeys(network_settings(), ""),
                )
        except FirecellError as error:
            raise EngineError(f"gVisor could not {arguments[0]}: {error.message}") from error
        return output


@contextmanager
def _entering(pid: int) -> Iterator[list[str]]:
    """The words that run a program in the jail of `pid`, with no capability."""
    enter = ["nsenter", f"--target={pid}", "--mount", "--net", "--pid"]
    if os.geteuid() == 0:
        yield [*enter, "--user", f"-S{jail_uid(pid)}", f"-G{jail_uid(pid)}"]
        return
    try:
        with Path(f"/proc/{pid}/ns/mnt").open("rb") as mounts:
            outer = owner_of(mounts.fileno())
    except OSError as error:
        raise EngineError(f"gVisor's jail cannot be entered: {error.strerror}") from error
    try:
        yield [*enter, f"--user=/proc/{os.getpid()}/fd/{outer}", "--preserve-credentials"]
    finally:
        os.close(outer)
