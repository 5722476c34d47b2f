"""A way to the daemon that sits out its restarts, and a machine that hangs for a while."""

import time
from dataclasses import dataclass

import anyio

from mcp_server.cli.operator import Operator
from mcp_server.cli.run.record import Record, Run
from sandbox_core.api.base import Request, ResultT
from sandbox_core.api.saving import ResumeMachine
from sandbox_core.api.streams import ReadOutput, WriteInput
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import FirecellError

_RETRY_S = 0.5


@dataclass(frozen=True)
class PatientOperator(Operator):
    """For requests that are safe to repeat, about one run's machine.

    It starts a daemon in place of one that has crashed, since the agent has no network without.
    One that was stopped on purpose is waited for, until the run's time is up.
    """

    run: Run
    stop_at: float

    @classmethod
    def of(cls, run: Run, record: Record) -> "PatientOperator":
        return cls(run.operator.home, run.operator.tenant, run, record.stop_at)

    async def ask(self, request: Request[ResultT], progress: Progress = ignore_progress) -> ResultT:
        was_cut_off = False
        passing = {"not_ready"}
        # If the machine is lost for good, so is the job, and these two then say that it has ended.
        if isinstance(request, ReadOutput | WriteInput):
            passing.add("machine_failed")
        while True:
            is_late = time.time() >= self.stop_at
            # A daemon that ends in good order removes its socket.
            if is_late or self.home.socket.exists() or self.home.is_coordinator():
                try:
                    if was_cut_off:  # A daemon that stops hibernates its machines.
                        await self._resume()
                    return await super().ask(request, progress)
                except FirecellError as error:
                    if is_late or error.code not in passing:
                        raise
            was_cut_off = True
            await anyio.sleep(_RETRY_S)
            self.run.load()  # Which fails if the run, or the whole home, has been removed.

    async def _resume(self) -> None:
        try:
            await super().ask(ResumeMachine(machine=self.run.name))
        except FirecellError as error:
            if error.code != "machine_failed":  # Only the job can tell whether that is for good.
                raise
