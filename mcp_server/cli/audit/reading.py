"""Printing and verifying the audit log."""

import json
import re
import signal
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from sandbox_core.audit import chain
from sandbox_core.audit.log import AuditLog, Position, timestamp
from sandbox_core.home import Home

EVENTS = (
    *("call", "job_started", "job_ended", "egress", "credential_used", "copy_ended"),
    *("machine_created", "machine_hibernated", "machine_stopped"),
    *("machine_paused", "machine_failed", "machine_destroyed"),
    *("token_created", "token_revoked", "policy_set", "tenant_removed"),
    *("daemon_started", "daemon_stopped", chain.PRUNED, "records_lost"),
)
_FOLLOW_POLL_S = 0.2
_NOT_SHOWN = {"seq", "prev", "hash", "machine_id"}


class Filter(NamedTuple):
    tenant: str | None
    machine: str | None
    who: str | None
    events: Sequence[str]
    since: float

    def admits(self, record: chain.Record) -> bool:
        wanted = {"tenant": self.tenant, "machine": self.machine, "who": self.who}
        return (
            all(value in (None, record.get(name)) for name, value in wanted.items())
            and (not self.events or record["event"] in self.events)
            and record["time"] >= timestamp(self.since)
        )


def print_records(home: Home, wanted: Filter, *, follow: bool, as_json: bool) -> None:
    for each in (signal.SIGPIPE, signal.SIGINT):  # It has nothing to clean up.
        signal.signal(each, signal.SIG_DFL)
    log, position = AuditLog(home.audit), Position()
    while True:
        for line, position in log.read(position):  # noqa: B020
            record = chain.parse(line)
            if record is None:
                print(f"firecell: {position.segment} has a damaged line.", file=sys.stderr)
            elif wanted.admits(record):
                print(json.dumps(record, separators=(",", ":")) if as_json else _line(record))
        if not follow:
            return
        sys.stdout.flush()
        time.sleep(_FOLLOW_POLL_S)


def _line(record: chain.Record) -> str:
    """In ASCII, so that nothing in a command can act on the terminal or pass for another record."""
    fields = {name: value for name, value in record.items() if name not in _NOT_SHOWN}
    start = [_word(fields.pop(name)) for name in ("time", "event")]
    return " ".join([*start, *(f"{_word(name)}={_word(value)}" for name, value in fields.items())])


def _word(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.:/@*+-]+", value, re.ASCII):
        return value
    return json.dumps(value, separators=(",", ":"))


def verify_log(home: Home, anchor: str | None, *, as_json: bool) -> bool:
    try:
        count, head = AuditLog(home.audit).verify(anchor)
    except chain.BrokenChainError as error:
        print(json.dumps({"ok": False, "error": str(error)}) if as_json else f"FAIL: {error}")
        return False
    if as_json:
        print(json.dumps({"ok": True, "records": count, "seq": head.seq, "hash": head.hash}))
    elif not count:
        print("The audit log is empty.")
    else:
        print(f"The chain of {count} records is whole. Note its last hash elsewhere:\n{head.hash}")
    return True
