"""Named shells: a directory and exported variables, carried from one command to the next.

Each command still gets a bash of its own, so one that hangs or is killed cannot wedge the next.
That bash writes out its state as it ends.
"""

import os
from typing import NamedTuple

from .codec import Fields
from .profiles import profile_variables
from .protocol import MAX_SHELLS, TOOLS, RefusedError

STATE_DESCRIPTOR = 63
_MAX_STATE_BYTES = 512 * 1024
_END = b"end"
# A shorter field, such as a port, would be found in innocent variables.
_MIN_SECRET_CHARS = 8
# Each bash sets these for itself.
_OWN = ("_", "SHLVL", "PWD")

# Runs a command that is in a variable, where `pgrep -f` does not see it.
COMMAND_VARIABLE = "__c"
EVAL = f'export -n {COMMAND_VARIABLE}; eval -- "${COMMAND_VARIABLE}"'
# The trap covers `exit`, and the last call covers a command that sets its own.
SCRIPT = (
    "__firecell_save() { local status=$?; set +xv; "
    '[[ -v __firecell_saved ]] || { printf "%s\\0" "${PWD-}" && '
    f"{TOOLS}/env -0 && printf end; }} "
    f">&{STATE_DESCRIPTOR}; __firecell_saved=; return $status; }} 2>/dev/null; "
    "trap '{ __firecell_save; } 2>/dev/null' EXIT; "
    f"{EVAL}; {{ __firecell_save; }} 2>/dev/null"
)


class ShellState(NamedTuple):
    cwd: str
    environment: dict[str, str]


Shells = dict[tuple[str, str], ShellState]  # By user and name.


class ShellRun:
    """One command in a named shell. Its bash writes the state to `descriptor`."""

    def __init__(self, shells: Shells, fields: Fields, default: ShellState) -> None:
        self._shells = shells
        self._key = fields["user"], fields["shell"]
        if self._key not in shells and len(shells) >= MAX_SHELLS:
            raise RefusedError("too_many_shells")
        self.before = shells.setdefault(self._key, default)
        # What commands have set in it, which no profile may change.
        self.variables = [
            k for k, v in self.before.environment.items() if default.environment.get(k) != v
        ]
        self._leased = fields["lent"]
        secrets = (self._leased[name] for name in fields["secret_variables"])
        self._secrets = [value for value in secrets if len(value) >= _MIN_SECRET_CHARS]
        self.descriptor = os.memfd_create("shell")
        self.profile_result: int | None = None

    def close(self) -> None:
        os.close(self.descriptor)
        if self.profile_result is not None:
            os.close(self.profile_result)

    def on_change(self, job_end: Fields | None) -> None:
        if job_end is not None:
            if job_end["status"] == "exited":
                self._keep()
            self.close()

    def _keep(self) -> None:
        """Take on what the command changed. Others may have changed the rest while it ran."""
        size = min(os.fstat(self.descriptor).st_size, _MAX_STATE_BYTES)
        parts = os.pread(self.descriptor, size, 0).split(b"\0")
        if len(parts) < 2 or parts[-1] != _END:
            return
        cwd, *variables, _ = map(os.fsdecode, parts)
        after = {k: v for k, _, v in (each.partition("=") for each in variables) if k not in _OWN}
        # What was leased, any copy of a secret, and what a profile set, counts as unchanged.
        from_profile = {} if self.profile_result is None else profile_variables(self.profile_result)
        before, now = self.before, self._shells[self._key]
        for key, value in list(after.items()):
            is_secret = key in self._leased or any(secret in value for secret in self._secrets)
            if is_secret or from_profile.get(key) == value:
                del after[key]
                if key in before.environment:
                    after[key] = before.environment[key]
        environment = {
            k: v for k, v in now.environment.items() if k in after or k not in before.environment
        }
        environment |= {k: v for k, v in after.items() if before.environment.get(k) != v}
        self._shells[self._key] = ShellState(
            now.cwd if cwd in ("", before.cwd) else cwd, environment
        )
