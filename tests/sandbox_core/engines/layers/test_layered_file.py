import errno
import itertools
import os
import random
import shutil
from contextlib import ExitStack, closing

import pytest

from sandbox_core.engines.layers import forms
from sandbox_core.engines.layers.block_map import BLOCK_BYTES
from sandbox_core.engines.layers.layered_file import LayeredFile, LostWritesError
from sandbox_core.system.files import create_sparse
from tests.support.engines import read_saved, stored_mib

MIB = 2**20
# Across three parts of a map.
SIZE_BYTES = 33 * MIB


class Files:
    """Each in a directory of its own, as in a bundle."""

    def __init__(self, directory, stack):
        self.directory = directory
        self.stack = stack
        self._numbers = itertools.count()

    def unused(self):
        path = self.directory / str(next(self._numbers)) / "disk"
        path.parent.mkdir()
        return path

    def start(self, source=None, size_bytes=SIZE_BYTES):
        path = self.unused()
        if source is None:
            create_sparse(path, size_bytes)
            forms.make_layered(path)
        else:
            forms.link_as_layered(source, path)
        return self.stack.enter_context(closing(LayeredFile(path, durable=True))), path

    def save(self, file):
        path = self.unused()
        file.merge()
        file.save_to(path.parent)
        return path


@pytest.fixture
def files(tmp_path):
    with ExitStack() as stack:
        yield Files(tmp_path, stack)


def change_at_random(chance, file, model):
    """Near the places where a map's parts and the file end."""
    offset = max(0, chance.choice((0, 16, 32, 33)) * MIB + chance.randrange(-80_000, 40_000))
    offset = min(offset, SIZE_BYTES - 1)
    length = min(chance.randrange(1, 60_000), SIZE_BYTES - offset)
    match chance.choice(("write", "write", "discard", "update")):
        case "write":
            data = chance.randbytes(length)
            file.write(offset, data)
        case "discard":
            data = bytes(length)
            file.discard(offset, length)
        case "update":
            offset -= offset % BLOCK_BYTES
            kinds = (chance.randbytes, bytes, lambda _: model[at : at + BLOCK_BYTES])
            data = b""
            for at in range(offset, offset + length, BLOCK_BYTES):  # noqa: B007
                data += chance.choice(kinds)(BLOCK_BYTES)
            file.update([(offset, data)])
    model[offset : offset + len(data)] = data
    start = max(0, offset - chance.randrange(9000))
    assert file.read(start, 80_000) == model[start : start + 80_000]


def test_every_state_stays_right_through_random_saves_forks_and_deletions(files):
    chance, saved = random.Random(os.environ.get("FIRECELL_TEST_SEED", "9")), {}
    running = [(files.start()[0], bytearray(SIZE_BYTES))]
    for _ in range(400):
        file, model = running[0] if chance.random() < 0.7 else chance.choice(running)
        change_at_random(chance, file, model)
        luck = chance.random()
        if luck < 0.15:
            saved[files.save(file)] = hash(bytes(model))
        elif luck < 0.16 and saved:
            source = chance.choice(sorted(saved))
            running.append((files.start(source)[0], bytearray(read_saved(source))))
        elif luck < 0.28 and saved:
            gone = chance.choice(sorted(saved))
            assert hash(read_saved(gone)) == saved.pop(gone)
            shutil.rmtree(gone.parent)
        elif luck < 0.4:
            file.free_unused()
    assert all(hash(read_saved(path)) == expected for path, expected in saved.items())
    assert all(file.read(0, SIZE_BYTES) == model for file, model in running)


def test_a_save_stores_only_what_has_changed(files):
    file, _ = files.start()
    data = os.urandom(20 * MIB)
    file.write(0, data)
    files.save(file)
    before_mib = stored_mib(files.directory)
    file.update([(0, data[: 10 * MIB] + os.urandom(MIB) + bytes(MIB) + data[12 * MIB :])])
    files.start(files.save(file))
    assert 1 <= stored_mib(files.directory) - before_mib < 1.1


def test_a_long_chain_keeps_few_layers_and_copies_little(files):
    file, path = files.start()
    blocks = [os.urandom(BLOCK_BYTES) for _ in range(600)]
    for number, block in enumerate(blocks):
        file.write(number * 2 * BLOCK_BYTES, block)
        saved = files.save(file)
        assert len(forms.layers_of(saved)) <= 16
        assert len(forms.layers_of(path)) <= 48
    assert read_saved(saved).startswith(bytes(BLOCK_BYTES).join(blocks))


def test_a_disk_opens_after_any_number_of_boots(files):
    file, path = files.start()
    for boot in range(300):
        file.write(boot * BLOCK_BYTES, b"%d" % boot)
        file.flush()
        files.stack.close()
        old, (file, path) = path, files.start(path)
        shutil.rmtree(old.parent)
    assert all(file.read(n * BLOCK_BYTES, 4).rstrip(b"\0") == b"%d" % n for n in range(300))


def test_a_flush_needs_no_more_room_than_its_writes_took(files):
    file, path = files.start()
    file.write(17 * MIB, b"data")
    before_mib = stored_mib(path.parent)
    file.flush()
    assert stored_mib(path.parent) == before_mib
    assert read_saved(path)[17 * MIB :].startswith(b"data")


def test_deleted_data_is_freed_once_no_state_has_it(files):
    file, _ = files.start()
    file.write(0, kept := os.urandom(30 * MIB))
    saved = files.save(file)
    file.discard(20 * MIB, 10 * MIB)
    file.free_unused()
    assert read_saved(saved).startswith(kept)
    shutil.rmtree(saved.parent)
    file.free_unused()
    assert 20 <= stored_mib(files.directory) < 20.1
    assert file.read(0, 30 * MIB) == kept[: 20 * MIB] + bytes(10 * MIB)


def test_a_later_state_does_not_keep_the_room_of_what_was_deleted_before_it(files):
    file, _ = files.start()
    file.write(0, kept := os.urandom(30 * MIB))
    first = files.save(file)
    file.discard(6 * MIB, 24 * MIB)
    second = files.save(file)
    shutil.rmtree(first.parent)
    file.free_unused()
    assert 6 <= stored_mib(files.directory) < 6.1
    assert read_saved(second) == kept[: 6 * MIB].ljust(SIZE_BYTES, b"\0")


def test_a_power_cut_at_any_point_keeps_all_that_was_flushed(files, monkeypatch):
    """At worst, each write to the map is on disk at once, and no other is until it is synced."""
    file, path = files.start(size_bytes=40 * BLOCK_BYTES)
    chance, on_disk, looks = random.Random(0), {}, []
    allowed = [{bytes(BLOCK_BYTES)} for _ in range(40)]

    def look():
        for block, number in enumerate(forms.map_of(path).read_bytes()):
            layer = on_disk.get(forms.layer_of(path, number).stat().st_ino, b"") if number else b""
            found = layer[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
            assert found.ljust(BLOCK_BYTES, b"\0") in allowed[block]
        looks.append(True)

    def sync(descriptor):
        look()
        on_disk[os.fstat(descriptor).st_ino] = os.pread(descriptor, file.size_bytes, 0)

    monkeypatch.setattr(os, "fdatasync", sync)
    for _ in range(500):
        block, data = chance.randrange(40), chance.randbytes(BLOCK_BYTES)
        allowed[block].add(data)
        file.write(block * BLOCK_BYTES, data)
        luck = chance.random()
        if luck < 0.3:
            shutil.rmtree(files.save(file).parent)
        elif luck < 0.35:
            file.free_unused()
        elif luck < 0.4:
            file.flush()
            allowed = [{file.read(each * BLOCK_BYTES, BLOCK_BYTES)} for each in range(40)]
        look()
    assert len(looks) > 550


def test_a_failed_sync_is_not_an_error_to_carry_on_from(files, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    file, _ = files.start()
    file.write(0, b"data")
    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(LostWritesError):
        file.flush()


def test_nothing_is_written_past_the_end(files):
    file, _ = files.start()
    file.write(SIZE_BYTES - 3, b"end")
    with pytest.raises(OSError, match="too large"):
        file.write(SIZE_BYTES - 3, b"more")
    assert (file.read(SIZE_BYTES - 3, 100), file.read(SIZE_BYTES + 1, 100)) == (b"end", b"")


def test_a_plain_file_becomes_a_layer_and_is_not_changed(files):
    plain = files.unused()
    create_sparse(plain, SIZE_BYTES)
    with plain.open("r+b") as written:
        os.pwrite(written.fileno(), b"early" * 2000, 17 * MIB - 7)
    before = plain.read_bytes()
    file, _ = files.start(plain)
    assert file.read(0, SIZE_BYTES) == before
    file.discard(0, SIZE_BYTES - BLOCK_BYTES)
    file.free_unused()
    assert plain.read_bytes() == before


def test_a_missing_layer_is_an_error_and_not_zeros(files):
    file, _ = files.start()
    file.write(0, b"data")
    saved = files.save(file)
    (layer,) = forms.layers_of(saved).values()
    layer.unlink()
    with pytest.raises(FileNotFoundError):
        files.start(saved)
