"""One `firecell run`: start a run or find it again, attach to it, and report its end."""

import secrets
from contextlib import ExitStack, closing, suppress

import anyio

from mcp_server.cli.machine.attachment import NO_EXIT_CODE, STDERR, STDOUT, AttachedJob, Outlet
from mcp_server.cli.operator import Operator
from mcp_server.cli.run import agents, ending, needs, starting
from mcp_server.cli.run.attaching import attach, has_keyboard, piped_input
from mcp_server.cli.run.keeper import settle_start, starting_keeper
from mcp_server.cli.run.options import Options
from mcp_server.cli.run.prompt import PROMPT_KEY_NAME
from mcp_server.cli.run.record import Record, Run
from mcp_server.cli.terminal import tell
from sandbox_core.api.runs import CreateRun
from sandbox_core.api.streams import ListJobs
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError, HostFaultError, already_exists, invalid_argument


def run_agent(operator: Operator, agent_name: str, name: str | None, options: Options) -> int:
    """Returns the code to exit with."""
    agent = agents.find(agent_name)
    run = Run(operator, name or f"{agent.name}-{secrets.token_hex(3)}")
    if options.take_over and not has_keyboard():
        raise invalid_argument("--take-over needs a terminal.")
    if (record := run.find()) is not None:
        _check_same(run, record, agent, options)
        if (record := clock.run(settle_start, run)) is not None:
            if options.shapes_the_machine:
                tell(f"The run {run.name} exists, and keeps the flags that it was started with.")
            return clock.run(_rejoin, run, options)
    if options.take_over:
        raise invalid_argument("--take-over needs the --name of a run. See `firecell runs`.")
    granted = needs.grant(operator, agent, options.egress)
    image = agents.ensure_image(operator, agent, options.image)
    record = starting.new_record(run, agent, options, granted)
    wanted = starting.machine_wanted(run, record, options, granted, image)
    return clock.run(_begin, run, record, wanted, options)


def _check_same(run: Run, record: Record, agent: agents.Agent, options: Options) -> None:
    if (record.agent, record.project) != (agent.name, options.project):
        problem = f"belongs to {record.agent} in {record.project}"
    elif options.arguments and options.arguments != record.arguments:
        problem = "belongs to a run with other arguments. Leave them out to attach to that one"
    else:
        return
    raise already_exists(
        f"The name {run.name} {problem}. Choose another, or free it with "
        f"{run.command('runs remove', run.name)}."
    )


async def _begin(run: Run, record: Record, wanted: CreateRun, options: Options) -> int:
    run.operator.home.create()
    run.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as attached:
        attached.enter_context(run.attached())
        async with run.locked():
            if run.find() is not None:
                raise already_exists(f"Another run has just taken the name {run.name}.")
            with starting_keeper(run):
                job = await starting.start(run, record, wanted)
        tell(f"Started the run {run.name} on a copy of {record.project}.")
        if not options.detach:
            return await _stay(run, record, job, attached, is_new=True)
        await job.leave()
        if record.is_headless and (stdin := piped_input()):
            await job.write(stdin)
        return _left(run, record, 0)


async def _rejoin(run: Run, options: Options) -> int:
    with ExitStack() as attached:
        attached.enter_context(run.attached())
        record = run.load()
        if record.ending is not None:
            await _replay(run)
        elif record.job is not None:
            with starting_keeper(run):  # There is none after a reboot.
                is_running = await _wake(run, record)
            job = AttachedJob(run.operator, run.name, record.job)
            if is_running and options.detach:
                return _left(run, record, 0)
            if is_running and not (record.is_headless or has_keyboard()):
                raise invalid_argument(f"The run {run.name} is interactive, and needs a terminal.")
            if is_running or record.is_headless:
                take_over = options.take_over and is_running and record.is_headless
                return await _stay(run, record, job, attached, take_over=take_over)
    return await _finish(run, record.job)


async def _wake(run: Run, record: Record) -> bool:
    """Returns whether the agent may still be running."""
    try:
        if await run.has_machine(record):
            jobs = (await run.operator.ask(ListJobs(machine=run.name))).jobs
            return any(each.job == record.job for each in jobs)
    except FirecellError as error:
        if error.code != "machine_failed":
            raise
        return True  # It may only be busy. Reading the agent's output will tell.
    return False


async def _stay(
    run: Run,
    record: Record,
    job: AttachedJob,
    attached: ExitStack,
    *,
    is_new: bool = False,
    take_over: bool = False,
) -> int:
    """Until the agent ends or the person leaves."""
    if has_keyboard():
        tell(f"To allow a host or to detach, press {PROMPT_KEY_NAME}.")
    parting = "take_over" if take_over else await attach(run, record, job, is_new=is_new)
    if parting == "take_over" and (taken := await starting.take_over(run, job)):
        record, job = taken
        parting = await attach(run, record, job, is_new=True)
    attached.close()
    if isinstance(parting, int):
        return _left(run, record, parting)
    return await _finish(run, job.name)


def _left(run: Run, record: Record, exit_code: int) -> int:
    again = run.command("run", record.agent, "--name", run.name)
    with suppress(OSError):  # The terminal has gone.
        tell(f"The run goes on. To attach, run {again} in {record.project}.")
    return exit_code


async def _replay(run: Run) -> None:
    for name, descriptor in zip(ending.STREAMS, (STDOUT, STDERR), strict=True):
        with suppress(FileNotFoundError), closing(Outlet(descriptor, may_break=True)) as outlet:
            await outlet.write(await anyio.Path(run.directory, name).read_bytes())


async def _finish(run: Run, job: str | None) -> int:
    record = await ending.end(run, job)
    if record.ending is None:
        tell(f"The run {run.name} has been taken over in another terminal.")
        return NO_EXIT_CODE
    for line in record.ending.summary:
        tell(line)
    with suppress(HostFaultError):  # The keeper does the same, and can wait for the daemon.
        await ending.free_machine(run, record)
    return record.ending.exit_code
