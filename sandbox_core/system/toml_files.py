"""Reading a file of settings, for `policies.toml_file` to parse. It blocks.

`firecell install` imports this on any system, so it uses nothing that only Linux has.
"""

import os
import stat
from pathlib import Path

from policies.toml_file import BadFileError

# Room for thousands of host names, yet small enough to read on every tool call.
MAX_FILE_BYTES = 256 * 1024


def read_if_present(path: Path) -> bytes | None:
    """Return the file's bytes, or None only if it is really absent. Raises BadFileError."""
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise BadFileError(path, "not a regular file", "Put a TOML file in its place")
            with open(descriptor, "rb", closefd=False) as file:
                content = file.read(MAX_FILE_BYTES + 1)
        finally:
            os.close(descriptor)
    except FileNotFoundError as error:
        for step in (path, *path.parents):
            if os.path.exists(step):
                break
            if os.path.islink(step):
                cause = f"the symbolic link {step} leads nowhere"
                raise BadFileError(path, cause, "Restore its target, or remove it") from error
        return None
    except OSError as error:
        remedy = "Check the path, and that the user who runs firecell may read it"
        raise BadFileError(path, f"cannot be read ({error.strerror})", remedy) from error
    if len(content) > MAX_FILE_BYTES:
        cause = f"larger than {MAX_FILE_BYTES // 1024} KiB"
        raise BadFileError(path, cause, "Check that it is the right file, or shorten it")
    return content
