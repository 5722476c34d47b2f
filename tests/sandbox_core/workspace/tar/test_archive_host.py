"""Copies with a server, whose archive may lie."""

import io
import tarfile
from contextlib import asynccontextmanager

import pytest

from sandbox_core.api.copies import CopyIn, CopyOut
from sandbox_core.api.hosted import DownloadOffer
from sandbox_core.client import remote_copies
from sandbox_core.errors import FirecellError

pytestmark = pytest.mark.anyio


class Server:
    def __init__(self, archive):
        self.archive = archive

    async def call(self, request):
        lists = {"skipped": [], "deleted": [], "conflicts": [], "sanitized": {}}
        return DownloadOffer(files=0, size_bytes=0, transfer_url="", expires_at=0, **lists)

    @asynccontextmanager
    async def download(self, transfer_url):
        async def chunks():
            yield self.archive

        yield chunks()


def archive_of(members):
    """Bytes make a file, and a type with a name makes a link."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size, member.mode = len(content), 0o4777
                tar.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                tar.addfile(member)
    return archive.getvalue()


async def unpack(archive, destination):
    request = CopyOut(machine="m", source="app", destination=str(destination), overwrite=True)
    return await remote_copies.copy(Server(archive), request)


async def test_only_harmless_members_are_written_and_only_inside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("mine")
    (top := tmp_path / "top").mkdir()
    (top / "own-link").symlink_to(outside)
    members = {
        "deep/good": b"fine",
        "../outside/kept": b"theirs",
        "own-link/kept": b"theirs",
        "up": (tarfile.SYMTYPE, "../outside"),
        "up/kept": b"theirs",
        "hard": (tarfile.LNKTYPE, str(outside / "kept")),
        "pipe": (tarfile.FIFOTYPE, ""),
        ".git/hooks/pre-commit": b"theirs",
    }
    assert (await unpack(archive_of(members), top)).written == ["deep/good"]
    assert {each.name for each in top.iterdir()} == {"deep", "own-link"}
    assert not (top / "deep/good").stat().st_mode & 0o4002
    assert [each.read_text() for each in outside.iterdir()] == ["mine"]


@pytest.mark.parametrize("archive", [b"not a tar", archive_of({"a": bytes(5000)})[:2000]])
async def test_a_damaged_archive_writes_nothing(tmp_path, archive):
    with pytest.raises(FirecellError, match="damaged"):
        await unpack(archive, tmp_path / "top")
    assert not (tmp_path / "top").exists()


async def test_a_file_is_not_sent_to_a_path_that_only_a_directory_can_have(tmp_path):
    (tmp_path / "file").touch()
    request = CopyIn(machine="m", source=str(tmp_path / "file"), destination=".")
    with pytest.raises(FirecellError, match="end it with the new name"):
        await remote_copies.copy(Server(b""), request)
