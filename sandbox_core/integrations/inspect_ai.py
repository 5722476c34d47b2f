"""The Inspect sandbox `firecell`, which gives each sample a machine.

Nothing is sanitized, since scorers and Inspect's own tools parse what comes back, and an eval must
show a model what any other sandbox would.
"""

import os
import posixpath
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from sandbox_core.client import AsyncFirecell, AsyncMachine
from sandbox_core.client.waiting import clean_up
from sandbox_core.errors import FirecellError
from sandbox_core.integrations._translation import Tail, timeout_or_longest

_LABELS = {"made-by": "inspect"}
# Eight machines of the default size may take 8 GiB. `--max-sandboxes` changes it.
_DEFAULT_CONCURRENCY = 8
_CANNOT_EXECUTE = 126

# Where each machine is, from before it is asked for until it is known to be gone.
_undestroyed: dict[str, AsyncFirecell] = {}


class FirecellConfig(BaseModel, frozen=True, extra="forbid"):
    """Inspect writes this into its logs, so a server's token comes from FIRECELL_TOKEN instead."""

    url: str | None = None
    """Of a `firecell serve`. The default is FIRECELL_URL, or else this host."""
    user: str = "agent"
    credentials: tuple[str, ...] = ()
    """For each command."""
    # The rest are as for `Firecell.create`.
    image: str | None = None
    from_snapshot: str | None = None
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_gib: int | None = None
    egress: tuple[str, ...] | None = None
    lifetime_s: int | None = None


@sandboxenv(name="firecell")
class FirecellSandboxEnvironment(SandboxEnvironment):
    def __init__(self, machine: AsyncMachine, config: FirecellConfig, directory: str) -> None:
        super().__init__()
        self.machine = machine
        self._config = config
        self._directory = directory

    @classmethod
    def config_files(cls) -> list[str]:
        return ["firecell.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return FirecellConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return _DEFAULT_CONCURRENCY

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = await _load(config)
        name = f"inspect-{secrets.token_hex(6)}"
        firecell = _undestroyed[name] = _connect(settings.url)
        try:
            options = settings.model_dump(exclude={"url", "user", "credentials"})
            machine = await firecell.create(name, labels=_LABELS, **options)
            # Commands start here whoever runs them, and a home is closed to other users.
            directory = (await machine.run("chmod go+rx .; pwd", user=settings.user)).stdout
        except BaseException:
            with suppress(FirecellError):  # task_cleanup tries again.
                await _destroy(name)
            raise
        return {"default": cls(machine, settings, directory.decode(errors="replace").strip())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await _destroy(environment.as_type(FirecellSandboxEnvironment).machine.name)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        for name in list(_undestroyed) if cleanup else ():
            with suppress(FirecellError):
                await _destroy(name)
        if _undestroyed:
            print(f"These machines are left until they expire: {', '.join(_undestroyed)}")
            print("To destroy them now, run: inspect sandbox cleanup firecell [NAME]")
        _undestroyed.clear()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        for machine in await _connect(None).machines(labels=_LABELS):
            if id in (None, machine.name):
                await machine.destroy()
                print(f"Destroyed {machine.name}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        stdout, stderr = (Tail(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE) for _ in range(2))
        account = await self._account(user)
        try:
            result = await self.machine.run(
                cmd,
                stdin=input,
                cwd=self._resolve(cwd or "."),
                env=env,
                user=account,
                timeout_s=timeout_or_longest(timeout),
                credentials=self._config.credentials,
                on_stdout=stdout.add,
                on_stderr=stderr.add,
            )
        except FirecellError as error:
            if error.code == "invalid_argument":  # Such as a missing directory, as in Docker.
                return ExecResult(False, _CANNOT_EXECUTE, "", f"As {account}: {error.message}")
            raise self._translated(error, account) from error
        out, err = stdout.text(), stderr.text()
        if result.status == "timed_out":
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, out + err, reason="command")
        if result.exit_code is None:
            raise SandboxUnavailableError(" ".join([f"Command {result.status}.", *result.notes]))
        if result.exit_code == _CANNOT_EXECUTE and f"{cmd[0]}: Permission denied" in err:
            raise PermissionError(f"Permission denied executing command: {cmd[0]}")
        return ExecResult(result.ok, result.exit_code, out, err)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        path, account = self._resolve(file), await self._account(user)
        with self._file_errors(account):
            await self.machine.write(path, contents, user=account)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        path, account = self._resolve(file), await self._account(user)
        with self._file_errors(account):
            _check_size((await self.machine.stat(path, user=account)).size_bytes)
            data = await self.machine.read(path, user=account)
        _check_size(len(data))  # It may have grown.
        return data.decode() if text else data

    def _resolve(self, path: str) -> str:
        """A sample has one directory, whereas firecell would start from each user's home."""
        return posixpath.join(self._directory, path)

    async def _account(self, user: str | None) -> str:
        if user is None or not user.isdecimal():
            return user or self._config.user
        found = await self.exec(["/usr/bin/id", "--name", "--user", user])
        if not found.success:
            raise SandboxUserUnsupportedError(f"No account of the machine has the id {user}.")
        return found.stdout.strip()

    @contextmanager
    def _file_errors(self, account: str) -> Iterator[None]:
        try:
            yield
        except FirecellError as error:
            if isinstance(error, OSError):  # Such as FileNotFoundError, as Inspect wants.
                raise
            raise self._translated(error, account) from error

    def _translated(self, error: FirecellError, account: str) -> Exception:
        """Inspect shows these to the model, and ends the sample for any other error."""
        if error.code == "policy_denied" and account != self._config.user:
            return SandboxUserUnsupportedError(error.message)
        if error.code == "invalid_argument":
            return OSError(error.message)
        if error.code in ("not_found", "machine_failed", "not_ready"):
            return SandboxUnavailableError(error.message)
        return RuntimeError(str(error))


def _check_size(size_bytes: int) -> None:
    if size_bytes > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)


async def _load(config: SandboxEnvironmentConfigType | None) -> FirecellConfig:
    if isinstance(config, str):
        config = FirecellConfig(**tomllib.loads(await anyio.Path(config).read_text("utf-8")))
    if not isinstance(config, FirecellConfig | None):
        raise TypeError("Configure the sandbox `firecell` with a FirecellConfig or a TOML file.")
    return config or FirecellConfig()


def _connect(url: str | None) -> AsyncFirecell:
    if url := url or os.environ.get("FIRECELL_URL"):
        return AsyncFirecell(url, token=os.environ.get("FIRECELL_TOKEN"))
    return AsyncFirecell()


async def _destroy(name: str) -> None:
    async def destroy(firecell: AsyncFirecell) -> None:
        try:
            await (await firecell.get(name)).destroy()
        except FirecellError as error:
            if error.code != "not_found":
                raise

    if name in _undestroyed:
        await clean_up(partial(destroy, _undestroyed[name]))
        del _undestroyed[name]
