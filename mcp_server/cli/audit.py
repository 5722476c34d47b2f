"""`firecell audit`. It reads the files, so it needs no daemon."""

import heapq
import json
import re
import signal
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from mcp_server.cli.shared import AnyTenant, AsJson, command_group, find_home, parse_duration_s
from sandbox_core.audit import chain
from sandbox_core.audit.log import AuditLog, Position
from sandbox_core.home import Home
from sandbox_core.system.logs import timestamp

commands = command_group()

EVENTS = (
    *("call", "job_started", "job_ended", "egress", "credential_used", "copy_ended"),
    *("machine_created", "machine_hibernated", "machine_stopped"),
    *("machine_paused", "machine_failed", "machine_destroyed", "machine_moved"),
    *("machine_renamed", "machine_resumed", "machine_cut_off"),
    *("token_created", "token_revoked", "policy_set", "tenant_removed"),
    *("login_saved", "login_removed"),
    *("daemon_started", "daemon_stopped", "node_joined", chain.PRUNED, "records_lost"),
)
_FOLLOW_POLL_S = 0.2
_NOT_SHOWN = {"seq", "prev", "hash", "machine_id"}


@commands.callback(invoke_without_command=True, no_args_is_help=False)
def show(
    context: typer.Context,
    tenant: AnyTenant = None,
    machine: Annotated[str | None, typer.Option(help="Only this machine's.")] = None,
    who: Annotated[str | None, typer.Option(help="Only this caller's, as token:ID.")] = None,
    event: Annotated[
        list[str] | None, typer.Option(help="Only this event, such as egress. Can be repeated.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="As 2h, 7d or 2030-01-31T12:00 (UTC).")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each line as stored.")] = False,
) -> None:
    """Show the audit log, oldest first."""
    if context.invoked_subcommand is not None:
        return
    if not set(event or ()) <= set(EVENTS):
        raise typer.BadParameter(f"use one of {', '.join(EVENTS)}", param_hint="--event")
    home, earliest = find_home(), timestamp(_moment(since) if since else 0)
    wanted = {"tenant": tenant, "machine": machine, "who": who}
    for each in (signal.SIGPIPE, signal.SIGINT):  # It has nothing to clean up.
        signal.signal(each, signal.SIG_DFL)
    positions: dict[str | None, Position] = {}

    def read(node: str | None, log: AuditLog) -> Iterator[chain.Record]:
        for line, position in log.read(positions.get(node, Position())):
            positions[node], record = position, chain.parse(line)
            if record is None:
                print(f"firecell: {position.segment} has a damaged line.", file=sys.stderr)
            elif (
                all(value in (None, record.get(name)) for name, value in wanted.items())
                and (not event or record["event"] in event)
                and record["time"] >= earliest
            ):
                yield record | {"node": node} if node else record

    while True:
        logs = [read(node, log) for node, log in _logs(home).items()]
        for record in heapq.merge(*logs, key=lambda record: record["time"]):
            print(json.dumps(record, separators=(",", ":")) if as_json else _line(record))
        if not follow:
            return
        sys.stdout.flush()
        time.sleep(_FOLLOW_POLL_S)


def _moment(text: str) -> float:
    if re.fullmatch(r"[0-9]+[a-z]*", text):
        return max(0, time.time() - parse_duration_s(text, "--since"))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter("give 2h, 7d or 2030-01-31T12:00", param_hint="--since") from None
    return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def _logs(home: Home) -> dict[str | None, AuditLog]:
    """The home's own and, at a coordinator, the copy of each other node's, by its name."""
    logs: dict[str | None, AuditLog] = {None: AuditLog(home.audit)}
    logs |= {path.name: AuditLog(path) for path in sorted(home.node_audits.glob("*"))}
    if len(logs) > 1 and home.node.exists():
        from sandbox_core.cluster.identity import TlsIdentity

        logs.pop(TlsIdentity.open(home.node, "node").name, None)
    return logs


def _line(record: chain.Record) -> str:
    """In ASCII, so that nothing in a command can act on the terminal or pass for another record."""
    fields = {name: value for name, value in record.items() if name not in _NOT_SHOWN}
    start = [_word(fields.pop(name)) for name in ("time", "event")]
    return " ".join([*start, *(f"{_word(name)}={_word(value)}" for name, value in fields.items())])


def _word(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.:/@*+-]+", value, re.ASCII):
        return value
    return json.dumps(value, separators=(",", ":"))


@commands.command()
def verify(
    anchor: Annotated[
        str | None, typer.Option(help="A hash that an earlier run printed. It must still be there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that no record has been changed or removed. Exits with 1 if one has."""
    logs, chains = _logs(find_home()), {}
    # An anchor is in one of them.
    anchored = next((node for node, log in logs.items() if node and _has(log, anchor)), None)
    for node, log in logs.items():
        try:
            chains[node] = log.verify(anchor if node == anchored else None)
        except chain.BrokenChainError as error:
            why = f"On {node}: {error}" if node else str(error)
            print(json.dumps({"ok": False, "error": why}) if as_json else f"FAIL: {why}")
            raise typer.Exit(1) from None
    ends = {n: {"records": count, **head._asdict()} for n, (count, head) in chains.items()}
    (count, head), own = chains.pop(None), ends.pop(None)
    if as_json:
        print(json.dumps({"ok": True, **own, **({"nodes": ends} if ends else {})}))
        return
    if not count:
        print("The audit log is empty.")
    else:
        print(f"The chain of {count} records is whole. Note its last hash elsewhere:\n{head.hash}")
    for node, (count, head) in chains.items():
        print(f"So is that of {node}, with {count}:\n{head.hash}")


def _has(log: AuditLog, anchor: str | None) -> bool:
    ending = f'"hash":"{anchor}"}}'.encode(errors="replace")
    return anchor is not None and any(line.endswith(ending) for line, _ in log.read())
