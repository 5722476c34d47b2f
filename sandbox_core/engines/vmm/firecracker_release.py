"""Fetching the one Firecracker release that firecell pins.

Upstream signs nothing, so trust rests on the hashes below, and on nothing about the connection.
No byte of a download is parsed or written to disk before its hash has matched.
"""

import hashlib
import io
import tarfile
import zlib
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx2
from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import not_ready
from sandbox_core.images.cache import Cache, entry_name
from sandbox_core.system import architecture

VERSION = "1.18.0"

MAX_ARCHIVE_BYTES = 32 * 1024 * 1024  # The pinned archive is under 8 MB.
_MAX_REDIRECTS = 5
DOWNLOAD_TIMEOUT_S = 600
SILENCE_TIMEOUT_S = 30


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


class _FetchError(Exception):
    """Why a release could not be had. `fetch_release` adds the remedy."""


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
        archive = await _download(release.url)
        await to_thread.run_sync(_unpack, archive, release, Binaries.in_directory(directory))

    try:
        return Binaries.in_directory(await cache.ensure(_entry_name(release), build, progress))
    except _FetchError as error:
        raise not_ready(
            f"Could not get Firecracker {release.version} from {release.url}: {error}. Check the "
            "network (HTTPS_PROXY and SSL_CERT_FILE are honoured) and run `firecell setup` "
            "again. Or obtain `firecracker` and `jailer` another way, and name their directory "
            "as `firecracker_directory` in config.toml."
        ) from error


def _make_client() -> httpx2.AsyncClient:
    """Blocks, on reading the CA certificates."""
    try:
        return httpx2.AsyncClient(
            # The body is read undecoded, so that it cannot inflate past the size limit.
            headers={"Accept-Encoding": "identity"},
            timeout=SILENCE_TIMEOUT_S,
        )
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        # Only the error's type: its text can quote a proxy's URL, password included.
        raise _FetchError(
            f"the proxy or CA variables of this host cannot be used ({type(error).__name__})"
        ) from None


async def _download(url: str) -> bytes:
    try:
        async with await to_thread.run_sync(_make_client) as client:
            with anyio.fail_after(DOWNLOAD_TIMEOUT_S):
                return await _follow_redirects(client, client.build_request("GET", url))
    except TimeoutError as error:
        raise _FetchError(f"the download took over {DOWNLOAD_TIMEOUT_S} s") from error
    except httpx2.TimeoutException as error:
        raise _FetchError(f"the server was silent for {SILENCE_TIMEOUT_S} s") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise _FetchError(f"the download failed ({str(error) or type(error).__name__})") from error


async def _follow_redirects(client: httpx2.AsyncClient, request: httpx2.Request) -> bytes:
    # The client could follow them itself, but it would read each one's body, without a limit.
    for _ in range(_MAX_REDIRECTS + 1):
        async with aclosing(await client.send(request, stream=True)) as response:
            if response.next_request is None:
                return await _read_archive(response)
            request = response.next_request
    raise _FetchError(f"the server redirected more than {_MAX_REDIRECTS} times")


async def _read_archive(response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise _FetchError(f"the server answered HTTP {response.status_code}")
    archive = bytearray()
    async with aclosing(response.aiter_raw()) as chunks:
        async for chunk in chunks:
            archive += chunk
            if len(archive) > MAX_ARCHIVE_BYTES:
                raise _FetchError(f"the download is larger than {MAX_ARCHIVE_BYTES} bytes")
    return bytes(archive)


def _unpack(archive: bytes, release: Release, target: Binaries) -> None:
    _verify("the download", archive, release.archive_sha256)
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
            firecracker = _read_member(tar, "firecracker", release.version)
            jailer = _read_member(tar, "jailer", release.version)
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        raise _FetchError(f"the archive cannot be read ({error})") from error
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
    raise _FetchError(f"the archive has no regular file {name}")


def _verify(what: str, content: bytes, expected_sha256: str) -> None:
    actual = hashlib.sha256(content).hexdigest()
    if actual != expected_sha256:
        raise _FetchError(
            f"{what} has SHA-256 {actual}, not the pinned {expected_sha256}, and was discarded"
        )
