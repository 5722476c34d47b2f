"""A deepagents backend.

deepagents makes its file tools of commands, and parses what those print. So that output stays
exact, and what has been parsed from it is sanitized instead.
"""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

from anyio import to_thread
from anyio.from_thread import start_blocking_portal
from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox

from policies.output import clean_line
from sandbox_core.client import AsyncMachine, Machine
from sandbox_core.errors import FirecellError
from sandbox_core.integrations._translation import Tail, sanitize, timeout_or_longest

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MAX_SHOWN_BYTES = 1024 * 1024
# deepagents reads 500 KiB of a file at once, which can be six times as much in JSON.
_MAX_PARSED_BYTES = 4 * 1024 * 1024
_MAX_PATH_CHARS = 4096
_TIMED_OUT_EXIT_CODE = 124
# Where deepagents puts text that is too long for its model. If it cannot, the model gets it all.
_OVERFLOW_DIRECTORIES = ("/large_tool_results/", "/conversation_history/")
_FILE_ERRORS: dict[str | None, str] = {
    "no_such_file": "file_not_found",
    "not_permitted": "permission_denied",
    "is_directory": "is_directory",
    "not_directory": "invalid_path",
}

_in_file_tool = ContextVar("_in_file_tool", default=False)


def _file_tool(
    method: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        token = _in_file_tool.set(True)
        try:
            result = await method(self, *arguments, **options)
        finally:
            _in_file_tool.reset(token)
        cleaned: _T = await to_thread.run_sync(_sanitized, result)
        return cleaned

    return call


def _sanitized(value: Any, key: str = "") -> Any:
    if isinstance(value, str):
        return clean_line(value, _MAX_PATH_CHARS)[0] if key == "path" else sanitize(value)
    if isinstance(value, list):
        return [_sanitized(each) for each in value]
    if isinstance(value, dict):
        return {key: _sanitized(each, key) for key, each in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_sanitized(vars(value)))
    return value


def _blocking(
    method: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Any, _P], _T]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        with start_blocking_portal() as portal:
            return portal.call(lambda: method(self, *arguments, **options))

    return call


class FirecellSandbox(BaseSandbox):
    """The tools of a deep agent, on a machine that stays yours to destroy."""

    def __init__(
        self,
        machine: Machine | AsyncMachine,
        *,
        user: str = "agent",
        timeout_s: float = 600,
        credentials: Sequence[str] = (),
    ) -> None:
        """`timeout_s` is for a command that asks for none. Each command gets `credentials`."""
        self._machine = machine._twin if isinstance(machine, Machine) else machine
        self._user = user
        self._timeout_s = timeout_s
        self._credentials = credentials

    @property
    def id(self) -> str:
        return self._machine.name

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        is_parsed = _in_file_tool.get()
        output = Tail(_MAX_PARSED_BYTES if is_parsed else _MAX_SHOWN_BYTES)
        timeout_s = timeout_or_longest(self._timeout_s if timeout is None else timeout)
        try:
            result = await self._machine.run(
                f"exec 2>&1; {command}",  # One pipe keeps the two streams in order.
                user=self._user,
                timeout_s=timeout_s,
                credentials=() if is_parsed else self._credentials,
                on_stdout=output.add,
                on_stderr=output.add,
            )
        except FirecellError as error:
            if error.code != "invalid_argument":
                raise
            return ExecuteResponse(error.message, exit_code=1)  # The model can put this right.
        if is_parsed:
            text = output.text()
        else:
            text = await to_thread.run_sync(sanitize, output.text())
        if result.status == "timed_out":
            text += f"\n[firecell: killed at its timeout of {timeout_s:g} s]"
            return ExecuteResponse(text, _TIMED_OUT_EXIT_CODE, output.is_cut)
        if result.status != "exited":
            text += f"\n[firecell: {result.status}] {' '.join(result.notes)}"
        return ExecuteResponse(text, result.exit_code, output.is_cut)

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [FileUploadResponse(path, await self._upload(path, data)) for path, data in files]

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [await self._download(path) for path in paths]

    @_file_tool
    async def awrite(self, file_path: str, content: str) -> WriteResult:
        await self._make_overflow_directory(file_path)
        return await super().awrite(file_path, content)

    als = _file_tool(BaseSandbox.als)
    aread = _file_tool(BaseSandbox.aread)
    aedit = _file_tool(BaseSandbox.aedit)
    agrep = _file_tool(BaseSandbox.agrep)
    aglob = _file_tool(BaseSandbox.aglob)

    execute = _blocking(aexecute)
    upload_files = _blocking(aupload_files)
    download_files = _blocking(adownload_files)
    write = _blocking(awrite)
    ls = _blocking(als)
    read = _blocking(aread)
    edit = _blocking(aedit)
    grep = _blocking(agrep)
    glob = _blocking(aglob)

    async def _upload(self, path: str, data: bytes) -> str | None:
        if not path.startswith("/"):
            return "invalid_path"
        await self._make_overflow_directory(path)
        try:
            await self._machine.write(path, data, user=self._user)
        except FirecellError as error:
            return _file_error(error)
        return None

    async def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, await self._machine.read(path, user=self._user))
        except FirecellError as error:
            return FileDownloadResponse(path, error=_file_error(error))

    async def _make_overflow_directory(self, path: str) -> None:
        for directory in filter(path.startswith, _OVERFLOW_DIRECTORIES):
            try:
                await self._machine.run(["install", "-d", "-o", self._user, directory], user="root")
            except FirecellError as error:
                if error.code != "policy_denied":  # The write then fails, and says why.
                    raise


def _file_error(error: FirecellError) -> str:
    """deepagents wants an error for each file, and none for the whole call."""
    return _FILE_ERRORS.get(error.reason, error.message)
