"""The log's files: segments that are named after their first record. Everything here blocks.

The daemon, `firecell serve` and the command line all append, so each does it under one lock and
finds the head of the chain in the file.
"""

import errno
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sandbox_core.audit import chain
from sandbox_core.audit.chain import Head, Record
from sandbox_core.system.files import opened, sync_path
from sandbox_core.system.locks import wait_for_lock
from sandbox_core.system.logs import timestamp

logger = logging.getLogger(__name__)

MAX_SEGMENT_BYTES = 4 * 1024 * 1024
_DAY_S = 24 * 3600
_LOCK_TIMEOUT_S = 10
_MAX_SEARCHED_SEGMENTS = 64


class Position(NamedTuple):
    segment: str = ""
    offset_bytes: int = 0


class _Tip(NamedTuple):
    segment: Path
    size_bytes: int
    head: Head
    written_at: float


class AuditLog:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._tip: _Tip | None = None
        self._last_written = chain.START

    def record(self, event: str, **fields: Any) -> None:
        """One record, which survives a power cut. For processes other than the daemon."""
        self.append([{"time": timestamp(time.time()), "event": event, **fields}])
        self.sync()

    def append(self, events: Sequence[Mapping[str, Any]]) -> list[int]:
        """All or none. Returns the bytes that each took. Raises OSError."""
        with self._locked():
            return self._append(events)

    def verify(self, anchor: str | None) -> tuple[int, Head]:
        """As `chain.verify`."""
        while True:
            first = self.segments()[:1]
            try:
                return chain.verify((line for line, _ in self.read()), anchor)
            except chain.BrokenChainError:
                if first == self.segments()[:1]:  # Otherwise retention ran meanwhile.
                    raise

    def sync(self) -> None:
        if self._tip is not None:
            sync_path(self._tip.segment)
            sync_path(self.directory)

    def prune(self, *, before: float, max_bytes: int) -> None:
        """Remove the oldest segments, each after a record that accounts for it."""
        statuses = [(path, path.stat()) for path in self.segments()]
        total_bytes = sum(status.st_size for _, status in statuses)
        for path, status in statuses:
            is_old = status.st_mtime < before
            if not is_old and (total_bytes <= max_bytes or path == statuses[-1][0]):
                return
            with self._locked():
                through = _last_head(path.read_bytes()) or chain.START
                fields = {"through_seq": through.seq, "through_hash": through.hash}
                event = {"time": timestamp(time.time()), "event": chain.PRUNED, **fields}
                event["reason"] = "age" if is_old else "size"
                try:
                    self._append([event])
                except OSError as error:
                    if error.errno != errno.ENOSPC or path == statuses[-1][0]:
                        raise
                    path.unlink()  # Its record needs the room.
                    self._append([event])
                self.sync()
                if self._tip is None or self._tip.segment == path:
                    return
                path.unlink(missing_ok=True)
            if not is_old:
                logger.warning("Audit records were removed early, to keep within audit_max_mib")
            total_bytes -= status.st_size

    def segments(self) -> list[Path]:
        return sorted(self.directory.glob("[0-9]" * 16 + ".jsonl"))

    def read(self, start: Position = Position()) -> Iterator[tuple[bytes, Position]]:  # noqa: B008
        """Each whole line, with the position after it."""
        for path in self.segments():
            if path.name >= start.segment:
                offset = start.offset_bytes if path.name == start.segment else 0
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(offset)
                    for line in file:
                        if line.endswith(b"\n"):
                            offset += len(line)
                            yield line[:-1], Position(path.name, offset)

    def latest(
        self,
        machine_id: str,
        *,
        after: str,
        since: float,
        most: int,
        before: tuple[str, str] | None = None,
    ) -> list[Record]:
        """A machine's last records, oldest first, after the one with the hash `after`.

        `before` is the time and hash of a record at which to end, which may be in another log.
        It looks at a bounded part of the log, and at no segment last written before `since`.
        """
        needle, found = f'"machine_id":"{machine_id}"'.encode(), list[Record]()
        for path in reversed(self.segments()[-_MAX_SEARCHED_SEGMENTS:]):
            try:
                if path.stat().st_mtime < since:
                    break
                data = path.read_bytes()
            except FileNotFoundError:
                break
            end = data.rfind(b"\n")
            while end > 0 and (at := data.rfind(needle, 0, end)) >= 0:
                end = data.rfind(b"\n", 0, at) + 1
                record = chain.parse(data[end : data.index(b"\n", at)])
                if record is None or record.get("machine_id") != machine_id:
                    continue
                if before and (record["time"] > before[0] or record["hash"] == before[1]):
                    found.clear()  # Those of the same moment that came after it.
                    continue
                is_full = len(found) >= most and not (before and record["time"] == before[0])
                if record["hash"] == after or is_full:
                    return found[::-1]
                found.append(record)
        return found[::-1]

    def _locked(self) -> AbstractContextManager[None]:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        return wait_for_lock(self.directory / "lock", _LOCK_TIMEOUT_S)

    def _append(self, events: Sequence[Mapping[str, Any]]) -> list[int]:
        segment, size_bytes, head, written_at = self._find_tip()
        if head.seq <= self._last_written.seq:
            # Going on from an end that has been cut back would mend the chain.
            head = self._last_written
        # One for each day at least, so that retention can go by whole segments.
        if size_bytes >= MAX_SEGMENT_BYTES or (
            size_bytes and written_at // _DAY_S < time.time() // _DAY_S
        ):
            sync_path(segment)
            segment, size_bytes = self._segment_after(head), 0
        lines = []
        for event in events:
            line, head = chain.seal(event, head)
            lines.append(line)
        data, self._tip = memoryview(b"".join(lines)), None
        with opened(segment, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as descriptor:
            size_bytes = os.fstat(descriptor).st_size
            try:
                while data:
                    data = data[os.write(descriptor, data) :]
            except OSError:
                os.ftruncate(descriptor, size_bytes)
                raise
            status = os.fstat(descriptor)
        self._tip = _Tip(segment, status.st_size, head, status.st_mtime)
        self._last_written = head
        return list(map(len, lines))

    def _segment_after(self, head: Head) -> Path:
        return self.directory / f"{head.seq + 1:016}.jsonl"

    def _find_tip(self) -> _Tip:
        if (tip := self._tip) is not None and not self._segment_after(tip.head).exists():
            with suppress(FileNotFoundError):
                if tip.segment.stat().st_size == tip.size_bytes:
                    return tip
        segments = self.segments()
        if not segments:
            return _Tip(self._segment_after(self._last_written), 0, chain.START, 0)
        last = segments[-1]
        data, written_at = last.read_bytes(), last.stat().st_mtime
        # A power cut can leave half a line, which was never a record.
        if (whole_bytes := data.rfind(b"\n") + 1) < len(data):
            os.truncate(last, whole_bytes)
        heads = (_last_head(path.read_bytes()) for path in reversed(segments))
        return _Tip(last, whole_bytes, next(filter(None, heads), chain.START), written_at)


def _last_head(data: bytes) -> Head | None:
    """Damaged lines are passed over, and left for `verify` to report."""
    records = map(chain.parse, reversed(data.split(b"\n")[:-1]))
    return next(map(chain.head_of, filter(None, records)), None)
