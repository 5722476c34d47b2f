"""Fetching the one Firecracker release that firecell pins.

Upstream signs nothing, so trust rests on the hashes below, and on nothing about the connection.
No byte of a download is parsed or written to disk before its hash has matched.
"""

import hashlib
import io
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import not_ready
from sandbox_core.images.cache import Cache, entry_name
from sandbox_core.system import architecture
from sandbox_core.system.downloads import DownloadError, download

VERSION = "1.18.0"

MAX_ARCHIVE_BYTES = 32 * 1024 * 1024  # The pinned archive is under 8 MB.
DOWNLOAD_TIMEOUT_S = 600


@dataclass(frozen=True)
class Release:
    version: str
    url: str
    archive_sha256: str
    firecracker_sha256: str
    """Checked as well as the archive's hash, which alone covers the jailer."""


PINNED = Release(
    version=VERSION,
    url="https://github.com/firecracker-microvm/firecracker/releases/download/"
    f"v{VERSION}/firecracker-v{VERSION}-{architecture.MACHINE}.tgz",
    archive_sha256="1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd",
    firecracker_sha256="b33f46cd6d88834cf6a4f8d184f08f219809c636236bffd286d233a60602a2ba",
)


class Binaries(NamedTuple):
    firecracker: Path
    jailer: Path

    @classmethod
    def in_directory(cls, path: Path) -> "Binaries":
        """Where the two would be in `path`. Whether they are there is not checked."""
        return cls(path / "firecracker", path / "jailer")


def _entry_name(release: Release) -> str:
    hashes = release.archive_sha256, release.firecracker_sha256
    return entry_name(f"firecracker-{release.version}", *hashes)


def find_release(cache: Cache, release: Release = PINNED) -> Binaries | None:
    entry = cache.find(_entry_name(release))
    return Binaries.in_directory(entry) if entry else None


async def fetch_release(cache: Cache, progress: Progress, release: Release = PINNED) -> Binaries:
    """Return the release's binaries, downloading them unless they are in the cache.

    Raises `not_ready`, and leaves no entry, if they cannot be had or are not the pinned ones.
    """

    async def build(directory: Path) -> None:
        await progress(f"Downloading Firecracker {release.version}")
        archive = await download(release.url, MAX_ARCHIVE_BYTES, DOWNLOAD_TIMEOUT_S)
        await to_thread.run_sync(_unpack, archive, release, Binaries.in_directory(directory))

    try:
        return Binaries.in_directory(await cache.ensure(_entry_name(release), build, progress))
    except DownloadError as error:
        raise not_ready(
            f"Could not get Firecracker {release.version} from {release.url}: {error}. Check the "
            "network (HTTPS_PROXY and SSL_CERT_FILE are honoured) and run `firecell setup` "
            "again. Or obtain `firecracker` and `jailer` another way, and name their directory "
            "as `firecracker_directory` in config.toml."
        ) from error


def _unpack(archive: bytes, release: Release, target: Binaries) -> None:
    _verify("the download", archive, release.archive_sha256)
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
            firecracker = _read_member(tar, "firecracker", release.version)
            jailer = _read_member(tar, "jailer", release.version)
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        raise DownloadError(f"the archive cannot be read ({error})") from error
    _verify("its firecracker", firecracker, release.firecracker_sha256)
    # Names and modes are ours. The archive supplies only contents.
    for path, content in zip(target, (firecracker, jailer), strict=True):
        path.write_bytes(content)
        path.chmod(0o755)


def _read_member(tar: tarfile.TarFile, program: str, version: str) -> bytes:
    suffix = f"v{version}-{architecture.MACHINE}"
    name = f"release-{suffix}/{program}-{suffix}"
    for member in tar:
        if member.name == name and member.isreg() and (file := tar.extractfile(member)):
            return file.read()
    raise DownloadError(f"the archive has no regular file {name}")


def _verify(what: str, content: bytes, expected_sha256: str) -> None:
    actual = hashlib.sha256(content).hexdigest()
    if actual != expected_sha256:
        raise DownloadError(
            f"{what} has SHA-256 {actual}, not the pinned {expected_sha256}, and was discarded"
        )
