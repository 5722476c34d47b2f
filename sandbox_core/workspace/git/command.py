"""Running the host's git on a repository whose settings may name programs. Blocks.

Only plumbing is used that reads no file's content from the work tree, so no filter or diff driver
runs. The rest is turned off here: hooks, the file monitor, and fetching what a partial clone lacks.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import anyio
from anyio import from_thread

from sandbox_core.errors import not_ready
from sandbox_core.system.programs import find_program, require_program
from sandbox_core.workspace.limits import over_limit

_TIMEOUT_S = 300
_MAX_OUTPUT_BYTES = 128 * 1024 * 1024
_LIMITS = ("--core=0", f"--data={2**30}", f"--fsize={2**31}")
_SETTINGS = ("core.fsmonitor=", f"core.hooksPath={os.devnull}", "core.protectNTFS=false")
_ENVIRONMENT = {"GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}
# History is read as it is stored, or what a replacement hides would seem unreachable.
_ENVIRONMENT |= {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_GRAFT_FILE": os.devnull}
_SHARED_CONFIG = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


class GitError(Exception):
    """Git is not installed, or has refused."""


@dataclass(frozen=True)
class Git:
    work_tree: Path
    reads_users_config: bool = True
    # A directory of objects from a machine. A few of those can stand for any number of files.
    borrowed: Path | None = None

    def ask(
        self,
        *arguments: str,
        given: Iterable[str] = (),
        stdin: bytes = b"",
        may_be_none: bool = False,
    ) -> str:
        """`given` goes to its input, each ended by NUL. `may_be_none` allows the exit code 1."""
        with tempfile.TemporaryFile() as output:
            stdin += os.fsencode("".join(f"{each}\0" for each in given))
            self.write(output, *arguments, stdin=stdin, may_be_none=may_be_none)
            if output.seek(0, os.SEEK_END) > _MAX_OUTPUT_BYTES:
                raise over_limit(
                    f"has a repository whose listing is over {_MAX_OUTPUT_BYTES} bytes"
                )
            output.seek(0)
            return os.fsdecode(output.read())

    def fields(
        self, *arguments: str, given: Iterable[str] = (), may_be_none: bool = False
    ) -> list[str]:
        """For a command with `-z`."""
        return self.ask(*arguments, given=given, may_be_none=may_be_none).split("\0")[:-1]

    def write(
        self, output: IO[bytes], *arguments: str, stdin: bytes = b"", may_be_none: bool = False
    ) -> None:
        if (program := find_program("git")) is None:
            raise GitError
        # Named outright, a repository is neither searched for nor refused for its owner.
        command = [str(program), "--git-dir=.git", "--work-tree=."]
        command += [word for setting in _SETTINGS for word in ("-c", setting)]
        if self.borrowed is not None:
            command = [str(require_program("prlimit")), *_LIMITS, "--", *command]
        code = from_thread.run(self._run, [*command, *arguments], stdin, output)
        if code != 0 and not (may_be_none and code == 1):
            raise GitError

    async def _run(self, command: list[str], stdin: bytes, output: IO[bytes]) -> int:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name in _SHARED_CONFIG
        }
        if not self.reads_users_config:
            environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        if self.borrowed is not None:
            environment["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = str(self.borrowed)
        with anyio.move_on_after(_TIMEOUT_S):
            try:
                done = await anyio.run_process(
                    command,
                    input=stdin or None,
                    stdin=None if stdin else subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    check=False,
                    cwd=self.work_tree,
                    env=environment | _ENVIRONMENT,
                )
            except anyio.BrokenResourceError:
                raise GitError from None
            return done.returncode
        raise not_ready(
            f"The host's git took over {_TIMEOUT_S} s, so nothing was copied. Try again, or pass "
            '`exclude=[".git"]`.'
        )
