"""The stored form of each file's `Base`.

Each key begins with the version of this format, and keys of any other version are passed over,
which can only turn a write into a conflict.

    1:in:GUEST_FILE          PLACE FINGERPRINT     what copy_in sent, and from where
    1:out:PLACE:GUEST_FILE   FINGERPRINT [ORIGIN]  what copy_out has written there since
    1:tree:GUEST_DIRECTORY   HOST_DIRECTORY        where a tree came from

A place is a digest of an absolute host path. Keeping `out` apart from `in`, and by place, is what
lets one change be copied to a scratch directory first and to the project afterwards. Each `out`
is also among the records of what was written on a host, which a restore leaves alone.
"""

import hashlib
import os
from pathlib import Path, PurePosixPath

import anyio

from sandbox_core.api import trees
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.compare.three_way import Base, Written
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.paths import Parts, below, is_utf8, joined
from sandbox_core.workspace.summary import CopySummary

_IN, _OUT, _TREE = "1:in:", "1:out:", "1:tree:"
_NO_FILE = "-"
_PLACE_CHARS = 16
_SAVE_TIMEOUT_S = 30

# In place of a host path, for copies that have none. Nothing can ever be below it.
NO_HOST_PATH = Path(os.devnull)


class _Records:
    def __init__(self, stored: dict[str, str]) -> None:
        self.now = dict(stored)
        self.changes: dict[str, str | None] = {}

    def set(self, key: str, value: str | None) -> None:
        if self.now.get(key) != value:
            self.changes[key] = value
        if value is None:
            self.now.pop(key, None)
        else:
            self.now[key] = value


class BaseRecords:
    """The records for one guest path and one host path, by paths relative to those."""

    def __init__(self, stored: trees.Baseline, guest_root: str, host_root: Path) -> None:
        self._records = _Records(stored.records)
        self._written = _Records(stored.deliveries)
        self._guest_root = guest_root
        self._host_root = host_root

    def of(self, path: Parts) -> Base:
        place, _, record = self._records.now.get(self._in_key(path), "").partition(" ")
        copied_in, key = record or None, self._out_key(path)
        return Base(
            copied_in,
            place == self._place(path),
            _parse(self._records.now.get(key), copied_in),
            _parse(self._written.now.get(key), copied_in),
        )

    def known(self) -> set[Parts]:
        """The files that were copied in, or copied out to this host path."""
        prefix = self._guest_root.rstrip("/") + "/"
        paths = set()
        for key in self._records.now.keys() | self._written.now.keys():
            guest_path = key[key.find("/") :]
            if guest_path.startswith(prefix):
                path = tuple(guest_path.removeprefix(prefix).split("/"))
                if key in (self._in_key(path), self._out_key(path)):
                    paths.add(path)
        return paths

    def origin(self) -> Path | None:
        """The host directory that the guest's was copied from."""
        root = PurePosixPath(self._guest_root)
        for directory in (root, *root.parents):
            if source := self._records.now.get(f"{_TREE}{directory}"):
                return Path(source, root.relative_to(directory))
        return None

    def record_tree(self) -> None:
        if is_utf8(str(self._host_root)):
            self._records.set(_TREE + self._guest_root, str(self._host_root))

    def record_in(self, path: Parts, fingerprint: str) -> None:
        written, key = self.of(path).written, self._out_key(path)
        self._records.set(self._in_key(path), f"{self._place(path)} {fingerprint}")
        if written and written.fingerprint == fingerprint:
            self._records.set(key, _format(written))
            return
        self._records.set(key, None)
        if written:  # An earlier state of the machine must not take the user's work for its own.
            self._written.set(key, _format(Written(fingerprint, fingerprint)))

    def record_out(self, path: Parts, fingerprint: str, replaced: str | None) -> None:
        record = _format(self.of(path).after_writing(fingerprint, replaced))
        self._records.set(self._out_key(path), record)
        if self._host_root != NO_HOST_PATH:
            self._written.set(self._out_key(path), record)

    def forget_in_guest(self, path: Parts) -> None:
        self._records.set(self._in_key(path), None)
        self._records.set(self._out_key(path), None)

    def forget_on_host(self, path: Parts) -> None:
        self._records.set(self._out_key(path), None)
        self._written.set(self._out_key(path), None)

    async def save(self, guest: GuestTree, summary: CopySummary) -> None:
        """Also after a failure or a cancellation, since the files copied by then stay."""
        if not self._records.changes and not self._written.changes:
            return
        problem = "no answer"
        with anyio.move_on_after(_SAVE_TIMEOUT_S, shield=True):
            try:
                await guest.update_records(self._records.changes, self._written.changes)
                return
            except FirecellError as error:
                problem = error.code
        summary.notes.append(
            f"The files were copied, but could not be recorded ({problem}). A later copy will "
            "report a conflict wherever the two sides differ."
        )

    def _place(self, path: Parts) -> str:
        host_path = f"{self._host_root}/{joined(path)}" if path else self._host_root
        return hashlib.sha256(os.fsencode(host_path)).hexdigest()[:_PLACE_CHARS]

    def _in_key(self, path: Parts) -> str:
        return _IN + below(self._guest_root, path)

    def _out_key(self, path: Parts) -> str:
        return f"{_OUT}{self._place(path)}:{below(self._guest_root, path)}"


def _parse(record: str | None, copied_in: str | None) -> Written | None:
    if record is None:
        return None
    fingerprint, _, origin = record.partition(" ")
    return Written(fingerprint, None if origin == _NO_FILE else origin or copied_in)


def _format(written: Written) -> str:
    return f"{written.fingerprint} {written.origin or _NO_FILE}"
