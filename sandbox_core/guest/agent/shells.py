"""Named shells: a directory and exported variables, carried from one command to the next.

Each command still gets a bash of its own, so one that hangs or is killed cannot wedge the next.
That bash writes out its state as it ends.
"""

import os
from collections.abc import Container
from typing import NamedTuple

from .protocol import MAX_SHELLS, TOOLS, RefusedError

STATE_DESCRIPTOR = 63
_MAX_STATE_BYTES = 512 * 1024
_END = b"end"
# A shorter field, such as a port, would be found in innocent variables.
_MIN_SECRET_CHARS = 8
# Each bash sets these for itself.
_OWN = ("_", "SHLVL", "PWD")

# The command is $1. The trap covers `exit`, and the last call covers a command that sets its own.
SCRIPT = (
    "__firecell_save() { local status=$?; set +xv; "
    '[[ -v __firecell_saved ]] || { printf "%s\\0" "${PWD-}" && '
    f"{TOOLS}/env -0 && printf end; }} "
    f">&{STATE_DESCRIPTOR}; __firecell_saved=; return $status; }} 2>/dev/null; "
    "trap '{ __firecell_save; } 2>/dev/null' EXIT; "
    'eval "shift; $1"; { __firecell_save; } 2>/dev/null'
)


class ShellState(NamedTuple):
    cwd: str
    environment: dict[str, str]


class Shells:
    def __init__(self) -> None:
        self._states: dict[tuple[str, str], ShellState] = {}

    def state(self, user: str, name: str, default: ShellState) -> ShellState:
        if (user, name) not in self._states and len(self._states) >= MAX_SHELLS:
            raise RefusedError("too_many_shells")
        return self._states.setdefault((user, name), default)

    def keep(
        self,
        user: str,
        name: str,
        before: ShellState,
        descriptor: int,
        leased: Container[str],
        secrets: list[str],
    ) -> None:
        """Take on what a command changed. Others may have changed the rest while it ran."""
        size = min(os.fstat(descriptor).st_size, _MAX_STATE_BYTES)
        parts = os.pread(descriptor, size, 0).split(b"\0")
        if len(parts) < 2 or parts[-1] != _END:
            return
        cwd, *variables, _ = map(os.fsdecode, parts)
        after = {k: v for k, _, v in (each.partition("=") for each in variables) if k not in _OWN}
        # What was leased, and any copy of a secret, counts as unchanged.
        copies = [value for value in secrets if len(value) >= _MIN_SECRET_CHARS]
        for key in [k for k, v in after.items() if k in leased or any(c in v for c in copies)]:
            del after[key]
            if key in before.environment:
                after[key] = before.environment[key]
        now = self._states[user, name]
        environment = {
            k: v for k, v in now.environment.items() if k in after or k not in before.environment
        }
        environment |= {k: v for k, v in after.items() if before.environment.get(k) != v}
        self._states[user, name] = ShellState(
            now.cwd if cwd in ("", before.cwd) else cwd, environment
        )
