"""A layered file that can be written to and saved. Everything here blocks.

Writes go to its *top* layer, which no other bundle has. A save links every layer into another
directory and starts a new top, so it copies nothing. A layer with a second link is never changed.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from sandbox_core.engines.layers import forms
from sandbox_core.engines.layers.block_map import BLOCK_BYTES, LAYER_NUMBERS, ZEROS, BlockMap, Run
from sandbox_core.system.files import extents, opened, punch_hole, require_room, sync_path, write_at

_MIB = 1024 * 1024
# This many layers of a like size become one. So there are never more than about 90, and a block
# is copied once for each 16-fold growth of the data around it.
_MERGED_AT_ONCE = 16
_SMALLEST_CLASS_BYTES = 4 * _MIB
_TOO_MANY_LAYERS = 100
# A layer is given up once the file uses less than half of it, unless the waste is below this.
_TOLERATED_WASTE_BYTES = 8 * _MIB
_MERGE_STEP_BYTES = 4 * _MIB
# Few, since the guest may be paused.
_STEPS_IN_A_SAVE = 2
_ZERO_BLOCK = bytes(BLOCK_BYTES)


class LostWritesError(Exception):
    """A sync has failed. A later one could succeed without them, so none may be tried."""


class LayeredFile:
    """Its owner must `close` it. With `durable`, a power cut takes nothing that was flushed."""

    def __init__(self, path: Path, *, durable: bool) -> None:
        self._path = path
        self._durable = durable
        self._layers: dict[int, int] = {}
        self._merging: set[int] = set()
        # How many blocks each layer held when its others were last freed.
        self._freed_at: dict[int, int] = {}
        self._map_file = os.open(forms.map_of(path), os.O_RDWR)
        try:
            self._map = BlockMap.read(self._map_file)
            for number in {*self._map.counts, *forms.layers_of(path)}:
                self._layers[number] = os.open(forms.layer_of(path, number), os.O_RDONLY)
            self.size_bytes = self._map.block_count * BLOCK_BYTES
            self._unsynced = set(self._layers)
            self._start_top()
            if (
                len(self._layers) > _TOO_MANY_LAYERS
            ):  # Each boot adds one, with no save to merge it.
                self.merge()
                self.flush()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for descriptor in (self._map_file, *self._layers.values()):
            os.close(descriptor)

    def _start_top(self) -> None:
        number = next((each for each in LAYER_NUMBERS if each not in self._layers), None)
        if number is None:  # Only a full disk keeps layers from being merged.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        self._layers[number] = os.open(forms.layer_of(self._path, number), flags, 0o600)
        os.ftruncate(self._layers[number], self.size_bytes)
        self._top, self._top_is_new = number, True

    def read(self, offset: int, length: int) -> bytes:
        end, parts = min(offset + length, self.size_bytes), []
        for run in self._map.runs(offset // BLOCK_BYTES, -(-end // BLOCK_BYTES)):
            start = max(offset, run.start * BLOCK_BYTES)
            wanted = min(end, run.end * BLOCK_BYTES) - start
            layer = self._layers.get(run.layer)
            parts.append(bytes(wanted) if layer is None else os.pread(layer, wanted, start))
            if len(parts[-1]) != wanted:
                raise OSError(errno.EIO, "a layer is shorter than its file")
        return b"".join(parts)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        end = offset + len(data)
        if end > self.size_bytes:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        before, after = offset % BLOCK_BYTES, -end % BLOCK_BYTES
        if before or after:
            data = b"".join((self.read(offset - before, before), data, self.read(end, after)))
            offset, end = offset - before, end + after
        run = Run(self._top, offset // BLOCK_BYTES, end // BLOCK_BYTES)
        # QEMU tries a write again once there is room, but never a flush.
        self._map.reserve(self._map_file, run.start, run.end)
        self._unsynced.add(self._top)
        write_at(self._layers[self._top], data, offset)
        self._map.assign(run)

    def discard(self, offset: int, length: int) -> None:
        """Make these bytes zeros, which take no room."""
        end = min(offset + length, self.size_bytes)
        first, last = -(-offset // BLOCK_BYTES), end // BLOCK_BYTES
        if first < last:
            with suppress(OSError):  # Then they only keep their room.
                size_bytes = (last - first) * BLOCK_BYTES
                punch_hole(self._layers[self._top], first * BLOCK_BYTES, size_bytes)
            self._map.assign(Run(ZEROS, first, last))
        head_end = min(end, first * BLOCK_BYTES)
        for start, stop in ((offset, head_end), (max(head_end, last * BLOCK_BYTES), end)):
            if start < stop:
                self.write(start, bytes(stop - start))

    def update(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Take whole blocks at their offsets, and store only those that differ from what it has."""
        for offset, data in pieces:
            old = self.read(offset, len(data))
            if old != data:
                for is_zeros, start, end in _differences(old, data):
                    if is_zeros:
                        self.discard(offset + start, end - start)
                    else:
                        self.write(offset + start, data[start:end])

    def flush(self) -> None:
        """The stored map names a block only once that is on disk, and a layer goes only after."""
        for number in sorted(self._unsynced):
            self._sync(self._layers[number])
        self._unsynced.clear()
        if self._map.has_changed:
            if self._durable and self._top_is_new:
                sync_path(self._path.parent)
                self._top_is_new = False
            self._map.write_changes(self._map_file)
            self._sync(self._map_file)
        for number in self._unused_layers():
            forms.layer_of(self._path, number).unlink()
            os.close(self._layers.pop(number))
            self._freed_at.pop(number, None)
            self._merging.discard(number)

    def _sync(self, descriptor: int) -> None:
        try:
            if self._durable:
                os.fdatasync(descriptor)
        except OSError as error:
            raise LostWritesError(f"{self._path.name} could not be synced: {error}") from error

    def free_unused(self) -> None:
        """Give back the room of the blocks that it has replaced, in layers that it alone has."""
        wasteful = {
            number: count
            for number, count in self._lower_layers().items()
            if self._freed_at.get(number) != count and os.fstat(self._layers[number]).st_nlink == 1
        }
        if wasteful or self._unused_layers():
            self.flush()
        for number, count in wasteful.items():
            self._freed_at[number] = count
            os.fchmod(self._layers[number], 0o600)
            with opened(forms.layer_of(self._path, number), os.O_RDWR) as layer, suppress(OSError):
                for start, end in list(extents(layer)):
                    runs = self._map.runs(start // BLOCK_BYTES, end // BLOCK_BYTES)
                    for run in runs:
                        if run.layer != number:
                            size_bytes = (run.end - run.start) * BLOCK_BYTES
                            punch_hole(layer, run.start * BLOCK_BYTES, size_bytes)

    def _unused_layers(self) -> set[int]:
        return self._layers.keys() - self._map.counts.keys() - {self._top}

    def _lower_layers(self) -> dict[int, int]:
        return {number: count for number, count in self._map.counts.items() if number != self._top}

    def merge_step(self) -> bool:
        """Copy to the top a little of the layers that it is better without. True if there is more.

        Those are the ones that would keep room for deleted data, and those that have grown many.
        """
        self._merging = (self._merging & self._lower_layers().keys()) or self._worth_merging()
        left_bytes = _MERGE_STEP_BYTES
        for run in self._map.runs_in(self._merging):
            if left_bytes == 0:
                return True
            offset = run.start * BLOCK_BYTES
            size_bytes = min(left_bytes, (run.end - run.start) * BLOCK_BYTES)
            self.write(offset, self.read(offset, size_bytes))
            left_bytes -= size_bytes
        return bool(self._merging)

    def _worth_merging(self) -> set[int]:
        groups, by_class = list[set[int]](), defaultdict[int, set[int]](set)
        for number, count in self._lower_layers().items():
            used_bytes = count * BLOCK_BYTES
            waste_bytes = os.fstat(self._layers[number]).st_blocks * 512 - used_bytes
            if waste_bytes > max(used_bytes, _TOLERATED_WASTE_BYTES):
                groups.append({number})
            by_class[_size_class(used_bytes)].add(number)
        groups += [each for each in by_class.values() if len(each) >= _MERGED_AT_ONCE]
        for group in sorted(groups, key=self._used_bytes):
            with suppress(OSError):
                require_room(self._map_file, self._used_bytes(group))
                return group
        return set()

    def _used_bytes(self, layers: set[int]) -> int:
        return sum(self._map.counts[number] for number in layers) * BLOCK_BYTES

    def begin_merge(self) -> None:
        """What can be freed need not be copied. But that takes a sync, and somebody is waiting."""
        if self._worth_merging() or len(self._unused_layers()) >= _MERGED_AT_ONCE:
            self.free_unused()

    def merge(self) -> None:
        self.begin_merge()
        while self.merge_step():
            pass

    def save_to(self, directory: Path) -> None:
        """Give `directory` this file as it is now. Nothing there is synced."""
        for _ in range(_STEPS_IN_A_SAVE):  # For what the last writes have left of a layer.
            if not self.merge_step():
                break
        if self._top in self._map.counts:
            self._start_top()
        target = directory / self._path.name
        for number in self._map.counts:
            os.link(forms.layer_of(self._path, number), forms.layer_of(target, number))
        self._map.write_new(forms.map_of(target))


def _size_class(size_bytes: int) -> int:
    size_class, most_bytes = 0, _SMALLEST_CLASS_BYTES
    while size_bytes >= most_bytes:
        size_class, most_bytes = size_class + 1, most_bytes * _MERGED_AT_ONCE
    return size_class


def _differences(old: bytes, new: bytes) -> Iterator[tuple[bool, int, int]]:
    """Each stretch of blocks that differ: whether it is now zeros, and where it starts and ends."""

    def compare(at: int) -> bool | None:
        block = new[at : at + BLOCK_BYTES]
        return None if old.startswith(block, at) else block == _ZERO_BLOCK

    for is_zeros, group in groupby(range(0, len(new), BLOCK_BYTES), compare):
        if is_zeros is not None:
            offsets = list(group)
            yield is_zeros, offsets[0], offsets[-1] + BLOCK_BYTES
