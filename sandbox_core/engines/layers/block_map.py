"""Which layer holds each block of a layered file.

A map is stored as a sparse file with one byte for each block: the number of its layer, or 0 for a
block of zeros. Every byte is right by itself, so a map that is only partly written is still whole.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from sandbox_core.system.files import PAGE_BYTES, extents, write_at

BLOCK_BYTES = PAGE_BYTES
ZEROS = 0
LAYER_NUMBERS = range(1, 256)
# Only the parts of a map that have been used are kept, since most of a disk never is.
_PART_BLOCKS = PAGE_BYTES


class Run(NamedTuple):
    """Neighbouring blocks in one layer. `end` is the first block after them."""

    layer: int
    start: int
    end: int


class BlockMap:
    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        # How many blocks each layer holds.
        self.counts = Counter[int]()
        self._parts: dict[int, bytearray] = {}
        self._changed: set[int] = set()

    @classmethod
    def read(cls, descriptor: int) -> "BlockMap":
        found = cls(os.fstat(descriptor).st_size)
        for start, end in extents(descriptor):
            for index, _, _ in _split(start, end):
                part = os.pread(descriptor, _PART_BLOCKS, index * _PART_BLOCKS)
                found._parts[index] = bytearray(part.ljust(_PART_BLOCKS, b"\0"))
        for kept in found._parts.values():
            found._count(kept, +1)
        return found

    @property
    def has_changed(self) -> bool:
        return bool(self._changed)

    def runs(self, start: int, end: int) -> Iterator[Run]:
        for index, first, last in _split(start, end):
            at = index * _PART_BLOCKS
            if index not in self._parts:
                yield Run(ZEROS, at + first, at + last)
                continue
            rest = self._parts[index][first:last]
            while rest:
                layer, run_start = rest[0], at + last - len(rest)
                rest = rest.lstrip(rest[:1])
                yield Run(layer, run_start, at + last - len(rest))

    def runs_in(self, layers: Collection[int]) -> Iterator[Run]:
        for index, part in sorted(self._parts.items()):
            if any(layer in part for layer in layers):
                runs = self.runs(index * _PART_BLOCKS, (index + 1) * _PART_BLOCKS)
                yield from (run for run in runs if run.layer in layers)

    def reserve(self, descriptor: int, start: int, end: int) -> None:
        """Take room in the file that it was read from, so that `write_changes` will need none."""
        for index, _, _ in _split(start, end):
            if index not in self._parts:
                at = index * _PART_BLOCKS
                write_at(descriptor, bytes(min(_PART_BLOCKS, self.block_count - at)), at)
                self._parts[index] = bytearray(_PART_BLOCKS)

    def assign(self, run: Run) -> None:
        for index, first, last in _split(run.start, run.end):
            if index not in self._parts:
                if run.layer == ZEROS:
                    continue
                self._parts[index] = bytearray(_PART_BLOCKS)
            part, new = self._parts[index], bytes([run.layer]) * (last - first)
            if part[first:last] != new:
                self._count(part[first:last], -1)
                part[first:last] = new
                if run.layer != ZEROS:
                    self.counts[run.layer] += len(new)
                self._changed.add(index)

    def _count(self, layers: bytearray, sign: int) -> None:
        rest = layers.translate(None, b"\0")
        while rest:
            layer, before = rest[0], len(rest)
            rest = rest.translate(None, bytes([layer]))
            self.counts[layer] += sign * (before - len(rest))
            if not self.counts[layer]:
                del self.counts[layer]

    def write_changes(self, descriptor: int) -> None:
        """To the file that it was read from."""
        for index in sorted(self._changed):
            self._write_part(descriptor, index)
        self._changed.clear()

    def write_new(self, path: Path) -> None:
        with path.open("xb") as file:
            file.truncate(self.block_count)
            for index, part in self._parts.items():
                if part.count(ZEROS) < _PART_BLOCKS:
                    self._write_part(file.fileno(), index)

    def _write_part(self, descriptor: int, index: int) -> None:
        at = index * _PART_BLOCKS
        write_at(descriptor, self._parts[index][: self.block_count - at], at)


def _split(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each part that these blocks are in, with where in it they start and end."""
    while start < end:
        index, first = divmod(start, _PART_BLOCKS)
        last = min(_PART_BLOCKS, first + end - start)
        yield index, first, last
        start += last - first
