"""Running a program as if a person had started it."""

import os
import subprocess
from contextlib import suppress

# A stand-in that, like sudo, asks on the controlling terminal and passes no variables on.
ASKING_SUDO = """printf Password: >/dev/tty && read -r word </dev/tty && [ "$word" = secret ] &&
exec /usr/bin/env -i PATH="$PATH" "$@"
"""


def run_on_terminal(command, typed, **options):
    """Its status and all that the terminal showed, which must fit in the terminal's buffer."""
    screen, terminal = os.openpty()
    with open(screen, "r+b", buffering=0) as person:
        with open(terminal, "r+b", buffering=0) as streams:
            person.write(typed.encode())
            status = subprocess.call(
                ["/usr/bin/setsid", "--ctty", "--wait", *command],
                stdin=streams,
                stdout=streams,
                stderr=streams,
                timeout=60,
                **options,
            )
        shown = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := person.read(4096):
                shown += chunk
    return status, shown.decode()
