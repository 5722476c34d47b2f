import pytest

from sandbox_core.system.files import clone, copy_range, create_sparse, extents

MIB = 1024 * 1024


def write_at(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def extents_of(path):
    with path.open("rb") as file:
        return list(extents(file.fileno()))


@pytest.fixture
def source(tmp_path):
    """16 MiB, with holes at both ends and in the middle."""
    path = tmp_path / "source"
    create_sparse(path, 16 * MIB)
    write_at(path, 2 * MIB, b"a" * MIB)
    write_at(path, 8 * MIB, b"b" * MIB)
    return path


def test_extents_are_the_written_parts(source):
    assert extents_of(source) == [(2 * MIB, 3 * MIB), (8 * MIB, 9 * MIB)]


def test_a_clone_keeps_bytes_and_holes(source, tmp_path):
    target = tmp_path / "target"
    clone(source, target)
    assert extents_of(target) == [(2 * MIB, 3 * MIB), (8 * MIB, 9 * MIB)]
    assert target.stat().st_blocks * 512 < 3 * MIB
    assert target.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("size_bytes", [0, MIB + 1])
def test_a_clone_of_an_unwritten_file_keeps_its_size(tmp_path, size_bytes):
    create_sparse(tmp_path / "source", size_bytes)
    clone(tmp_path / "source", tmp_path / "target")
    assert extents_of(tmp_path / "target") == []
    assert (tmp_path / "target").stat().st_size == size_bytes


def test_a_clone_is_independent(source, tmp_path):
    target = tmp_path / "target"
    clone(source, target)
    write_at(source, 2 * MIB, b"S")
    write_at(target, 2 * MIB + 1, b"T")
    assert source.read_bytes()[2 * MIB : 2 * MIB + 3] == b"Saa"
    assert target.read_bytes()[2 * MIB : 2 * MIB + 3] == b"aTa"


def test_a_clone_never_overwrites(source, tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"precious")
    with pytest.raises(FileExistsError):
        clone(source, target)
    assert target.read_bytes() == b"precious"
    target.unlink()
    clone(source, target)
    assert target.stat().st_size == 16 * MIB


def test_copying_extents_leaves_what_lies_under_holes(source, tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"x" * 10 * MIB)
    with source.open("rb") as reader, target.open("r+b") as writer:
        for start, end in extents(reader.fileno()):
            copy_range(reader.fileno(), writer.fileno(), start, end)
    assert target.read_bytes() == b"".join(bytes([letter]) * MIB for letter in b"xxaxxxxxbx")
