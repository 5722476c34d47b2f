"""Writing a policy's file."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from sandbox_core.errors import FirecellError
from sandbox_core.system.files import sync_path


def cannot_write(path: Path, error: OSError) -> FirecellError:
    return FirecellError(
        "not_ready",
        f"Cannot write {path}: {error.strerror}. Run this as a user who may write the file and "
        "its directory.",
    )


def replace_file(path: Path, content: bytes) -> None:
    """In one step, since the daemon would take half a file for a whole policy."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            # Opened for writing, because a rename would go past a file that was made read-only.
            with suppress(FileNotFoundError), path.open("r+b") as old:
                status = os.fstat(old.fileno())
                os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
        sync_path(path.parent)
    finally:
        Path(draft).unlink(missing_ok=True)
