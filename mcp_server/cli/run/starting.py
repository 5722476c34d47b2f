"""Making a run's machine, and starting its agent."""

import importlib
import secrets
import time
from functools import partial
from typing import Any

import anyio
from anyio import to_thread

from mcp_server.cli.machine.attachment import TERMINAL_ENV, AttachedJob, terminal_size
from mcp_server.cli.run import agents, ending
from mcp_server.cli.run.attaching import has_keyboard, piped_input
from mcp_server.cli.run.needs import Granted
from mcp_server.cli.run.options import Options, is_checkout
from mcp_server.cli.run.record import ID_LABEL, Record, Run
from mcp_server.cli.run.traffic import end_of_log
from mcp_server.cli.terminal import tell, tell_progress
from sandbox_core.api.jobs import ReadJob
from sandbox_core.api.runs import DELEGATION_MCP_URL, CreateRun
from sandbox_core.api.saving import Checkpoint
from sandbox_core.api.streams import MAX_TIMEOUT_S
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.errors import FirecellError

CHECKPOINT = "start"
DEFAULT_VCPUS = 2
_DETACHED_SIZE = 24, 80
# For bringing the work out before the machine expires.
_ENDING_S = 900
_INTERRUPT_WAIT_S = 10
_CLEAN_UP_TIMEOUT_S = 60


def new_record(run: Run, agent: agents.Agent, options: Options, granted: Granted) -> Record:
    now, lifetime_s = time.time(), granted.limits.max_lifetime_s
    has_screen = piped_input() is None if options.detach else has_keyboard()
    return Record(
        id=secrets.token_hex(8),
        agent=agent.name,
        arguments=options.arguments,
        project=options.project,
        guest_directory=options.guest_directory,
        is_checkout=is_checkout(options.project),
        credentials=[*granted.login, *options.credentials],
        is_headless=agent.is_headless(options.arguments) or not has_screen,
        keep=options.keep,
        started_at=now,
        stop_at=now + lifetime_s - min(_ENDING_S, lifetime_s / 2),
        audit_position=end_of_log(run.operator.home),
    )


def machine_wanted(
    run: Run, record: Record, options: Options, granted: Granted, image: str
) -> CreateRun:
    limits, agent = granted.limits, agents.find(record.agent)
    return CreateRun.parse(
        {
            "name": run.name,
            "image": image,
            "vcpus": options.vcpus or min(DEFAULT_VCPUS, limits.max_vcpus),
            "memory_mib": options.memory_mib or min(agent.memory_mib, limits.max_memory_mib),
            "egress": granted.egress,
            "lifetime_s": limits.max_lifetime_s,
            "env": {**agent.env, **options.env},
            "labels": {ID_LABEL: record.id},
            "forwards": options.forwards,
            "delegate": options.delegate,
            "delegated_credentials": options.credentials if options.delegate else [],
            "holds_work": True,
        }
    )


async def start(run: Run, record: Record, wanted: CreateRun) -> AttachedJob:
    """The run must be locked. If this fails, nothing is left of it."""
    run.save(record)
    try:
        await _prepare(run, record, wanted)
        record.may_have_work = True
        run.save(record)
        return await _start_agent(run, record, record.arguments)
    except FirecellError as error:
        # After an outage the agent may have started, and then the keeper takes the run on.
        if not (record.may_have_work and error.code == "not_ready"):
            with anyio.move_on_after(_CLEAN_UP_TIMEOUT_S):
                await ending.destroy_machine(run, record)
            run.remove()
        raise


async def _prepare(run: Run, record: Record, wanted: CreateRun) -> None:
    operator, agent = run.operator, agents.find(record.agent)
    server = agents.McpServer(url=DELEGATION_MCP_URL) if wanted.delegate else None
    notes: list[str] = []

    async def create() -> None:
        told = (await operator.ask(wanted, tell_progress)).notes
        # A run gets every preset, and few hosts have all the tools that those follow.
        notes.extend(each for each in told if not each.startswith("@"))
        if presets := [each.partition(":")[0] for each in told if each.startswith("@")]:
            notes.append(f"{', '.join(presets)} may not work. `firecell doctor` says why.")

    async def copy_in() -> None:
        from mcp_server.cli.run import delivery

        notes.extend(await delivery.copy_in(run, record))

    async def set_up() -> None:
        project = agents.Project(record.guest_directory, server)
        notes.extend(await agents.set_up(operator, run.name, agent, project))

    # The import is slow, and the daemon can work meanwhile.
    importing = partial(to_thread.run_sync, importlib.import_module, f"{__package__}.delivery")
    await all_of(create, importing)
    await all_of(copy_in, set_up)
    await operator.ask(Checkpoint(machine=run.name, name=CHECKPOINT))
    for note in notes:
        tell(note)


async def _start_agent(run: Run, record: Record, arguments: list[str]) -> AttachedJob:
    job: dict[str, Any] = {
        "machine": run.name,
        "argv": agents.find(record.agent).argv(arguments),
        "cwd": record.guest_directory,
        "credentials": record.credentials,
        "lasting_credentials": bool(record.credentials),
        "timeout_s": min(MAX_TIMEOUT_S, max(0, record.stop_at - time.time()) + _ENDING_S),
        "unread": "drop",
        "label": ID_LABEL,
    }
    if record.is_headless:
        job["open_stdin"] = piped_input() is not None
    else:
        size = terminal_size() if has_keyboard() else _DETACHED_SIZE
        job |= {"interactive": True, "size": size, "env": TERMINAL_ENV}
    started = await AttachedJob.start(run.operator, job)
    record.job = started.name
    run.save(record)
    return started


async def take_over(run: Run, job: AttachedJob) -> tuple[Record, AttachedJob] | None:
    """Interrupt a headless agent, and open its conversation. None if it is too late for that."""
    async with run.locked():  # Which keeps the keeper from taking the interruption for the end.
        record = run.load()
        if record.ending is not None or record.job != job.name:
            return None
        tell("Interrupting the agent.")
        ended = ReadJob(machine=run.name, job=job.name, wait_s=_INTERRUPT_WAIT_S)
        await job.signal(agents.find(record.agent).stop_signal)
        if (await run.operator.ask(ended)).status == "running":
            await job.signal("KILL")
            await run.operator.ask(ended)
        record.is_headless = False
        arguments = list(agents.find(record.agent).continue_arguments)
        return record, await _start_agent(run, record, arguments)
