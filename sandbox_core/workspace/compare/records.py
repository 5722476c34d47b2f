"""The stored form of each file's `Base`.

Each key begins with the version of this format, and keys of any other version are passed over,
which can only turn a write into a conflict.

    1:in:GUEST_FILE          PLACE FINGERPRINT     what copy_in sent, and from where
    1:out:PLACE:GUEST_FILE   FINGERPRINT [ORIGIN]  what copy_out has written there since
    1:tree:GUEST_DIRECTORY   HOST_DIRECTORY        where a tree came from
    1:branch:PLACE:NAME      TIP [HEAD]            a branch that copy_out left, and the guest's HEAD

A place is a digest of an absolute host path. Keeping `out` apart from `in`, and by place, is what
lets one change be copied to a scratch directory first and to the project afterwards. Each `out`
is also among the records of what was written on a host, which a restore leaves alone.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import anyio

from sandbox_core.api import trees
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.compare.copied_in import CopiedIn
from sandbox_core.workspace.compare.three_way import REMOVED, Base, Written
from sandbox_core.workspace.git.layout import git_directory_of
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.paths import Parts, below, is_utf8, joined
from sandbox_core.workspace.summary import CopySummary

_IN, _OUT, _TREE, _BRANCH = "1:in:", "1:out:", "1:tree:", "1:branch:"
_NO_FILE = "-"
_PLACE_CHARS = 16
_SAVE_TIMEOUT_S = 30
_Records = dict[str, str | None]

# In place of a host path, for copies that have none. Nothing can ever be below it.
NO_HOST_PATH = Path(os.devnull)


class Delivery(NamedTuple):
    tip: str
    head: str | None


@dataclass
class BaseRecords:
    """The records for one guest path and one host path, by paths relative to those."""

    _guest: GuestTree
    _guest_root: str
    _host_root: Path
    _stored: trees.CopyRecords
    _records: _Records
    _written: _Records

    @classmethod
    async def load(cls, guest: GuestTree, guest_root: str, host_root: Path) -> "BaseRecords":
        stored = await guest.call(trees.GetRecords(machine=guest.machine))
        return cls(guest, guest_root, host_root, stored, {**stored.records}, {**stored.deliveries})

    def of(self, path: Parts) -> Base:
        place, _, record = (self._records.get(self._in_key(path)) or "").partition(" ")
        copied_in, key = record or None, self._out_key(path)
        return Base(
            copied_in,
            place == self._place(path),
            _parse(self._records.get(key), copied_in),
            _parse(self._written.get(key), copied_in),
        )

    def known(self) -> set[Parts]:
        """The files that were copied in, or copied out to this host path."""
        prefix = self._guest_root.rstrip("/") + "/"
        paths = set()
        for key, record in (*self._records.items(), *self._written.items()):
            guest_path = key[key.find("/") :]
            if record is not None and guest_path.startswith(prefix):
                path = tuple(guest_path.removeprefix(prefix).split("/"))
                if key in (self._in_key(path), self._out_key(path)):
                    paths.add(path)
        return paths

    def project_files(self) -> set[Parts]:
        """Those of `known` that are not git's own."""
        return {path for path in self.known() if git_directory_of(path) is None}

    def origin(self) -> Path | None:
        """The host directory that the guest's was copied from."""
        root = PurePosixPath(self._guest_root)
        for directory in (root, *root.parents):
            source = self._records.get(f"{_TREE}{directory}")
            if source and source != str(NO_HOST_PATH):
                return Path(source, root.relative_to(directory))
        return None

    def record_tree(self) -> None:
        if self._host_root != NO_HOST_PATH and is_utf8(str(self._host_root)):
            self._records[_TREE + self._guest_root] = str(self._host_root)
        else:
            self._records.setdefault(_TREE + self._guest_root, str(NO_HOST_PATH))

    def record_in(self, path: Parts, fingerprint: str) -> None:
        written, key = self.of(path).written, self._out_key(path)
        self._records[self._in_key(path)] = f"{self._place(path)} {fingerprint}"
        if written and written.fingerprint == fingerprint:
            self._records[key] = _format(written)
            return
        self._records[key] = None
        if written:  # An earlier state of the machine must not take the user's work for its own.
            self._written[key] = _format(Written(fingerprint, fingerprint))

    def record_out(self, path: Parts, fingerprint: str, replaced: str | None) -> None:
        record = _format(self.of(path).after_writing(fingerprint, replaced))
        self._records[self._out_key(path)] = record
        if self._host_root != NO_HOST_PATH:
            self._written[self._out_key(path)] = record

    def delivery(self, branch: str) -> Delivery | None:
        tip, _, head = (self._written.get(self._branch_key(branch)) or "").partition(" ")
        return Delivery(tip, head or None) if tip else None

    def record_delivery(self, branch: str, delivery: Delivery) -> None:
        self._written[self._branch_key(branch)] = " ".join(filter(None, delivery))

    def record_removal(self, path: Parts, removed: str) -> None:
        """If the machine is taken back to a time when it had the file, that can come out again."""
        record = _format(self.of(path).after_writing(REMOVED, removed))
        if self.of(path).came_from_here:
            self.forget_in_guest(path)
        self.forget_on_host(path)
        self._written[self._out_key(path)] = record

    def forget_in_guest(self, path: Parts) -> None:
        self._records[self._in_key(path)] = None
        self._records[self._out_key(path)] = None

    def forget_on_host(self, path: Parts) -> None:
        self._records[self._out_key(path)] = None
        self._written[self._out_key(path)] = None

    async def save(self, summary: CopySummary) -> None:
        """Also after a failure or a cancellation, since the files copied by then stay."""
        update = trees.UpdateRecords(
            machine=self._guest.machine,
            generation=self._guest.generation,
            records=_changes(self._stored.records, self._records),
            deliveries=_changes(self._stored.deliveries, self._written),
        )
        if not update.records and not update.deliveries:
            return
        problem = "no answer"
        with anyio.move_on_after(_SAVE_TIMEOUT_S, shield=True):
            try:
                await self._guest.call(update)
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

    def _branch_key(self, branch: str) -> str:
        return f"{_BRANCH}{self._place(())}:{branch}"

    def _in_key(self, path: Parts) -> str:
        return _IN + below(self._guest_root, path)

    def _out_key(self, path: Parts) -> str:
        return f"{_OUT}{self._place(path)}:{below(self._guest_root, path)}"


def all_copied_in(stored: trees.CopyRecords) -> CopiedIn:
    fingerprints, directories = {}, []
    for key, record in stored.records.items():
        if key.startswith(_IN) and "/.git/" not in key:
            fingerprints[key.removeprefix(_IN)] = record.partition(" ")[2]
        elif key.startswith(_TREE):
            directories.append(key.removeprefix(_TREE).rstrip("/") + "/")
    return CopiedIn(fingerprints, tuple(directories))


def _changes(stored: dict[str, str], now: _Records) -> _Records:
    return {key: record for key, record in now.items() if record != stored.get(key)}


def _parse(record: str | None, copied_in: str | None) -> Written | None:
    if record is None:
        return None
    fingerprint, _, origin = record.partition(" ")
    return Written(fingerprint, None if origin == _NO_FILE else origin or copied_in)


def _format(written: Written) -> str:
    return f"{written.fingerprint} {written.origin or _NO_FILE}"
