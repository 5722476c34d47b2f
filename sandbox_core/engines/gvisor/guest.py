"""A guest in gVisor: how it is saved, and how runsc and the agent are reached."""

import logging
import os
import shutil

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
from sandbox_core.system.jail_users import jail_uid
from sandbox_core.system.programs import run_program

logger = logging.getLogger(__name__)

_LOOK_S = 0.5
# A busy guest's agent can be slow to act.
_LOOKS_OVER = 4


class GvisorGuest(Guest):
    """It uses the runsc in its own jail, so a machine outlives an upgrade of that program."""

    slot_kind = VETH_SLOT
    _has_saved_files = True
    _is_rebooting = False

    async def connect_agent(self) -> ByteStream:
        if not self.process.alive:
            raise EngineError(f"gVisor has ended: {self.process.last_words() or 'with no reason'}")
        try:
            return Pipes(self.bundle / files.TO_AGENT, self.bundle / files.FROM_AGENT)
        except OSError as error:  # It is ending.
            raise ConnectionError from error

    async def _pause(self) -> None:
        await self._runsc("pause")

    async def _resume(self) -> None:
        # An adopted guest counts as paused, and runsc refuses to resume one that is not.
        if '"paused"' in await self._runsc("state"):
            await self._runsc("resume")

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
        for name in files.SAVED:
            os.rename(self.bundle / files.WORK / target.name / name, target / name)
            os.chown(target / name, os.geteuid(), os.getegid(), follow_symlinks=False)
        target.seal(*files.SAVED)

    async def complete_save(self, target: Bundle) -> None:
        """The capture has done it all."""

    def expect_save(self) -> None:
        """Nothing can be done ahead."""

    async def attend(self) -> None:
        gauge: Gauge | None = None
        looks_over = 0
        while looks_over < _LOOKS_OVER:
            await anyio.sleep(_LOOK_S)
            if self.process.wants_reboot() and await self._save_for_reboot():
                return
            try:
                pid, size = self.process.pid or 0, self.manifest.size
                gauge = gauge or await to_thread.run_sync(Gauge, pid, size)
                is_over = await to_thread.run_sync(gauge.is_over)
            except OSError as error:
                # It is ending, or else nothing would hold it to its size.
                logger.warning("Could not measure the memory of %s: %r", self.bundle.name, error)
                gauge, is_over = None, True
            looks_over = looks_over + 1 if is_over else 0
        self.problem = "it took more memory than its size allows"

    async def _save_for_reboot(self) -> bool:
        """If the host has no room for its files yet, it waits."""
        try:
            await to_thread.run_sync(self._require_room)
            await self._capture(self.bundle, final=True)
        except (EngineError, OSError) as error:
            logger.warning("%s cannot reboot yet: %s", self.bundle.name, describe_fault(error))
            return False
        await to_thread.run_sync(sync_directory, self.bundle.path)
        self._has_saved_files, self._is_rebooting = False, True
        return True

    def ended_by_reboot(self) -> bool:
        return self._is_rebooting and not self.process.alive

    def _require_room(self) -> None:
        require_room(self.bundle.path, self.disk_use().size_bytes)

    def disk_use(self) -> DiskUse:
        status = (self.bundle / files.FILESTORE).stat()
        return DiskUse(status.st_ino, status.st_blocks * 512, status.st_mtime_ns, 0)

    async def _runsc(self, *arguments: str, timeout_s: float = CONTROL_TIMEOUT_S) -> str:
        """In the guest's jail, since it reads what the sandbox answers."""
        if (pid := self.process.pid) is None or not self.process.alive:
            raise EngineError(f"gVisor has ended: {self.process.last_words() or 'with no reason'}")
        uid = jail_uid(pid)
        user = ["--preserve-credentials"] if os.geteuid() else [f"-S{uid}", f"-G{uid}"]
        enter = ("nsenter", f"--target={pid}", "--user", "--mount", "--net", "--pid", *user)
        try:
            return await run_program(
                [*enter, *jail.RUNSC, *arguments, files.CONTAINER], timeout_s=timeout_s
            )
        except FirecellError as error:
            raise EngineError(f"gVisor could not {arguments[0]}: {error.message}") from error
