"""Ending a run whose agent has ended. Whichever of its processes is first does it."""

import time
from contextlib import suppress
from functools import partial

from anyio import to_thread

from mcp_server.cli.machine.attachment import NO_EXIT_CODE, AttachedJob, exit_code_of
from mcp_server.cli.run import summary
from mcp_server.cli.run.record import Ending, Record, Run
from mcp_server.cli.run.traffic import Traffic
from sandbox_core.api.jobs import ReadJob
from sandbox_core.api.machines import DestroyMachine
from sandbox_core.api.runs import ReleaseRun
from sandbox_core.errors import FirecellError, HostFaultError, limit_reached

STREAMS = ("stdout", "stderr")
# More than a sound guest keeps of a job that has ended.
_MAX_SAVED_OUTPUT_BYTES = 4 * 1024 * 1024


def gap_notice(size_bytes: int) -> bytes:
    return f"\nfirecell: {size_bytes} bytes of output were not kept.\n".encode()


async def end(run: Run, job: str | None) -> Record:
    """Bring the work out. It does nothing if that is done, or the run has another job by now."""
    async with run.locked():
        record = run.load()
        if record.job == job and (
            record.ending is None
            or (not record.ending.work_is_out and await run.has_machine(record))
        ):
            record.ending = await _ending(run, record)
            run.save(record)
        return record


async def _ending(run: Run, record: Record) -> Ending:
    from mcp_server.cli.run.delivery import bring_out

    if await run.has_machine(record):
        exit_code, lines = await _fate_of_agent(run, record)
        about_work, is_out = await bring_out(run, record)
        lines += about_work
        if not is_out:
            again = run.command("run", record.agent, "--name", run.name)
            lines.append(f"To try again, run {again} in {record.project}.")
        if (record.keep and time.time() < record.stop_at) or not is_out:
            until = "it expires" if is_out else "its work is out"
            lines.append(
                f"The machine is kept until {until}: {run.command('machine connect', run.name)}."
            )
    else:
        exit_code, is_out = NO_EXIT_CODE, False
        lines = [f"The machine of the run {run.name} was removed, with its work."]
    lines += await to_thread.run_sync(summary.of_traffic, Traffic(run, record))
    # A script must not go on to use work that is not there.
    exit_code = exit_code if exit_code or is_out else NO_EXIT_CODE
    return Ending(exit_code=exit_code, summary=lines, work_is_out=is_out)


async def _fate_of_agent(run: Run, record: Record) -> tuple[int, list[str]]:
    if record.job is None:
        return NO_EXIT_CODE, [f"The run {run.name} was cut off as its agent started."]
    job = AttachedJob(run.operator, run.name, record.job)
    try:
        result = await run.operator.ask(ReadJob(machine=run.name, job=record.job, wait_s=0))
    except HostFaultError:
        raise
    except FirecellError as error:
        return NO_EXIT_CODE, [f"The run {run.name} has ended. {error.message}"]
    if result.effects.processes_left and not record.keep:  # They may still be changing files.
        await job.signal("KILL")
    if record.is_headless:
        await _save_output(run, job)
    lines = summary.of_agent(run.name, result)
    if time.time() >= record.stop_at and result.status != "exited":
        lines.append("It was stopped at the end of its machine's lifetime.")
    return exit_code_of(result), lines


async def _save_output(run: Run, job: AttachedJob) -> None:
    """For whoever attaches once the machine is gone."""
    stdout, stderr = kept = bytearray(), bytearray()

    async def keep(stream: bytearray, data: bytes) -> None:
        if len(stream) > _MAX_SAVED_OUTPUT_BYTES:
            raise limit_reached("The output is too long.")
        stream += data

    with suppress(FirecellError):  # The work matters more.
        await job.follow(
            None,
            partial(keep, stdout),
            partial(keep, stderr),
            lambda size_bytes: keep(stderr, gap_notice(size_bytes)),
        )
    for name, data in zip(STREAMS, kept, strict=True):
        with suppress(OSError):  # The project's disk may have room where the home's has none.
            if data:  # Or a second try could erase what the first has saved.
                (run.directory / name).write_bytes(data)


async def free_machine(run: Run, record: Record, *, may_wait: bool = True) -> bool:
    """Let it go if its work is out. Returns False if that must wait for somebody attached."""
    if not (record.ending and record.ending.work_is_out):
        return True
    async with run.locked():
        if may_wait and run.is_attached():
            return False
        if not record.keep:
            await destroy_machine(run, record)
        elif await run.has_machine(record):
            await run.operator.ask(ReleaseRun(machine=run.name))
    return True


async def destroy_machine(run: Run, record: Record) -> None:
    if await run.has_machine(record):
        await run.operator.ask(DestroyMachine(machine=run.name))
