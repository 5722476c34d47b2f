"""A Pydantic AI workspace. Its contract asks for exact output, so nothing here is sanitized."""

import errno
import io
import math
import posixpath
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Self

import anyio
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from sandbox_core.client import AsyncFirecell, AsyncMachine, FileInfo
from sandbox_core.errors import FirecellError
from sandbox_core.integrations._translation import timeout_or_longest

PROVIDER = "firecell"
MAX_OUTPUT_BYTES = 10 * 1024 * 1024
_NAME_PREFIX = "pydantic-ai-"
_RANDOM_NAME = re.compile(_NAME_PREFIX + "[0-9a-f]{16}")


class FirecellWorkspaceBackend:
    """Makes its machine on first use, unless `ref` names one.

    A run never destroys the machine. Leaving this as a context manager does, if it made it.
    """

    def __init__(
        self,
        firecell: AsyncFirecell | None = None,
        *,
        ref: WorkspaceRef | None = None,
        user: str = "agent",
        credentials: Sequence[str] = (),
        **create_options: Any,
    ) -> None:
        """Each command gets `credentials`. `create_options` are those of `Firecell.create`."""
        if ref is not None and ref.provider != PROVIDER:
            raise ValueError(f"`ref` must have the provider {PROVIDER!r}, not {ref.provider!r}.")
        self._firecell = firecell or AsyncFirecell()
        self._ref = ref
        self._owns_machine = ref is None
        self._user = user
        self._credentials = credentials
        self._create_options = create_options
        self._lock = anyio.Lock()
        self._machine: AsyncMachine | None = None
        self._directory: str | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._machine is not None and self._owns_machine:
            await self._machine.__aexit__(*exception)

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def machine(self) -> AsyncMachine:
        """For what a workspace cannot say, such as forks and egress."""
        async with self._lock:
            if self._machine is None and self._ref is not None:
                self._machine = await self._firecell.get(self._ref.id)
            elif self._machine is None:
                name = _NAME_PREFIX + secrets.token_hex(8)
                with anyio.CancelScope(shield=True):  # Or nobody would hold its ref.
                    self._machine = await self._firecell.create(name, **self._create_options)
                    self._ref = WorkspaceRef(provider=PROVIDER, id=name)
            assert self._machine is not None
            return self._machine

    async def working_dir(self) -> str:
        if self._directory is None:
            self._directory = await self.realpath(".")
        return self._directory

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("Give a string with shell=True, or a list of arguments without it.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("`timeout` must be a positive number of seconds, or None.")
        return await self._run(command or [":"], env, timeout, self._credentials)

    async def read_bytes(self, path: str) -> bytes:
        async with self._using(path) as machine:
            return await machine.read(path, user=self._user)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._using(path) as machine:
            await machine.write(path, data, user=self._user)

    async def stat(self, path: str) -> FileEntry:
        async with self._using(path) as machine:
            return _entry(path, await machine.stat(path, user=self._user))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entries = []
        async with self._using(path) as machine:
            listed = await machine.list(path, user=self._user)
        for each in listed:
            entry = _entry(posixpath.join(path, each.name), each)
            if each.kind == "link":
                with suppress(OSError):  # It leads nowhere.
                    entry = await self.stat(entry.path)
            entries.append(entry)
        return entries

    async def make_dir(self, path: str) -> None:
        async with self._using(path) as machine:
            await machine.mkdir(path, user=self._user)

    async def move(self, src: str, dst: str) -> None:
        async with self._using(src) as machine:
            await machine.move(src, dst, overwrite=True, user=self._user)

    async def remove(self, path: str) -> None:
        parent, name = posixpath.split(posixpath.normpath(path))
        real = PurePosixPath(await self.realpath(parent), name)
        if PurePosixPath(await self.working_dir()).is_relative_to(real):
            raise ValueError(f"{path!r} is the working directory, or holds it.")
        async with self._using(path) as machine:
            await machine.remove(path, recursive=True, user=self._user)

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def realpath(self, path: str) -> str:
        result = await self._run(["/usr/bin/realpath", "--canonicalize-missing", "--", path])
        if result.exit_code:
            raise OSError(errno.EINVAL, "Cannot resolve the path", path)
        return result.stdout.removesuffix("\n")

    async def _run(
        self,
        command: WorkspaceCommand,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        credentials: Sequence[str] = (),
    ) -> CommandResult:
        stdout, stderr = io.BytesIO(), io.BytesIO()

        def texts() -> dict[str, str]:
            streams = {"stdout": stdout, "stderr": stderr}
            return {
                name: kept.getvalue().decode(errors="replace") for name, kept in streams.items()
            }

        def keep(kept: io.BytesIO, data: bytes) -> None:
            if stdout.tell() + stderr.tell() + len(data) > MAX_OUTPUT_BYTES:
                message = f"The command printed over {MAX_OUTPUT_BYTES} bytes, and was killed."
                raise WorkspaceOutputLimitError(message, limit=MAX_OUTPUT_BYTES, **texts())
            kept.write(data)

        async with self._using() as machine:
            result = await machine.run(
                command,
                env=env,
                user=self._user,
                timeout_s=timeout_or_longest(timeout_s),
                credentials=credentials,
                on_stdout=partial(keep, stdout),
                on_stderr=partial(keep, stderr),
            )
        if result.status == "timed_out":
            raise WorkspaceTimeoutError(f"The command took over {timeout_s} s.", **texts())
        if result.exit_code is None:
            raise WorkspaceUnavailableError(" ".join([f"Command {result.status}.", *result.notes]))
        return CommandResult(exit_code=result.exit_code, **texts())

    @asynccontextmanager
    async def _using(self, path: str | None = None) -> AsyncIterator[AsyncMachine]:
        """Any other error may pass, so it is left as it is, for a durable run to retry."""
        machine = None
        try:
            yield (machine := await self.machine())
        except FirecellError as error:
            if isinstance(error, OSError):  # Such as FileNotFoundError, as the contract wants.
                raise
            if error.code == "invalid_argument":
                # Of a file, this is such as a pipe or a loop of links.
                kind = OSError if machine and path else ValueError
                raise kind(error.message) from error
            if error.code in ("not_found", "machine_failed"):
                raise WorkspaceUnavailableError(error.message) from error
            raise


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size_bytes if info.kind == "file" else None
    name = posixpath.basename(path)
    return FileEntry(name=name, path=path, is_dir=info.kind == "directory", size=size)


@dataclass
class FirecellWorkspace(AbstractCapability[Any]):
    """Gives each conversation a machine, in which later runs go on. It lasts until it expires."""

    firecell: AsyncFirecell | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """For FirecellWorkspaceBackend."""

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> FirecellWorkspaceBackend | None:
        # A history may come from a client, which must not pick any of the tenant's machines.
        if ref is not None and not (ref.provider == PROVIDER and _RANDOM_NAME.fullmatch(ref.id)):
            return None
        return FirecellWorkspaceBackend(self.firecell, ref=ref, **self.options)
