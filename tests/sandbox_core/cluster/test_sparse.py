import os
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_core.cluster.node import sparse

MIB = 2**20
WRITES = st.lists(
    st.tuples(st.integers(0, 3 * MIB), st.binary(max_size=20), st.integers(1, 9000)), max_size=6
)


def write(path, writes, size_bytes):
    with path.open("wb") as file:
        for offset, data, times in writes:
            file.seek(offset)
            file.write(data * times)
        file.truncate(size_bytes)


def rebuild(path, summary, chunks):
    with closing(sparse.Writer(path, summary)) as writer:
        for chunk in chunks:
            writer.write(chunk)
        writer.finish()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(writes=WRITES, size_bytes=st.integers(0, 4 * MIB))
def test_a_file_arrives_as_it_was_however_it_is_laid_out(tmp_path_factory, writes, size_bytes):
    holed, solid, copy = map(tmp_path_factory.mktemp("sparse").joinpath, ("holed", "solid", "copy"))
    write(holed, writes, size_bytes)
    solid.write_bytes(holed.read_bytes())
    assert sparse.summarize(solid) == sparse.summarize(holed)
    rebuild(copy, sparse.summarize(holed), sparse.chunks(solid))
    assert copy.read_bytes() == holed.read_bytes()


def test_holes_are_neither_sent_nor_written(tmp_path):
    write(tmp_path / "disk", [(50 * 2**30, b"x", 1)], 100 * 2**30)
    summary = sparse.summarize(tmp_path / "disk")
    rebuild(tmp_path / "copy", summary, sparse.chunks(tmp_path / "disk"))
    status = (tmp_path / "copy").stat()
    assert (summary.chunks_bytes < 5000, status.st_size) == (True, 100 * 2**30)
    assert status.st_blocks * 512 < MIB


@pytest.mark.parametrize(
    "damage",
    [
        lambda chunks: chunks[:-1],
        lambda chunks: chunks * 2,
        lambda chunks: chunks[::-1],
        lambda chunks: [chunks[0][:-1] + b"?", chunks[1]],
        lambda chunks: [chunks[0][:5], chunks[1]],
        lambda chunks: [b"\x7f" + chunks[0][1:], chunks[1]],
    ],
    ids=["cut", "repeated", "reordered", "changed", "half a head", "beyond the end"],
)
def test_damage_is_noticed(tmp_path, damage):
    write(tmp_path / "file", [(0, b"a", 5000), (2 * MIB, b"b", 5000)], 3 * MIB)
    summary, chunks = sparse.summarize(tmp_path / "file"), list(sparse.chunks(tmp_path / "file"))
    rebuild(tmp_path / "whole", summary, chunks)
    with pytest.raises(sparse.DamagedError):
        rebuild(tmp_path / "damaged", summary, damage(chunks))
    assert (tmp_path / "damaged").stat().st_size <= 3 * MIB


def test_a_file_that_has_changed_is_hashed_again(tmp_path):
    (path := tmp_path / "disk").write_bytes(b"before")
    before = sparse.summarize(path)
    path.write_bytes(b"after!")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))
    assert sparse.summarize(path) != before
