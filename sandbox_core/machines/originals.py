"""The text files that copy_in sent to a machine, kept for patches. Everything here blocks.

They are one database in the machine's bundle, so they fork, go back and move with it. A file can
be missing or out of date here, so a reader compares it with the copy's record.
"""

import shutil
import sqlite3
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from sandbox_core.api.trees import Part
from sandbox_core.engines.bundle import ORIGINALS, Bundle

_MAX_BYTES = 32 * 1024 * 1024
_PAGE_BYTES = 4096
_SET_UP = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA max_page_count = {_MAX_BYTES // _PAGE_BYTES};
CREATE TABLE IF NOT EXISTS originals (path TEXT PRIMARY KEY, compressed BLOB NOT NULL);
"""


def is_worth_keeping(part: Part) -> bool:
    is_whole_file = part.kind == "file" and part.last and not part.offset_bytes
    return is_whole_file and "/.git/" not in part.path and b"\0" not in part.data


def keep(bundle: Bundle, parts: Iterable[Part]) -> None:
    """With no room, here or on the disk, the copy goes on and a patch says what it lacks."""
    rows = ((part.path, zlib.compress(part.data, 1)) for part in parts)
    with suppress(OSError, sqlite3.Error):
        _unshare(bundle / ORIGINALS)
        with closing(sqlite3.connect(bundle / ORIGINALS)) as database, database:
            database.executescript(_SET_UP)
            database.executemany("INSERT OR REPLACE INTO originals VALUES (?, ?)", rows)


def read(bundle: Bundle, path: str) -> bytes | None:
    uri = f"{(bundle / ORIGINALS).as_uri()}?mode=ro"
    with suppress(sqlite3.Error, zlib.error), closing(sqlite3.connect(uri, uri=True)) as database:
        query = "SELECT compressed FROM originals WHERE path = ?"
        for (compressed,) in database.execute(query, (path,)):
            return zlib.decompress(compressed)
    return None


def _unshare(file: Path) -> None:
    """Other bundles may have it by hard link. One that came from another node is read-only."""
    if not file.exists() or ((status := file.stat()).st_nlink == 1 and status.st_mode & 0o200):
        return
    draft = file.with_suffix(".draft")
    try:
        shutil.copyfile(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
