"""A bundle is a directory with every file that one guest needs.

Files that never change are hard links, shared between a bundle and all that were made from it.
So the filesystem counts the references: any bundle can be removed at any time, and a file goes
when the last bundle that needs it does. Nothing depends on the cache staying as it is.

A *saved* bundle has a guest's processes and files from one instant, and nothing ever runs in it.
A *live* bundle has a guest. Which files that takes is the engine's business: see `Layout`.

Everything here blocks.
"""

import os
import secrets
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sandbox_core.engines.catalog import CAPABILITIES, Capabilities, EngineName
from sandbox_core.images.kit import file_identity
from sandbox_core.system.files import clone, sync_directory

MIB = 1024 * 1024
GIB = 1024 * MIB

# The one directory in which an engine's process can make files.
SOCKETS = "sockets"
# What copies have recorded of the machine's files, and of the files that they wrote on a host.
COPY_RECORDS = "baseline.json"
DELIVERIES = "deliveries.json"
# The text that copy_in sent, for patches.
ORIGINALS = "originals.db"
_OF_COPIES = (COPY_RECORDS, DELIVERIES, ORIGINALS)

BIRTH = "birth"
MANIFEST = "manifest.json"
_REMOVE_TIMEOUT_S = 120

_LAYOUTS = [each.layout for each in CAPABILITIES.values()]
_STATE_NAMES = set[str]().union(*(each.state_names() for each in _LAYOUTS))
_NAMES = {MANIFEST, *_OF_COPIES}.union(_STATE_NAMES, *(each.boot for each in _LAYOUTS))
# All that a bundle can hold, apart from what belongs to a running process.
CONTENT_PATHS = _NAMES | {f"{BIRTH}/{name}" for name in _NAMES}
# Those of a machine's own bundle that cannot be shared, since its guest will write to them.
WRITABLE_PATHS = {name for each in _LAYOUTS for name in each.writable}

# Longer than any fork, diff or boot can have a bundle that the store does not name.
_CLAIM_S = 2 * 3600
# When this process last made each bundle, or knew it to be in use.
_claimed_at: dict[Path, float] = {}


class Size(BaseModel, frozen=True):
    vcpus: int
    memory_mib: int
    disk_gib: int


class Manifest(BaseModel, frozen=True):
    """What a guest is, and what its memory was saved by. Stored, so fields can only be added."""

    format: Literal[1] = 1
    image: str
    size: Size
    backend: EngineName
    vmm_version: str
    cpu: str
    # Only for an engine that does not check these when it restores.
    cpu_features: tuple[str, ...] = ()
    host_kernel: str = ""

    def can_run_on(self, host: "Manifest") -> bool:
        """If not, its memory might load, and then meet an instruction that is not there."""
        return self.cpu == host.cpu and set(self.cpu_features) <= set(host.cpu_features)

    def is_sure_to_load_on(self, host: "Manifest") -> bool:
        is_same_kernel = self.host_kernel in ("", host.host_kernel)
        return self.can_run_on(host) and self.vmm_version == host.vmm_version and is_same_kernel

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.backend]


@dataclass(frozen=True)
class Bundle:
    path: Path

    @classmethod
    def unused(cls, parent: Path) -> "Bundle":
        """Choose a place, so that its owner knows what to remove before anything is there."""
        bundle = cls(parent / secrets.token_hex(8))
        bundle.claim()
        return bundle

    def claim(self) -> None:
        """Keep it from the reconciler for a while. Does not block."""
        _claimed_at[self.path] = time.monotonic()

    @property
    def is_claimed(self) -> bool:
        return time.monotonic() - _claimed_at.get(self.path, -_CLAIM_S) < _CLAIM_S

    @property
    def name(self) -> str:
        return self.path.name

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def manifest(self) -> Manifest:
        return Manifest.model_validate_json((self / MANIFEST).read_bytes())

    def contents(self) -> list[str]:
        """The paths of its files, and its birth's, that make a whole copy of it."""
        found = (*self.path.glob("*"), *self.birth.path.glob("*"))
        return sorted(CONTENT_PATHS & {str(path.relative_to(self.path)) for path in found})

    def create(self, manifest: Manifest) -> None:
        self.path.mkdir(mode=0o700, parents=True)
        (self / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")

    def create_like(self, other: "Bundle", manifest: Manifest) -> None:
        """Make a bundle that shares what `other` boots from, and has nothing else yet."""
        self.create(manifest)
        self.link_from(other, *manifest.capabilities.layout.boot)
        for name in _OF_COPIES:
            with suppress(FileNotFoundError):
                self.link_from(other, name)

    def take_over_from(self, old: "Bundle") -> None:
        """Keep what does not go back with a machine, since a host's files do not."""
        (self / DELIVERIES).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            self.link_from(old, DELIVERIES)

    @property
    def birth(self) -> "Bundle":
        """The saved bundle that a machine began as, which it keeps so that it can be compared."""
        return Bundle(self / BIRTH)

    def link_as(self, target: "Bundle") -> None:
        """Make the unused `target` a second name for this saved bundle. Nothing is copied."""
        target.create_like(self, self.manifest())
        target.link_from(self, *self.state_names())

    def state_names(self) -> set[str]:
        """Of its files that hold a guest's processes and disk."""
        return _STATE_NAMES.intersection(os.listdir(self.path))

    def sync(self) -> None:
        """See that a machine's bundle survives a power cut."""
        for bundle in (self.birth, self):
            sync_directory(bundle.path)

    def stored_bytes(self) -> dict[int, int]:
        """What each of those files takes, by its inode, since other bundles may have it too."""
        found = ((self / name).stat() for name in self.state_names())
        return {each.st_ino: each.st_blocks * 512 for each in found}

    def bytes_to_wake(self) -> int:
        unpacked = self.manifest().capabilities.layout.unpacked
        return sum((self / name).stat().st_size for name in unpacked)

    def link_from(self, other: "Bundle", *names: str) -> None:
        for name in names:
            os.link(other / name, self / name)

    def seal(self, *names: str) -> None:
        for name in names:
            (self / name).chmod(0o444)

    def remove(self) -> None:
        with suppress(OSError, RecursionError):
            shutil.rmtree(self.path)
        if self.path.exists():
            # The engine could write to one directory, and may have made it too deep or unreadable.
            for command in (("chmod", "-R", "u+rwx", self / SOCKETS), ("rm", "-rf", self.path)):
                subprocess.run(command, capture_output=True, timeout=_REMOVE_TIMEOUT_S, check=False)
        _claimed_at.pop(self.path, None)


def link_or_import(source: Path, target: Path, imports: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:
        # Another filesystem, or another user's file. One copy then serves the whole home.
        copy = imports / file_identity(source)
        try:
            os.link(copy, target)
        except FileNotFoundError:
            clone(source, target)
            target.chmod(0o444)
            imports.mkdir(exist_ok=True)
            partial = imports / f"{copy.name}.{secrets.token_hex(4)}"
            os.link(target, partial)
            partial.replace(copy)


def remove_unused_imports(imports: Path) -> None:
    for copy in imports.glob("*"):
        if copy.stat().st_nlink == 1:
            copy.unlink()
