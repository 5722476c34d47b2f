"""What earlier copies left on each side, and what follows from that for the next one.

The records are stored with the machine. Each key begins with the version of this format, and
keys of any other version are passed over, which can only turn a write into a conflict.

    1:in:GUEST_FILE          PLACE FINGERPRINT   what copy_in sent, and from where
    1:out:PLACE:GUEST_FILE   FINGERPRINT         what copy_out has written there since
    1:tree:GUEST_DIRECTORY   HOST_DIRECTORY      where a tree came from

A place is a digest of an absolute host path. Keeping `out` apart from `in`, and by place, is what
lets one change be copied to a scratch directory first and to the project afterwards.
"""

import hashlib
import os
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path, PurePosixPath

import anyio

from sandbox_core.copying.guest_tree import GuestTree, below
from sandbox_core.copying.ledger import Ledger
from sandbox_core.copying.names import Parts, is_utf8, joined
from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError

_IN, _OUT, _TREE = "1:in:", "1:out:", "1:tree:"
# To pass one file off as the user's takes a second preimage, for which 128 bits are plenty.
_DIGEST_CHARS = 32
_PLACE_CHARS = 16
_SAVE_TIMEOUT_S = 30


def file_fingerprint(sha256: str, executable: bool) -> str:
    return ("x" if executable else "f") + sha256[:_DIGEST_CHARS]


def link_fingerprint(target: str) -> str:
    return "l" + hashlib.sha256(target.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_CHARS]


# In place of a host path, for copies that have none. Nothing can ever be below it.
NO_PLACE = Path(os.devnull)


class Verdict(Enum):
    LEAVE = auto()
    WRITE = auto()
    CONFLICT = auto()


@dataclass(frozen=True)
class History:
    """Of one guest file and one host path. A fingerprint of None stands for no file."""

    copied_in: str | None
    came_from_here: bool
    copied_out: str | None

    @property
    def is_shared(self) -> bool:
        """Whether a copy has ever joined these two files."""
        return self.came_from_here or self.copied_out is not None

    def has_changed(self, guest: str | None) -> bool:
        # Back at what was copied in is a change too, once something else has been copied out.
        return guest is None or guest != self.copied_in or self.copied_out not in (None, guest)

    def verdict(self, guest: str | None, host: str | None, changed_only: bool) -> Verdict:
        """`guest` is None if it was not worth a digest."""
        if host is not None and host == guest:
            return Verdict.LEAVE
        if host is None and not (changed_only and self.came_from_here):
            return Verdict.WRITE
        if host is not None and host in (self.copied_in, self.copied_out):
            return Verdict.WRITE
        # The user has worked on since getting this very version.
        if changed_only and guest is not None and guest == self.copied_out:
            return Verdict.LEAVE
        return Verdict.CONFLICT


class Baseline:
    """The records for one guest path and one host path, by paths relative to those."""

    def __init__(self, records: dict[str, str], guest_root: str, host_root: Path) -> None:
        self._records = records
        self._guest_root = guest_root
        self._host_root = host_root
        self._updates: dict[str, str | None] = {}

    def history(self, path: Parts) -> History:
        place, _, copied_in = self._records.get(self._in_key(path), "").partition(" ")
        copied_out = self._records.get(self._out_key(path))
        return History(copied_in or None, place == self._place(path), copied_out)

    def known(self) -> set[Parts]:
        """The files that were copied in, or copied out to this host path."""
        prefix = self._guest_root.rstrip("/") + "/"
        paths = set()
        for key in self._records:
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
            if source := self._records.get(f"{_TREE}{directory}"):
                return Path(source, root.relative_to(directory))
        return None

    def record_tree(self) -> None:
        if is_utf8(str(self._host_root)):
            self._updates[_TREE + self._guest_root] = str(self._host_root)

    def record_in(self, path: Parts, fingerprint: str) -> None:
        self._updates[self._in_key(path)] = f"{self._place(path)} {fingerprint}"
        if self._out_key(path) in self._records:
            self._updates[self._out_key(path)] = None

    def record_out(self, path: Parts, fingerprint: str) -> None:
        self._updates[self._out_key(path)] = fingerprint

    async def save(self, guest: GuestTree, ledger: Ledger) -> None:
        """Also after a failure or a cancellation, since the files copied by then stay."""
        updates = {k: v for k, v in self._updates.items() if self._records.get(k) != v}
        if not updates:
            return
        problem = "no answer"
        with anyio.move_on_after(scaled(_SAVE_TIMEOUT_S), shield=True):
            try:
                await guest.update_records(updates)
                return
            except FirecellError as error:
                problem = error.code
        ledger.notes.append(
            f"The files were copied, but could not be recorded ({problem}). A later copy_out will "
            "take them for new, and report a conflict wherever the host's file differs."
        )

    def _place(self, path: Parts) -> str:
        host_path = f"{self._host_root}/{joined(path)}" if path else self._host_root
        return hashlib.sha256(os.fsencode(host_path)).hexdigest()[:_PLACE_CHARS]

    def _in_key(self, path: Parts) -> str:
        return _IN + below(self._guest_root, path)

    def _out_key(self, path: Parts) -> str:
        return f"{_OUT}{self._place(path)}:{below(self._guest_root, path)}"
