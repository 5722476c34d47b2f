"""What a copy may do with one file, given what earlier copies did. No I/O.

Three versions are compared: the host's, the machine's, and the *base*, which is the last that a
copy found or left on both sides. The base goes back with the machine in a restore: otherwise a
machine taken back to before a `copy_in` would seem to have undone the user's edits, and the next
`copy_out` would undo them on the host.

But the host keeps what a `copy_out` wrote, whatever becomes of the machine. So that is also kept
in a record that never goes back, with its *origin*: the last version of the host's file that this
machine did not write. If the machine, as it is now, has its file from the same origin, all that
the host would lose is work that the restore has undone.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

# To pass one file off as the user's takes a second preimage, for which 128 bits are plenty.
_DIGEST_CHARS = 32


def file_fingerprint(sha256: str, executable: bool) -> str:
    return ("x" if executable else "f") + sha256[:_DIGEST_CHARS]


def content_fingerprint(pieces: Iterable[bytes], executable: bool) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return file_fingerprint(digest.hexdigest(), executable)


def link_fingerprint(target: str) -> str:
    return "l" + hashlib.sha256(target.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_CHARS]


UNKNOWN = "?"
"""The fingerprint of what is there but cannot be compared. No record has it."""
REMOVED = "!"
"""In a record, for a file that `copy_out` has deleted on the host."""


class Action(Enum):
    LEAVE = auto()
    WRITE = auto()
    CONFLICT = auto()


class Written(NamedTuple):
    """A version that `copy_out` left on the host."""

    fingerprint: str
    origin: str | None


@dataclass(frozen=True)
class Base:
    """Of one guest file and one host path. A fingerprint of None stands for no file."""

    copied_in: str | None
    came_from_here: bool
    copied_out: Written | None
    """As far as the machine's present state knows."""
    written: Written | None
    """As it really happened."""

    @property
    def common(self) -> str | None:
        return self.copied_out.fingerprint if self.copied_out else self.copied_in

    @property
    def is_shared(self) -> bool:
        """Whether a copy has joined these two files."""
        return self.came_from_here or self.copied_out is not None

    @property
    def _origin(self) -> str | None:
        return self.copied_out.origin if self.copied_out else self.copied_in

    @property
    def was_removed(self) -> bool:
        return self.written is not None and self.written.fingerprint == REMOVED

    def has_changed(self, guest: str | None) -> bool:
        # Back at what was copied in is a change too, once something else has been copied out.
        return guest is None or guest != self.copied_in or not self._was_last_copied(guest)

    def _was_last_copied(self, guest: str | None) -> bool:
        return guest == self.common and (not self.written or guest == self.written.fingerprint)

    def host_is_untouched(self, host: str) -> bool:
        return host == self.common or self.written == Written(host, self._origin)

    def guest_is_untouched(self, guest: str | None) -> bool:
        if guest is None:
            return not self.is_shared
        return guest == self.common or (guest == self.copied_in and not self.came_from_here)

    def copy_out_action(self, guest: str | None, host: str | None, changed_only: bool) -> Action:
        """`guest` is None if it was not worth a digest."""
        if host is None and (
            not (changed_only and self.is_shared) or self.host_is_untouched(REMOVED)
        ):
            return Action.WRITE
        if host is not None and host == guest:
            return Action.LEAVE
        if host is not None and self.host_is_untouched(host):
            return Action.WRITE
        # The user has worked on since getting this very version. One who has only put the file
        # back may be waiting for the change to come again, and must hear that it did not.
        is_put_back = host == self.copied_in or (host is None and not self.came_from_here)
        if changed_only and self._was_last_copied(guest) and not is_put_back:
            return Action.LEAVE
        return Action.CONFLICT

    def after_writing(self, fingerprint: str, replaced: str | None) -> Written:
        """The record for a host file that was `replaced`, and is now as the machine's."""
        if self.written and replaced == self.written.fingerprint:
            return Written(fingerprint, self.written.origin)
        return Written(fingerprint, self._origin if replaced == self.common else replaced)
