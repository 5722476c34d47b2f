"""Fetching gVisor's latest release, as https://gvisor.dev/docs/user_guide/install/ describes.

The archive's SHA-512 comes from the same server. So it shows that the download is whole, and
trust rests on TLS. No byte of the archive is parsed or written to disk before it has matched.
"""

import hashlib
import io
import re
import shutil
import tarfile
from pathlib import Path

from anyio import from_thread, to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import not_ready
from sandbox_core.system import architecture
from sandbox_core.system.downloads import DownloadError, download

URL = (
    "https://storage.googleapis.com/gvisor/releases/release/latest/"
    f"{architecture.MACHINE}/gvisor.tar.bz2"
)

# All that a host waits if its firewall drops the packets.
SUM_TIMEOUT_S = 10
_MAX_SUM_BYTES = 1024
_ARCHIVE_TIMEOUT_S = 1200
_MAX_ARCHIVE_BYTES = 512 * 1024 * 1024
MAX_UNPACKED_BYTES = 2 * 1024 * 1024 * 1024
MAX_MEMBERS = 100
_WANTED_MEMBER = re.compile(r"(?:\./)?(runsc|gvisor-bin/\w[\w.-]*)", re.ASCII)


async def fetch(directory: Path, progress: Progress) -> None:
    """Put `runsc` in `directory`, and its sidecars in the `gvisor-bin` that is there."""
    await progress("Downloading gVisor's latest release")
    try:
        sums = await download(f"{URL}.sha512", _MAX_SUM_BYTES, SUM_TIMEOUT_S)
        published = re.match(rb"[0-9a-f]{128}\b", sums)
        if published is None:
            raise DownloadError("what is published as its SHA-512 is not one")
        archive = await download(URL, _MAX_ARCHIVE_BYTES, _ARCHIVE_TIMEOUT_S)
        await to_thread.run_sync(_unpack, archive, published[0].decode(), directory)
    except DownloadError as error:
        raise not_ready(f"{URL}: {error}.") from error


def _unpack(archive: bytes, sha512: str, directory: Path) -> None:
    if hashlib.sha512(archive).hexdigest() != sha512:
        raise DownloadError("the download does not have the published SHA-512, and was discarded")
    unpacked_bytes = 0
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:bz2") as tar:
            for count, member in enumerate(tar, 1):
                from_thread.check_cancelled()
                unpacked_bytes += member.size
                if count > MAX_MEMBERS or unpacked_bytes > MAX_UNPACKED_BYTES:
                    raise DownloadError(
                        f"the archive holds over {MAX_MEMBERS} files or {MAX_UNPACKED_BYTES} bytes"
                    )
                # The archive supplies no links, owners or modes.
                wanted = _WANTED_MEMBER.fullmatch(member.name)
                if wanted and member.isreg() and (source := tar.extractfile(member)):
                    with (directory / wanted[1]).open("wb") as target:
                        shutil.copyfileobj(source, target)
    except (tarfile.TarError, EOFError, OSError) as error:
        raise DownloadError(f"the archive cannot be unpacked ({error})") from error
