"""The process that sees a run to its end, whatever becomes of its terminal."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

from mcp_server.cli.machine.attachment import AttachedJob, next_read, no_input
from mcp_server.cli.operator import operator_for
from mcp_server.cli.run import ending
from mcp_server.cli.run.patience import PatientOperator
from mcp_server.cli.run.record import ID_LABEL, Record, Run
from sandbox_core.api.streams import ListJobs, ReadOutput
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError
from sandbox_core.home import cache_directory
from sandbox_core.system.locks import try_lock

# It is no child of its starter's, and takes no processor time until its input has been closed.
_LAUNCH = 'exec 3<&0; { read -r _ <&3; exec "$@" 3<&-; } &'
_POLL_S = 0.5
_CLOSE_WAIT_S = 5
# For somebody who is attached at the end of the machine's lifetime to read the rest of the output.
_READING_S = 900


@contextmanager
def starting_keeper(run: Run) -> Iterator[None]:
    """It begins when the block ends, or this process dies. If the run has one, it then leaves."""
    paths = {"FIRECELL_HOME": str(run.operator.home.path), "FIRECELL_CACHE": str(cache_directory())}
    command = [sys.executable, "-P", "-m", __name__, run.operator.tenant, run.name]
    with (
        (run.directory / "keeper.log").open("ab") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _LAUNCH, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | paths,
            cwd="/",
            start_new_session=True,
        ),
    ):
        yield


async def settle_start(run: Run) -> Record | None:
    """Wait for whoever starts the run. If they died at it, adopt the agent or remove the run."""
    async with run.locked():
        record = run.find()
        if record is None or record.job is not None or record.ending is not None:
            return record
        if not record.may_have_work:
            await ending.destroy_machine(run, record)
            run.remove()
            return None
        with suppress(FirecellError):  # The ending says what has become of the machine.
            jobs = (await run.operator.ask(ListJobs(machine=run.name))).jobs
            record.job = next((each.job for each in jobs if each.label == ID_LABEL), None)
            run.save(record)
        return record


async def _keep(run: Run) -> None:
    record = await settle_start(run)
    if record is None:
        return
    run = Run(PatientOperator.of(run, record), run.name)
    while record.ending is None:
        if record.job is not None:
            await _wait_for_agent(run, record, record.job)
        record = await ending.end(run, record.job)
    deadline = max(record.stop_at, time.time()) + _READING_S
    while not await ending.free_machine(run, record, may_wait=time.time() < deadline):  # noqa: ASYNC110
        await anyio.sleep(_POLL_S)


async def _wait_for_agent(run: Run, record: Record, name: str) -> None:
    job = AttachedJob(run.operator, run.name, name)
    # With no reader's id, so the agent never waits for this.
    request = first = ReadOutput(machine=run.name, job=name)
    awaits_input = record.is_headless
    while run.load().ending is None:
        if time.time() >= record.stop_at:  # By the wall clock, as the machine expires.
            await job.signal("KILL")
        try:
            if awaits_input and not run.is_attached():  # Whoever was sending it has gone.
                with anyio.move_on_after(_CLOSE_WAIT_S):  # It may never read what came before.
                    await job.write(no_input)
                    awaits_input = False
            output = await run.operator.ask(request)
        except FirecellError as error:
            if error.code == "not_found" or time.time() >= record.stop_at:
                return
            request = first  # The machine may have gone back to a checkpoint.
        else:
            if output.end is not None:
                return
            request = next_read(request, output)
        await anyio.sleep(_POLL_S)


def _main(tenant: str, name: str) -> None:
    run = Run(operator_for(tenant), name)
    # Without its directory, the run has been removed.
    with suppress(FileNotFoundError), try_lock(run.directory / "keeper.lock") as taken:
        if taken:
            try:
                clock.run(_keep, run)
            except FirecellError as error:  # For the log. Attaching tries again.
                sys.exit(error.message)


if __name__ == "__main__":
    _main(*sys.argv[1:])
