import errno
import os
import socket
import stat
import subprocess

import anyio
import pytest

from sandbox_core.errors import FirecellError
from sandbox_core.images import packing as product
from sandbox_core.images.packing import packing
from sandbox_core.system import jailed as jails
from sandbox_core.system.jailed import Jail, jailed
from tests.support import oci, processes

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024
ARCHIVE = oci.tar([oci.file("a", os.urandom(200_000)), oci.file("b", "b")])


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    before = set(processes.descendants())
    yield tmp_path / "out/disk"
    assert set(processes.descendants()) <= before


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree").mkdir()
    return tmp_path / "tree"


def gnu_tar(tree, *options, name="."):
    command = ["tar", "--xattrs", "--numeric-owner", *options, "-C", tree, "-cf", "-", name]
    return subprocess.check_output(command)


async def pack(disk, stream, max_bytes=64 * MIB, piece_bytes=50_000):
    async with packing(disk, max_bytes) as write:
        for start in range(0, len(stream), piece_bytes):
            await write(stream[start : start + piece_bytes])


async def refusal(disk, stream, code, **options):
    with pytest.raises(FirecellError) as caught:
        await pack(disk, stream, **options)
    assert caught.value.code == code, caught.value
    assert not os.listdir(disk.parent)
    return caught.value.message


def unsquashfs(*arguments):
    return subprocess.check_output(["unsquashfs", *arguments], text=True)


async def test_what_gnu_tar_writes_is_kept(tree, disk, tmp_path):
    (tree / "d").mkdir(0o750)
    (tree / "d/f").write_text("hello")
    os.setxattr(tree / "d/f", "user.note", b"\0\n\xff")
    (tree / "d/f").chmod(0o4755)
    (tree / "hard").hardlink_to(tree / "d/f")
    (tree / "soft").symlink_to("/d/f")
    (tree / "long").symlink_to("/" + "x" * 150)
    await pack(disk, gnu_tar(tree, "--owner=1234", "--group=3000000"))

    assert os.listdir(disk.parent) == ["disk"]
    assert (disk.stat().st_uid, disk.stat().st_mode) == (os.geteuid(), stat.S_IFREG | 0o444)
    listing = {row[5]: row[:2] for row in map(str.split, unsquashfs("-lln", disk).splitlines())}
    # sqfstar 4.5 ignores -root-uid, so the owner of this one depends on the host.
    assert listing["squashfs-root"][0] == "drwxr-xr-x"
    assert listing["squashfs-root/d"] == ["drwxr-x---", "1234/3000000"]
    assert listing["squashfs-root/d/f"] == ["-rwsr-xr-x", "1234/3000000"]
    back = tmp_path / "back"
    unsquashfs("-d", back, disk)
    assert (back / "hard").read_text() == "hello"
    assert (back / "hard").samefile(back / "d/f")
    assert os.getxattr(back / "hard", "user.note") == b"\0\n\xff"
    for name in ("soft", "long"):
        assert os.readlink(back / name) == os.readlink(tree / name)


async def test_hard_links_with_long_names(tree, disk, tmp_path):
    first, second = "a" * 150, "b" * 150
    (tree / first).write_text("hello")
    (tree / second).hardlink_to(tree / first)
    await pack(disk, gnu_tar(tree))
    unsquashfs("-d", tmp_path / "back", disk)
    assert (tmp_path / "back" / first).samefile(tmp_path / "back" / second)


@pytest.mark.parametrize("piece_bytes", [7, 512, MIB])
async def test_long_symlink_targets(tree, disk, tmp_path, piece_bytes):
    targets = ["../../" + "x/" * 253, "/" + "y/" * 255, "./" + "é=\n" * 40, "../é"]
    for index, target in enumerate(targets):
        os.symlink(target, tree / str(index))
    inner = oci.tar([oci.symlink("inner", targets[0])])
    (tree / "inner.tar").write_bytes(inner)
    await pack(disk, gnu_tar(tree), piece_bytes=piece_bytes)
    unsquashfs("-d", tmp_path / "back", disk)
    assert [os.readlink(tmp_path / f"back/{index}") for index in range(len(targets))] == targets
    assert (tmp_path / "back/inner.tar").read_bytes() == inner


async def test_padding_after_the_end_is_taken(disk):
    await pack(disk, ARCHIVE + bytes(8 * MIB))
    assert "squashfs-root/b" in unsquashfs("-l", disk)


@pytest.mark.parametrize(
    "stream",
    [b"", ARCHIVE[:100_000], ARCHIVE[: 512 + 391 * 512], b"junk" * MIB],
    ids=["empty", "cut in a member", "cut between members", "junk"],
)
async def test_bad_stream(disk, stream):
    await refusal(disk, stream, "invalid_argument")


async def test_a_lost_hard_link_is_an_error(disk):
    stream = oci.tar([oci.file("a"), oci.hard_link("b\x1b[2J", "gone")])
    assert "\x1b" not in await refusal(disk, stream, "invalid_argument")


async def test_too_much_in(disk):
    await refusal(disk, ARCHIVE, "limit_reached", max_bytes=len(ARCHIVE) - 1)


def sparse_tar(tree, size_bytes):
    with (tree / "sparse").open("wb") as file:
        file.truncate(size_bytes)
    # sqfstar 4.5 refuses a sparse member whose name starts with "./".
    return gnu_tar(tree, "--sparse", name="sparse")


async def test_too_much_out(tree, disk):
    stream = sparse_tar(tree, 256 * MIB)
    await refusal(disk, stream, "limit_reached", max_bytes=len(stream))


async def test_stall(tree, disk, monkeypatch):
    monkeypatch.setattr(product, "STALL_TIMEOUT_S", 0.2)
    stream = sparse_tar(tree, MIB * MIB) + bytes(MIB)
    assert "stalled" in await refusal(disk, stream, "limit_reached")


async def test_full_disk(disk, monkeypatch):
    def no_room(path, size_bytes):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(jails, "require_room", no_room)
    assert "No space left" in await refusal(disk, ARCHIVE, "not_ready")


async def test_an_error_of_the_caller_passes_through(disk):
    with pytest.raises(LookupError):  # noqa: PT012
        async with packing(disk, MIB) as write:
            await write(ARCHIVE)
            raise LookupError
    assert not os.listdir(disk.parent)


@pytest.mark.parametrize("sent_bytes", [0, 1000, len(ARCHIVE)])
async def test_cancellation(disk, sent_bytes):
    with anyio.CancelScope() as scope:
        async with packing(disk, MIB) as write:
            await write(ARCHIVE[:sent_bytes])
            scope.cancel()
    assert not os.listdir(disk.parent)


async def test_the_jail_has_no_host_files_and_no_network():
    async def run(*command, network=False):
        with anyio.fail_after(30):
            async with jailed(Jail(MIB, network=network), command) as program:
                return await program.wait(), set(program.lines)

    assert (await run("ls", "/"))[1] <= {"bin", "dev", "lib", "lib64", "program", "usr"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = ("bash", "-c", f": >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}")
        assert (await run(*connect))[0] != 0
        assert (await run(*connect, network=True))[0] == 0
