"""`firecell runs`."""

import json
import time
from contextlib import suppress
from typing import Annotated

import typer

from mcp_server.cli.machine.attachment import AttachedJob
from mcp_server.cli.operator import operator_for
from mcp_server.cli.run import ending, prompt
from mcp_server.cli.run.keeper import settle_start
from mcp_server.cli.run.record import Record, Run
from mcp_server.cli.shared import AsJson, Tenant, Yes, check_name, command_group
from mcp_server.cli.terminal import confirm, confirm_removal, has_terminal, print_table, tell
from policies.names import LOCAL_TENANT
from sandbox_core.api.jobs import ReadJob
from sandbox_core.concurrency import clock
from sandbox_core.errors import ApprovalNeededError, FirecellError, invalid_argument, policy_denied

commands = command_group()
RunName = Annotated[str, typer.Argument(metavar="NAME", callback=check_name)]
_STOP_WAIT_S = 10


@commands.callback(invoke_without_command=True, no_args_is_help=False)
def show(context: typer.Context, tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is not None:
        return
    operator = operator_for(tenant)
    runs = (Run(operator, each.name) for each in operator.home.runs(tenant).glob("*/"))
    found = [(run.name, record) for run in runs if (record := run.find())]
    rows = [_row(*each) for each in sorted(found, key=lambda each: each[1].started_at)]
    if as_json:
        print(json.dumps(rows))
    else:
        table = [{k.upper(): "" if v is None else v for k, v in row.items()} for row in rows]
        print_table(table, "There are no runs.")


def _row(name: str, record: Record) -> dict[str, object]:
    return {
        "name": name,
        "agent": record.agent,
        "state": "ended" if record.ending else "running" if record.job else "starting",
        "exit_code": record.ending.exit_code if record.ending else None,
        "branch": record.branch,
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(record.started_at)),
        "project": str(record.project),
    }


@commands.command()
def allow(
    name: RunName,
    entries: Annotated[list[str], typer.Argument(help="Hosts and presets.")],
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Let a run reach more. Beyond the policy, this asks on the terminal."""
    run = Run(operator_for(tenant), name)
    if run.load().ending is not None:
        raise invalid_argument(f"The run {name} has ended. Give the next one --egress.")
    try:
        clock.run(lambda: prompt.allow(run, entries, is_approved=False))
    except ApprovalNeededError as error:
        # There is no flag to skip the question, or an agent with a shell would pass it.
        if not has_terminal():
            raise policy_denied(
                "That is beyond the policy, so only a person may allow it. Run this in a terminal."
            ) from None
        if not confirm(f"Allow {', '.join(error.entries)} for this run? {prompt.WARNING}"):
            raise policy_denied("Nothing was changed. To go ahead, answer y.") from None
        clock.run(lambda: prompt.allow(run, entries, is_approved=True))
    tell("Allowed. The agent can try again.")


@commands.command()
def stop(name: RunName, tenant: Tenant = LOCAL_TENANT) -> None:
    """Stop a run's agent, and bring its work out."""
    record = clock.run(_stop, Run(operator_for(tenant), name))
    for line in record.ending.summary if record and record.ending else ():
        tell(line)


async def _stop(run: Run) -> Record | None:
    run.load()
    record = await settle_start(run)
    if record is not None and record.ending is not None:
        record = await ending.end(run, record.job)  # Its work may not be out yet.
    while record is not None and record.ending is None:
        if record.job is not None and await run.has_machine(record):
            await _stop_job(run, record.job)
        record = await ending.end(run, record.job)
    if record is not None:
        await ending.free_machine(run, record)
    return record


async def _stop_job(run: Run, name: str) -> None:
    job = AttachedJob(run.operator, run.name, name)
    ended = ReadJob(machine=run.name, job=name, wait_s=_STOP_WAIT_S)
    with suppress(FirecellError):  # The ending says what has become of it.
        await job.signal("HUP")  # An interactive shell takes no notice of TERM.
        if (await run.operator.ask(ended)).status == "running":
            await job.signal("KILL")
            await run.operator.ask(ended)


@commands.command()
def remove(name: RunName, yes: Yes = False, tenant: Tenant = LOCAL_TENANT) -> None:
    """Forget a run that has ended, and free its name. Its branch stays."""
    run = Run(operator_for(tenant), name)
    record = run.load()
    if record.ending is None:
        raise invalid_argument(
            f"The run has not ended. First run {run.command('runs stop', name)}."
        )
    if run.archive.exists() or clock.run(run.has_machine, record):
        confirm_removal(
            "Its machine or archive may have work that is nowhere else. Remove it?", yes
        )
    clock.run(ending.destroy_machine, run, record)
    run.remove()
