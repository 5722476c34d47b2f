"""One host file on its way into a machine, without the secrets that it may hold. Blocks."""

import hashlib
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from sandbox_core.api.trees import MAX_BATCH_BYTES, MAX_MTIME_NS, Part
from sandbox_core.workspace.compare.three_way import (
    content_fingerprint,
    file_fingerprint,
    link_fingerprint,
)
from sandbox_core.workspace.git import index as git_index
from sandbox_core.workspace.git import layout as git_layout
from sandbox_core.workspace.git.checkout import Checkout
from sandbox_core.workspace.git.config import MAX_SCRUBBED_BYTES, scrubber_for
from sandbox_core.workspace.host_tree import HostTree, pieces, version
from sandbox_core.workspace.paths import Parts, is_utf8, joined
from sandbox_core.workspace.secrets import holds_private_key, is_secret
from sandbox_core.workspace.streaming import changed_meanwhile
from sandbox_core.workspace.summary import Reason


class Inspection(NamedTuple):
    fingerprint: str | None
    """None if it is withheld, or is one of git's objects."""
    reason: Reason | None = None
    """Why the machine does not get exactly what the host has."""
    is_tracked_secret: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class SourceFile:
    path: Parts
    """From the source."""
    tree: HostTree
    host_path: Parts
    is_link: bool = False
    repository: tuple[Checkout, Parts] | None = None
    """One that goes with it, and its path there. What that holds is no secret from the machine."""

    def inspect(self) -> Inspection:
        if self.is_link:
            return self._inspect_link(self.tree.target(self.host_path))
        if git_layout.is_object_store(self.path):
            return Inspection(None)
        with self.tree.open(self.host_path) as file:
            content, inspection = self._screen(file)
            if content is None:
                return inspection
            if git_layout.is_index(self.path):
                return Inspection(git_index.fingerprint(content.read(git_index.MAX_INDEX_BYTES)))
            executable = bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR)
            return inspection._replace(fingerprint=content_fingerprint(pieces(content), executable))

    def parts(self, like: Part) -> Iterator[tuple[Part, str]]:
        """Each with the fingerprint so far. All is checked again, as it may have changed."""
        if self.is_link:
            target = self.tree.target(self.host_path)
            if (fingerprint := self._inspect_link(target).fingerprint) is None:
                raise changed_meanwhile(self.path)
            yield like.model_copy(update={"kind": "link", "target": target}), fingerprint
            return
        with self.tree.open(self.host_path) as file:
            status = os.fstat(file.fileno())
            content, _ = self._screen(file)
            if content is None:
                raise changed_meanwhile(self.path)
            size_bytes, digest = content.seek(0, os.SEEK_END), hashlib.sha256()
            content.seek(0)
            for offset_bytes in range(0, size_bytes or 1, MAX_BATCH_BYTES):
                data = content.read(MAX_BATCH_BYTES)
                if version(os.fstat(file.fileno())) != version(status):
                    raise changed_meanwhile(self.path)
                digest.update(data)
                last = offset_bytes + MAX_BATCH_BYTES >= size_bytes
                fields = {"offset_bytes": offset_bytes, "data": data, "last": last}
                fields["mode"] = status.st_mode & 0o777
                fields["mtime_ns"] = min(max(status.st_mtime_ns, 0), MAX_MTIME_NS)
                fingerprint = file_fingerprint(digest.hexdigest(), bool(status.st_mode & 0o100))
                yield like.model_copy(update=fields), fingerprint

    def _inspect_link(self, target: str) -> Inspection:
        # Such a link would only tell the guest about the host's layout.
        leaves = target.startswith("/") or self.tree.resolve(joined(self.host_path)) is None
        reason = Reason.SECRET if is_secret(self.host_path) else None
        reason = reason or (Reason.UNSAFE_LINK if leaves else None)
        if not is_utf8(target):
            return Inspection(None, Reason.UNSAFE_LINK)
        if reason and not self._is_in_repository(io.BytesIO(target.encode())):
            return Inspection(None, reason)
        return Inspection(link_fingerprint(target))

    def _screen(self, file: BinaryIO) -> tuple[BinaryIO | None, Inspection]:
        """What may be sent of it, from its start."""
        # In a repository that was put together for the copy, only the path in the source tells.
        path = self.path if git_layout.git_directory_of(self.path) else self.host_path
        start = file.read(MAX_BATCH_BYTES)
        scrub, content = scrubber_for(path, start), file
        is_withheld = is_secret(path) or holds_private_key(path[-1], start)
        if scrub is not None and not is_withheld:
            whole = start + file.read(MAX_SCRUBBED_BYTES + 1 - len(start))
            is_withheld = len(whole) > MAX_SCRUBBED_BYTES
            if not is_withheld and (scrubbed := scrub(whole)) != whole:
                content = io.BytesIO(scrubbed)
        file.seek(0)
        if not is_withheld and content is file:
            return file, Inspection(None)
        if self._is_in_repository(file):
            file.seek(0)
            return file, Inspection(None, is_tracked_secret=True)
        if is_withheld:
            return None, Inspection(None, Reason.SECRET)
        return content, Inspection(None, Reason.SCRUBBED)

    def _is_in_repository(self, file: BinaryIO) -> bool:
        if self.repository is None:
            return False
        checkout, path = self.repository
        size_bytes = file.seek(0, os.SEEK_END)
        file.seek(0)
        return checkout.holds(path, size_bytes, pieces(file))
