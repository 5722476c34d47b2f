"""A server's archive in the place of a machine, so that copy_out unpacks it by all of its rules.

The archive is trusted no more than a guest is: copy_out checks each name and link that it lists.
"""

import hashlib
import io
import stat
import tarfile
from typing import IO, Any, cast

from anyio import from_thread, to_thread

from sandbox_core.api import Caller, Request, Result, trees
from sandbox_core.api.base import MODEL, ResultT
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.workspace.guest_tree import bad_answer
from sandbox_core.workspace.limits import EntryCounter
from sandbox_core.workspace.paths import Parts


def _parts(path: str) -> Parts:
    return tuple(name for name in path.split("/") if name not in ("", "."))


class ArchiveHost:
    """The archive's top is the path `/`."""

    def __init__(self, archive: IO[bytes]) -> None:
        """Blocks."""
        self._members: dict[Parts, tarfile.TarInfo] = {}
        # The names in each directory, also in those that the archive only implies.
        self._names: dict[Parts, set[str]] = {(): set()}
        counter = EntryCounter("")
        try:
            self._tar = tarfile.TarFile(fileobj=archive, encoding="utf-8", errors="replace")
            for member in self._tar:
                from_thread.check_cancelled()
                counter.count(path := _parts(member.name), member.linkname)
                if path:
                    self._members[path] = member
                for depth, name in enumerate(path):
                    self._names.setdefault(path[:depth], set()).add(name)
        except tarfile.TarError:
            raise bad_answer("a damaged archive") from None

    def only_file(self) -> str | None:
        """Its name, if the archive has one file and nothing else."""
        match list(self._members.items()):
            case [((name,), member)] if member.isreg():
                return name
        return None

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        try:
            return cast(ResultT, await to_thread.run_sync(self._answer, request))
        except (tarfile.TarError, ValueError):
            raise bad_answer("a damaged archive") from None

    def _answer(self, request: Request[Any]) -> Result:
        match request:
            case trees.BeginCopy():
                return trees.Begun(machine_id="", generation="")
            case trees.StatPath(path=path):
                return trees.PathStatus(path=path, entry=self._entry(_parts(path)))
            case trees.ListDirectories(paths=paths):
                return trees.Listings(listings=[self._listing(_parts(each)) for each in paths])
            case trees.DigestFiles(paths=paths):
                digests = (hashlib.file_digest(self._open(each), "sha256") for each in paths)
                return trees.Digests(digests=[each.hexdigest() for each in digests])
            case trees.GetFiles(spans=spans):
                return trees.Pieces(pieces=[self._piece(span) for span in spans])
            case trees.GetRecords():
                return trees.CopyRecords(records={})
        return Result()  # The server has the records.

    def _entry(self, path: Parts) -> trees.Entry:
        member, name = self._members.get(path), path[-1] if path else ""
        if member is None or member.isdir():
            return trees.Entry(name=name, kind="directory")
        if member.issym():
            return trees.Entry(name=name, kind="link", target=member.linkname)
        return trees.Entry(
            name=name,
            kind="file" if member.isreg() else "other",
            size_bytes=member.size,
            executable=bool(member.mode & stat.S_IXUSR),
        )

    def _listing(self, path: Parts) -> trees.Listing:
        names = self._names.get(path, ())
        return trees.Listing(entries=[self._entry((*path, name)) for name in names])

    def _open(self, path: str) -> io.BufferedReader:
        return cast(io.BufferedReader, self._tar.extractfile(self._members[_parts(path)]))

    def _piece(self, span: trees.Span) -> trees.Piece:
        with self._open(span.path) as file:
            file.seek(span.offset_bytes)
            data = file.read(span.length_bytes)
        return trees.Piece(data=data, size_bytes=self._members[_parts(span.path)].size)
