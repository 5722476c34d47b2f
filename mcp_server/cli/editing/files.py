"""Reading and replacing a file of settings, on any system."""

import codecs
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandbox_core.errors import FirecellError, not_ready


@dataclass(frozen=True)
class ConfigFile:
    """A file as it was when it was read. One that is missing is empty."""

    path: Path
    content: bytes

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        try:
            # To open a pipe could take for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise OSError(0, "it is not a regular file")
            return cls(path, path.read_bytes())
        except FileNotFoundError:
            return cls(path, b"")
        except OSError as error:
            raise _cannot("read", path, error) from error

    def text(self) -> str:
        try:
            return self.content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError("it is not in UTF-8") from None

    def encode(self, text: str) -> bytes:
        return text.encode("utf-8-sig" if self.content.startswith(codecs.BOM_UTF8) else "utf-8")

    def replace(self, content: bytes) -> None:
        """In one step, and only if nothing else has written the file since it was read."""

        def check() -> None:
            if self.read(self.path) != self:
                message = f"Something else has just changed {self.path}. Try again."
                raise not_ready(message)

        try:
            replace_file(self.path, content, check)
        except OSError as error:
            raise _cannot("write", self.path, error) from error


def replace_file(path: Path, content: bytes, check: Callable[[], None] = lambda: None) -> None:
    """In one step, so that nothing reads half of it. `check` runs last, and may raise."""
    # A link, as into a repository of dotfiles, stays a link.
    real = Path(os.path.realpath(path))
    real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=real.parent, prefix=f".{real.name}.")
    try:
        with open(descriptor, "wb") as file:
            _copy_permissions(real, descriptor)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        check()
        os.replace(draft, real)
    finally:
        Path(draft).unlink(missing_ok=True)


def _copy_permissions(source: Path, descriptor: int) -> None:
    # Opened for writing, because a rename would go past a file that was made read-only.
    with suppress(FileNotFoundError), source.open("r+b") as old:
        # Windows has no such call. There a new file gets its directory's access list.
        if hasattr(os, "fchown"):
            status = os.fstat(old.fileno())
            os.fchown(descriptor, status.st_uid, status.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _cannot(verb: str, path: Path, error: OSError) -> FirecellError:
    return not_ready(
        f"Cannot {verb} {path}: {error.strerror}. Put that right, or add the entry that --print "
        "shows by hand."
    )
