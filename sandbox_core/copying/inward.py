"""copy_in: list what to send, so that a limit is met before anything is sent, then send it."""

import hashlib
import io
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from secrets import token_hex
from typing import BinaryIO

from anyio import from_thread, to_thread

from sandbox_core.api.copies import Copied, CopyIn
from sandbox_core.api.trees import MAX_BATCH_BYTES, MAX_BATCH_PATH_CHARS, MAX_MTIME_NS, Part
from sandbox_core.copying import limits
from sandbox_core.copying.baseline import Baseline, file_fingerprint, link_fingerprint
from sandbox_core.copying.git_files import MAX_SCRUBBED_BYTES, scrubber_for
from sandbox_core.copying.guest_tree import GuestTree, batches, below, can_name
from sandbox_core.copying.host_tree import HostTree, version
from sandbox_core.copying.ledger import Ledger, Reason
from sandbox_core.copying.names import Parts, is_utf8, joined
from sandbox_core.copying.secrets import holds_private_key, is_secret
from sandbox_core.copying.selection import Scope, Selection
from sandbox_core.errors import FirecellError


async def copy_in(request: CopyIn, tree: HostTree, guest: GuestTree, ledger: Ledger) -> Copied:
    source, is_directory = await to_thread.run_sync(_find_source, tree, request.source)
    found = await guest.status(request.destination)
    if found.entry is not None and (found.entry.kind == "directory") != is_directory:
        raise FirecellError(
            "invalid_argument",
            "One of `source` and `destination` is a directory, and the other is not. "
            "`destination` is the path that `source` gets, so end it with the new name.",
        )
    baseline = Baseline(await guest.records(), found.path, tree.path.joinpath(*source))
    upload = _Upload(tree, source, found.path, ledger)
    if is_directory:
        await to_thread.run_sync(upload.choose_tree, request)
        baseline.record_tree()
    else:
        ledger.source_name = source[-1]
        await to_thread.run_sync(upload.choose_file)
    try:
        await upload.send(guest, baseline)
    finally:
        await baseline.save(guest, ledger)
    return ledger.copied()


def _find_source(tree: HostTree, given: str) -> tuple[Parts, bool]:
    source = tree.locate(given, "source")
    if is_secret(source):
        raise _secret_source()
    status = tree.status(source)
    if status is None:
        raise FirecellError(
            "not_found",
            f"There is no such `source` in the workspace {tree.path}. "
            f"Give a path from there, or `.` for all of it.",
        )
    if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
        raise FirecellError("invalid_argument", "`source` must be a regular file or a directory.")
    return source, stat.S_ISDIR(status.st_mode)


def _secret_source() -> FirecellError:
    return FirecellError(
        "policy_denied",
        "`source` looks like a secret, and those are never copied. If it is none, ask the user "
        "for a copy under another name, or make a stand-in with write_file.",
    )


@dataclass(frozen=True)
class _Step:
    path: Parts
    part: Part
    fingerprint: str | None = None
    """Of the file or link that this part completes."""


class _Upload:
    """Paths are from the source. All but `send` blocks."""

    def __init__(self, tree: HostTree, source: Parts, destination: str, ledger: Ledger) -> None:
        self._tree = tree
        self._source = source
        self._destination = destination
        self._ledger = ledger
        self._census = limits.Census(destination)
        self._chosen: list[tuple[Parts, int]] = []
        self._size_bytes = 0

    def choose_file(self) -> None:
        self._choose((), self._tree.status(self._source))

    def choose_tree(self, request: CopyIn) -> None:
        selection = Selection(self._source, request.include, request.exclude)
        self._walk(selection, selection.above_source(self._tree), ())

    async def send(self, guest: GuestTree, baseline: Baseline) -> None:
        upload, unfinished = token_hex(8), None
        try:
            with closing(self._steps()) as steps:
                groups = batches(steps, _cost)
                while batch := await to_thread.run_sync(lambda: next(groups, None)):
                    parts = [step.part for step in batch]
                    if unfinished not in (None, parts[0].path):  # It changed as it was read.
                        await guest.give_up(upload, unfinished)
                    unfinished = parts[0].path
                    await guest.put(upload, parts)
                    if parts[0].last:
                        unfinished = None
                    self._record(batch, baseline)
                    await self._ledger.advance("bytes copied", sum(len(p.data) for p in parts))
        finally:
            await guest.give_up(upload, unfinished)

    def _record(self, batch: list[_Step], baseline: Baseline) -> None:
        for step in batch:
            if step.fingerprint is not None:
                self._ledger.wrote(step.part.offset_bytes + len(step.part.data))
                # Git's own files never come back, and would fill the baseline.
                if ".git" not in step.path:
                    baseline.record_in(step.path, step.fingerprint)

    def _walk(self, selection: Selection, scope: Scope, directory: Parts) -> None:
        names = self._tree.names(self._source + directory)
        if not scope.ignored and {".git", ".gitignore"} & set(names):
            scope = selection.with_host_rules(scope, self._tree, directory)
        chosen_before = len(self._chosen)
        for name in names:
            from_thread.check_cancelled()
            path = (*directory, name)
            self._census.count(path)
            try:
                status = self._tree.status(self._source + path)
                is_directory = status is not None and stat.S_ISDIR(status.st_mode)
                verdict = self._refusal(path) or selection.judge(scope, path, is_directory)
                if isinstance(verdict, Reason):
                    self._ledger.skip(path, verdict, is_directory)
                elif is_directory:
                    self._walk(selection, verdict, path)
                else:
                    self._choose(path, status)
            except OSError:
                self._ledger.skip(path, Reason.UNREADABLE)
        # Other directories are made as the parents of what is in them.
        if len(self._chosen) == chosen_before and not scope.ignored:
            self._chosen.append((directory, stat.S_IFDIR))

    def _refusal(self, path: Parts) -> Reason | None:
        if not can_name(below(self._destination, path)):
            return Reason.UNSAFE_NAME
        if self._tree.is_firecells(self._source + path):
            return Reason.PROTECTED
        return Reason.SECRET if is_secret(self._source + path) else None

    def _choose(self, path: Parts, status: os.stat_result | None) -> None:
        if status is None:
            self._ledger.skip(path, Reason.UNSTABLE)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            self._chosen.append((path, stat.S_IFMT(status.st_mode)))
            self._size_bytes += status.st_size
            limits.check_size(self._size_bytes)
        else:
            self._ledger.skip(path, Reason.SPECIAL)

    def _steps(self) -> Generator[_Step]:
        for path, kind in self._chosen:
            try:
                if kind == stat.S_IFDIR:
                    guest_path = below(self._destination, path)
                    yield _Step(path, Part(path=guest_path, kind="directory", mode=0o755))
                elif kind == stat.S_IFLNK:
                    yield from self._link_steps(path)
                else:
                    with self._tree.open(self._source + path) as file:
                        yield from self._file_steps(path, file)
            except OSError:
                if not path:
                    raise
                self._ledger.skip(path, Reason.UNREADABLE)

    def _link_steps(self, path: Parts) -> Iterator[_Step]:
        target = self._tree.target(self._source + path)
        # Such a link would only tell the guest about the host's layout.
        leaves = target.startswith("/") or self._tree.resolve(joined(self._source + path)) is None
        if leaves or not is_utf8(target):
            self._ledger.skip(path, Reason.UNSAFE_LINK)
            return
        part = Part(path=below(self._destination, path), kind="link", target=target)
        yield _Step(path, part, link_fingerprint(target))

    def _file_steps(self, path: Parts, file: BinaryIO) -> Iterator[_Step]:
        status = os.fstat(file.fileno())
        content = self._without_secrets(path, file, status.st_size)
        if content is None:
            return
        size_bytes = status.st_size if content is file else content.seek(0, os.SEEK_END)
        content.seek(0)
        digest = hashlib.sha256()
        for offset in range(0, size_bytes or 1, MAX_BATCH_BYTES):
            data = content.read(min(MAX_BATCH_BYTES, size_bytes - offset))
            if version(os.fstat(file.fileno())) != version(status):
                self._ledger.skip(path, Reason.UNSTABLE)
                return
            digest.update(data)
            part = Part(
                path=below(self._destination, path),
                offset_bytes=offset,
                data=data,
                last=offset + MAX_BATCH_BYTES >= size_bytes,
                mode=status.st_mode & 0o777,
                mtime_ns=min(max(status.st_mtime_ns, 0), MAX_MTIME_NS),
            )
            fingerprint = file_fingerprint(digest.hexdigest(), bool(status.st_mode & stat.S_IXUSR))
            yield _Step(path, part, fingerprint if part.last else None)

    def _without_secrets(self, path: Parts, file: BinaryIO, size_bytes: int) -> BinaryIO | None:
        host_path = self._source + path
        start = file.read(min(size_bytes, MAX_BATCH_BYTES))
        scrub = scrubber_for(host_path, start)
        if holds_private_key(host_path[-1], start) or (scrub and size_bytes > MAX_SCRUBBED_BYTES):
            if not path:
                raise _secret_source()
            self._ledger.skip(path, Reason.SECRET)
            return None
        if scrub is None:
            return file
        content = start + file.read(size_bytes - len(start))
        scrubbed = scrub(content)
        if scrubbed != content:
            self._ledger.skip(path, Reason.SCRUBBED)
        return io.BytesIO(scrubbed)


def _cost(step: _Step) -> tuple[int, int]:
    # A part that leaves its file unfinished goes alone, so that the file can be given up after it.
    chars = len(step.part.path) + len(step.part.target) if step.part.last else MAX_BATCH_PATH_CHARS
    return chars, len(step.part.data)
