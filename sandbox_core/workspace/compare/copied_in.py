"""How a machine's files differ from what copy_in sent, by their contents."""

import errno
import os
from collections.abc import Iterable
from dataclasses import dataclass

from sandbox_core.workspace.compare.three_way import content_fingerprint, link_fingerprint
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.limits import EntryCounter
from sandbox_core.workspace.paths import Parts, below

_IS_GONE = (os.strerror(errno.ENOENT), os.strerror(errno.ENOTDIR))


@dataclass(frozen=True)
class CopiedIn:
    """Paths are the guest's, and absolute. Nothing in a `.git` is among them."""

    fingerprints: dict[str, str]
    directories: tuple[str, ...]
    """The destinations of whole trees, each with a slash at its end."""

    def within(self, path: str) -> "CopiedIn":
        inside = {p: each for p, each in self.fingerprints.items() if is_within(p, path)}
        return CopiedIn(inside, self.directories)

    def was_sent(self, path: str, content: bytes) -> bool:
        as_either = (content_fingerprint([content], executable) for executable in (False, True))
        return self.fingerprints[path] in as_either

    def added_among(self, paths: Iterable[str]) -> list[str]:
        """A directory, which ends in a slash, is left out."""
        return sorted(
            path
            for path in paths
            if path.startswith(self.directories) and path not in self.fingerprints
            if not path.endswith("/") and "/.git/" not in path
        )

    async def modified_and_deleted(self, guest: GuestTree) -> tuple[list[str], list[str]]:
        """What cannot be read counts as modified."""
        sent = {tuple(path.split("/")[1:]): each for path, each in self.fingerprints.items()}
        now, is_executable = dict[Parts, str | None](), dict[Parts, bool]()
        counter, unreadable = EntryCounter("/"), set[Parts]()
        async for directory, listing in guest.list_all("/", {path[:-1] for path in sent}):
            if listing.problem not in (None, *_IS_GONE):
                unreadable.add(directory)
            for entry in listing.entries:
                counter.count(path := (*directory, entry.name), entry.target or "")
                if path in sent and entry.kind == "file":
                    is_executable[path] = entry.executable
                elif path in sent and entry.kind == "link":
                    now[path] = link_fingerprint(entry.target or "")
        now |= {path: each async for path, each in guest.fingerprints("/", is_executable)}
        now |= {path: None for path in sent if path[:-1] in unreadable}
        modified = (path for path in now if now[path] != sent[path])
        deleted = sent.keys() - now.keys()
        return sorted(below("/", x) for x in modified), sorted(below("/", x) for x in deleted)


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(top + "/")
