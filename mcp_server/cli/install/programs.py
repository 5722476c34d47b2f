"""Finding and running another program, with no shell."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sandbox_core.errors import FirecellError, not_ready

# For a client's own command.
RUN_TIMEOUT_S = 60
_KILL_TIMEOUT_S = 5
_SHOWN_BYTES = 2000


def find_program(name: str) -> Path | None:
    if (found := shutil.which(name)) is None:
        return None
    path = Path(found)
    # Windows looks in the current directory first, which may be a stranger's repository. It also
    # runs a batch file through cmd.exe, which would read the arguments as a command line.
    return path if path.is_absolute() and path.suffix.lower() not in (".bat", ".cmd") else None


def run(program: Path, arguments: Sequence[str], env: Mapping[str, str]) -> None:
    """Raise `not_ready` unless it succeeds in time."""
    # Not a pipe, which a child that it leaves behind would hold open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [str(program), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            raise _failed(program, f"could not be started: {error.strerror}") from error
        try:
            code = process.wait(RUN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise _failed(program, f"did not finish in {RUN_TIMEOUT_S} s") from None
        finally:
            if process.returncode is None:
                _kill(process)
        if code != 0:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _SHOWN_BYTES))
            said = " ".join(output.read().decode(errors="replace").split())
            raise _failed(program, f"exited with {code}, saying {said!r}")


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            # The whole group, since a command from npm only launches the real one.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(_KILL_TIMEOUT_S)


def _failed(program: Path, how: str) -> FirecellError:
    return not_ready(f"{program} {how}. Put that right and try again, or see --print.")
