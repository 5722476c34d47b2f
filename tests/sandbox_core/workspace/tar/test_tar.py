"""Archives from a stranger, and archives of what a hostile guest says it has."""

import gzip
import io
import random
import tarfile
import tracemalloc
from contextlib import suppress
from itertools import pairwise

import anyio
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from sandbox_core.api import trees
from sandbox_core.api.base import MODEL
from sandbox_core.api.hosted import OfferDownload, OfferUpload
from sandbox_core.errors import FirecellError
from sandbox_core.workspace import streaming
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.tar import tar_in, tar_out
from sandbox_core.workspace.tar.reader import TarReader

pytestmark = pytest.mark.anyio

MIB = 2**20


def member(name, content=b"", **attributes):
    made = tarfile.TarInfo(name)
    made.size = len(content)
    for attribute, value in attributes.items():
        setattr(made, attribute, value)
    return made, io.BytesIO(content)


def archive(*members, dialect=tarfile.PAX_FORMAT):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=dialect) as tar:
        for each in members:
            tar.addfile(*each)
    return packed.getvalue()


async def chunks_of(data, size_bytes=50_000):
    for start in range(0, len(data), size_bytes):
        yield data[start : start + size_bytes]


def tree_of(guest):
    return GuestTree(guest, "local", MODEL, "m", "agent")


async def unpack(guest, data, exclude=()):
    request = OfferUpload(machine="m", destination="/guest/in", exclude=exclude)
    return await tar_in.unpack(tree_of(guest), request, chunks_of(data))


async def pack(guest, source="/guest"):
    packing = await tar_out.plan(tree_of(guest), OfferDownload(machine="m", source=source))
    data = b"".join([chunk async for chunk in packing.stream()])
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return packing.account, {
            m.name: m.linkname or (m.isfile() and tar.extractfile(m).read()) for m in tar
        }


@pytest.mark.parametrize("dialect", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
async def test_names_and_sizes_at_every_edge_arrive_exactly(guest, dialect, compress):
    sizes = (0, 1, 512, MIB - 1, MIB, MIB + 1, 2 * MIB)
    files = {f"{'é' * 90}/{size}": (b"0123456" * size)[:size] for size in sizes}
    copied = await unpack(
        guest, compress(archive(*(member(*f) for f in files.items()), dialect=dialect))
    )
    received = {}
    for part in (part for request in guest.sent("put_files") for part in request.parts):
        name = part.path.removeprefix("/guest/in/")
        assert part.offset_bytes == len(received.setdefault(name, b""))
        received[name] += part.data
        assert part.last == (len(received[name]) == len(files[name]))
    assert (received, copied.files, copied.size_bytes) == (files, len(sizes), sum(sizes))


@pytest.mark.parametrize("cuts", [[1024], [700, 701, 701, 2000], [300_000]])
@pytest.mark.parametrize("padding", [b"", bytes(300_000)], ids=["bare", "padded"])
async def test_all_members_of_a_gzip_file_are_read(guest, cuts, padding):
    files = {"a": b"first", "b": random.Random(1).randbytes(400_000), "c": b"last"}
    data = archive(*(member(*each) for each in files.items()))
    pieces = [data[start:end] for start, end in pairwise([0, *cuts, None])]
    await unpack(guest, b"".join(map(gzip.compress, pieces)) + padding)
    assert guest.received() == files


async def test_what_is_unsafe_secret_or_excluded_is_skipped_and_the_rest_arrives(guest):
    config = b'[core]\nrepositoryformatversion = 0\n[remote "a"]\nurl = https://me:hunter2@example.com/a\n'
    data = archive(
        *(member(name, b"x") for name in ("../up", "/absolute", "a/../../b", "\udcff", ".ssh/key")),
        member("key.txt", b"-----BEGIN PRIVATE KEY-----"),
        member("device", type=tarfile.CHRTYPE),
        member("hard", type=tarfile.LNKTYPE, linkname="/etc/shadow"),
        member("build/output", b"x"),
        member("link", type=tarfile.SYMTYPE, linkname="/etc"),
        member("link/through", b"x"),
        member(".git/config", config),
        member("./setuid", b"kept", mode=0o4755, mtime=-5),
    )
    copied = await unpack(guest, data, exclude=["build/"])
    assert set(guest.received()) == {".git/config", "link", "setuid"}
    assert b"hunter2" not in guest.received()[".git/config"]
    assert guest.sent("put_files")[0].parts[-1].mode == 0o755
    assert len(copied.skipped) == 11


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "ends too soon"),
        (b"not a tar" * 100, "not a tar"),
        (bytes(512) + archive(member("a")), "after its end"),
        (archive(member("a", bytes(5000)))[:2000], "ends too soon"),
        (archive(member("a", b"whole"))[:1024], "ends too soon"),
        (gzip.compress(archive(member("a")))[:-4], "ends too soon"),
        (gzip.compress(archive(member("a")))[:-8] + bytes(8), "damaged"),
        (gzip.compress(archive(member("a"))) + b"junk", "damaged"),
        (
            gzip.compress(archive(member("a"))) + gzip.compress(archive(member("b"))),
            "after its end",
        ),
        (archive(member("a" * 70_000)), "header of over"),
        (archive(member("a", pax_headers={"GNU.sparse.major": "1"})), "sparse"),
        (archive(member("x", b"1 ", type=tarfile.XHDTYPE)), "malformed"),
        (archive(*(member("x", type=tarfile.XGLTYPE) for _ in range(9))), "too many headers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_archive_is_explained(guest, data, why):
    with pytest.raises(FirecellError, match=f"invalid_argument: The upload .*{why}"):
        await unpack(guest, data)


async def test_a_large_file_that_breaks_off_is_given_up(guest):
    with pytest.raises(FirecellError, match="ends too soon"):
        await unpack(guest, archive(member("big", bytes(4 * MIB)))[: 3 * MIB])
    assert not any(part.last for request in guest.sent("put_files") for part in request.parts)
    assert [each.path for each in guest.sent("discard_upload")] == ["/guest/in/big"]


async def test_a_gzip_bomb_meets_the_limit_in_little_memory(guest, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_COPY_BYTES", 48 * MIB)
    bomb = gzip.compress(archive(member(".env", bytes(64 * MIB))), 1)
    tracemalloc.start()
    try:
        with pytest.raises(FirecellError, match="limit_reached"):
            await unpack(guest, bomb)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


SOUND = archive(member("é" * 120, b"a" * 700), member("b", type=tarfile.SYMTYPE, linkname="c"))[
    :3584
]


@seed(1)
@settings(max_examples=150, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(SOUND) - 1), st.integers(0, 255), max_size=4))
def test_damage_with_a_right_checksum_gives_members_or_a_clear_error(changes):
    data = bytearray(SOUND)
    for offset, value in changes.items():
        data[offset] = value
    for start in (0, 1024, 2560):
        checksum = tarfile.calc_chksums(data[start : start + 512])[0]
        data[start + 148 : start + 156] = b"%06o\0 " % checksum

    async def read_all():
        reader, total_bytes = TarReader(chunks_of(bytes(data), 100)), 0
        with suppress(FirecellError):
            while await reader.next_member():
                total_bytes += len(await reader.read(MIB))
        return total_bytes

    assert anyio.run(read_all) <= len(data)


async def test_an_archive_holds_nothing_that_would_escape_or_run_unasked(guest):
    safe = {"src": {"a": b"a" * (MIB + 1), "up": "../b"}, "b": b"", "deep": "src/a"}
    guest.tree = safe | {
        "abs": "/etc",
        "out": "..",
        "here": ".",
        "via": "here/b",
        "hook": ".git",
        ".git": {"config": b"x"},
        ".vscode": {"tasks.json": b"x"},
        ".env": b"x",
        "a\nb": b"x",
        "..": b"x",
        "a/b": b"x",
        "fifo": trees.Entry(name="fifo", kind="other"),
    }
    account, members = await pack(guest)
    assert members == {
        "src": False,
        "b": b"",
        "src/a": safe["src"]["a"],
        "deep": "src/a",
        "here": ".",
        "src/up": "../b",
    }
    assert list(members)[-3:] == ["deep", "here", "src/up"]
    assert (account.files, account.size_bytes, len(account.skipped)) == (5, MIB + 1, 11)
    assert (await pack(guest, "/guest/src/a"))[1] == {"a": safe["src"]["a"]}
    assert await guest.refusal(pack(guest, "/guest/.env")) == "policy_denied"


@pytest.mark.parametrize("lie", [{"data": b"short"}, {"version": "another"}, {"problem": "gone"}])
async def test_a_file_that_changes_breaks_the_stream_instead_of_the_archive(guest, lie):
    async def answer(request, honest):
        if not request.spans[0].offset_bytes:
            return honest
        return trees.Pieces(pieces=[honest.pieces[0].model_copy(update=lie)])

    guest.tree, guest.script["get_files"] = {"a": bytes(2 * MIB)}, answer
    assert await guest.refusal(pack(guest)) == "not_ready"


async def test_a_file_that_cannot_be_read_is_listed_before_the_stream(guest):
    async def answer(request, honest):
        pairs = zip(request.spans, honest.pieces, strict=True)
        denied = trees.Piece(problem="denied")
        return trees.Pieces(pieces=[denied if s.path.endswith("b") else p for s, p in pairs])

    guest.tree, guest.script["get_files"] = {"a": b"a", "b": b"b"}, answer
    account, members = await pack(guest)
    assert (members, account.skipped) == ({"a": b"a"}, ["b (unreadable)"])
