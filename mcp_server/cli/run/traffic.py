"""What a run's machine did on the network, from the audit log, which outlasts a daemon."""

from contextlib import suppress

from mcp_server.cli.run.record import Record, Run
from policies.output import clean_line
from sandbox_core.audit import chain
from sandbox_core.audit.log import AuditLog, Position
from sandbox_core.home import Home

# A guest chooses the hosts.
_MAX_HOSTS = 1000
_MAX_TEXT_CHARS = 270


def end_of_log(home: Home) -> Position:
    with suppress(IndexError, FileNotFoundError):
        last = AuditLog(home.audit).segments()[-1]
        return Position(last.name, last.stat().st_size)
    return Position()


class Traffic:
    """All its texts are sanitized."""

    def __init__(self, run: Run, record: Record) -> None:
        self._log = AuditLog(run.operator.home.audit)
        self._position = Position(*record.audit_position)
        self._whose = {"tenant": run.operator.tenant, "machine": run.name}
        self._needle = f'"machine":"{run.name}"'.encode()
        self.reached: dict[str, str] = {}
        # Each with the rule that first refused it.
        self.refused: dict[str, str] = {}
        self.credentials: dict[str, str] = {}

    def catch_up(self) -> list[str]:
        """Blocks. Returns the hosts that have been refused for the first time."""
        known = len(self.refused)
        for line, position in self._log.read(self._position):
            self._position = position
            event = chain.parse(line) if self._needle in line else None
            if event is not None and self._whose.items() <= event.items():
                self._note(event)
        return list(self.refused)[known:]

    def _note(self, event: chain.Record) -> None:
        if event["event"] == "credential_used":
            _add(self.credentials, event["credential"])
        elif event["event"] == "egress" and event["decision"] == "allowed":
            _add(self.reached, event["host"])
        elif event["event"] == "egress" and event["decision"] == "denied":
            _add(self.refused, event["host"], event["reason"])


def _add(found: dict[str, str], name: str, detail: str = "") -> None:
    if len(found) < _MAX_HOSTS:
        name, detail = (clean_line(each, _MAX_TEXT_CHARS)[0] for each in (name, detail))
        found.setdefault(name, detail)
