"""The methods of a machine that work on its files."""

import builtins
import io
import os
import sys
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any, Protocol, Self

from anyio import to_thread

from sandbox_core.api import copies, files, hosted, paths, saving
from sandbox_core.api.base import Request, ResultT
from sandbox_core.client.inputs import Input, pieces_of
from sandbox_core.client.transport import ClientTransport, check_read_size
from sandbox_core.client.waiting import clean_up
from sandbox_core.errors import FirecellError, as_file_error, limit_reached, not_ready

HostPath = str | os.PathLike[str]
# A whole listing is held in memory, and a guest chooses its size.
_MAX_PAGES = 200


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


@contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        yield
    except FirecellError as error:
        if (both := as_file_error(error, path)) is error:
            raise
        raise both from None


class AsyncWatch:
    """What happens in a directory. Leaving it as a context manager closes it."""

    def __init__(self, transport: ClientTransport, machine: str, watch: str) -> None:
        """Get one from a machine's `watch`."""
        self._transport = transport
        self._which = {"machine": machine, "watch": watch}
        self._offset = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await clean_up(self.close)

    async def read(self, wait_s: float = 0) -> paths.WatchEvents:
        """The next events. If there are none, it waits for up to `wait_s`, which is at most 30."""
        request = paths.ReadWatch.parse({**self._which, "offset": self._offset, "wait_s": wait_s})
        result = await self._transport.call(request)
        self._offset = result.next_offset
        return result

    async def close(self) -> None:
        """One that has gone already is no error."""
        try:
            await self._transport.call(paths.RemoveWatch.parse(self._which))
        except FirecellError as error:
            if error.code != "not_found":
                raise


class AsyncFiles:
    """A path is absolute, or from the user's home. Errors are also FileNotFoundError and so on."""

    name: str
    _transport: ClientTransport

    async def _call(self, kind: type[Request[ResultT]], **arguments: Any) -> ResultT:
        request = kind.parse({"machine": self.name, **arguments})
        with _about(arguments.get("path") or arguments.get("source", "")):
            return await self._transport.call(request)

    async def read(self, path: str, *, user: str = "agent") -> bytes:
        """A file's exact bytes, which are not sanitized."""
        content = io.BytesIO()
        async with aclosing(self._chunks(path, user)) as chunks:
            async for chunk in chunks:
                check_read_size(content.tell() + len(chunk))
                content.write(chunk)
        return content.getvalue()

    async def read_into(self, path: str, file: _Writable, *, user: str = "agent") -> int:
        """Write a file's exact bytes to a binary file, a piece at a time, and return its size."""
        size_bytes = 0
        async with aclosing(self._chunks(path, user)) as chunks:
            async for chunk in chunks:
                await to_thread.run_sync(file.write, chunk)
                size_bytes += len(chunk)
        return size_bytes

    async def _chunks(self, path: str, user: str) -> AsyncGenerator[bytes]:
        request = hosted.DownloadFile.parse({"machine": self.name, "path": path, "user": user})
        with _about(path):
            async with self._transport.read(request) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def write(self, path: str, data: Input, *, user: str = "agent") -> None:
        """Make or replace a file, all at once, with any missing parents. Text goes as UTF-8.

        A binary file, or an iterable of bytes, is sent a piece at a time.
        """
        request = hosted.UploadFile.parse({"machine": self.name, "path": path, "user": user})
        with _about(path):
            await self._transport.write(request, pieces_of(data))

    async def read_page(
        self,
        path: str,
        *,
        start_line: int | None = None,
        max_lines: int | None = None,
        offset_bytes: int | None = None,
        user: str = "agent",
    ) -> files.FileText:
        """As the tool `read_file`: some of a file or a directory, sanitized for a model."""
        where = {"start_line": start_line, "max_lines": max_lines, "offset_bytes": offset_bytes}
        return await self._call(files.ReadFile, path=path, user=user, **where)

    async def edit(self, path: str, old: str, new: str, *, user: str = "agent") -> None:
        """As the tool `edit_file`: replace the one place that has `old`."""
        await self._call(files.EditFile, path=path, old=old, new=new, user=user)

    async def stat(
        self, path: str, *, follow_links: bool = True, user: str = "agent"
    ) -> paths.FileInfo:
        found = await self._call(paths.StatFile, path=path, follow_links=follow_links, user=user)
        return found.entry

    async def list(
        self, path: str = ".", *, depth: int = 1, user: str = "agent"
    ) -> builtins.list[paths.FileInfo]:
        """What is in a directory, by name, to this many levels. Links in it are not followed."""
        entries, offset = [], 0
        for _ in range(_MAX_PAGES):
            page = await self._call(
                paths.ListDirectory, path=path, depth=depth, offset=offset, user=user
            )
            entries += page.entries
            if page.next_offset is None:
                return entries
            offset = page.next_offset
        raise limit_reached(f"There are over {len(entries)} entries. List less at once.")

    async def mkdir(self, path: str, *, user: str = "agent") -> bool:
        """Make a directory with any missing parents, and return whether it is new."""
        return not (await self._call(paths.MakeDirectory, path=path, user=user)).existed

    async def move(
        self, source: str, destination: str, *, overwrite: bool = False, user: str = "agent"
    ) -> None:
        """`destination` is the path that `source` gets. Any missing parents are made."""
        await self._call(
            paths.MovePath, source=source, destination=destination, overwrite=overwrite, user=user
        )

    async def remove(self, path: str, *, recursive: bool = False, user: str = "agent") -> None:
        """Remove a file, a link or a directory, which must be empty unless `recursive`."""
        await self._call(paths.RemovePath, path=path, recursive=recursive, user=user)

    async def watch(self, path: str, *, recursive: bool = False, user: str = "agent") -> AsyncWatch:
        """Keep what happens in a directory from now on."""
        made = await self._call(paths.CreateWatch, path=path, recursive=recursive, user=user)
        return AsyncWatch(self._transport, self.name, made.watch)

    async def diff(self, path: str | None = None, *, since: str | None = None) -> saving.Diff:
        """The files that changed since a checkpoint, `copy_in` or birth. `path` gives its patch."""
        return await self._call(saving.DiffMachine, path=path, since=since)

    async def copy_in(
        self,
        source: HostPath,
        destination: str,
        *,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        overwrite: bool = False,
        user: str = "agent",
    ) -> copies.Copied:
        """As the tool: copy a file or a directory, but for secrets and what git ignores."""
        where = {"machine": self.name, "source": os.fspath(source), "destination": destination}
        options = {"include": include, "exclude": exclude, "overwrite": overwrite, "user": user}
        result = await self._copy(copies.CopyIn.parse(where | options))
        assert isinstance(result, copies.Copied)
        return result

    async def copy_out(
        self,
        source: str,
        destination: HostPath,
        *,
        branch: str | None = None,
        changed_only: bool = False,
        delete: bool = False,
        exclude: Sequence[str] = (),
        overwrite: bool = False,
        user: str = "agent",
    ) -> copies.CopiedOut:
        """As the tool: bring files here, or a checkout's work as a `branch` of `destination`."""
        where = {"machine": self.name, "source": source, "destination": os.fspath(destination)}
        which = {"branch": branch, "changed_only": changed_only, "exclude": exclude}
        how = {"delete": delete, "overwrite": overwrite, "user": user}
        result = await self._copy(copies.CopyOut.parse({**where, **which, **how}))
        assert isinstance(result, copies.CopiedOut)
        return result

    async def _copy(
        self, request: copies.CopyIn | copies.CopyOut
    ) -> copies.Copied | copies.CopiedOut:
        if sys.platform != "linux":
            raise not_ready("Copies of trees need Linux on this side. Use `read` and `write`.")
        with _about(request.source):
            return await self._transport.copy(request)
