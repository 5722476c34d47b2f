"""Reading and writing one file in a machine."""

from base64 import b64decode
from typing import Self

from pydantic import Field, model_validator

from sandbox_core.api.base import Data, FilePath, MachineRequest, Result, User
from sandbox_core.api.catalog import MACHINE, route, tool

MAX_FILE_BYTES = 8 * 1024 * 1024
# Under the 5 MB that model APIs accept once it is base64.
MAX_IMAGE_BYTES = 3_500_000


class FileText(Result):
    untrusted = ("text", "entries")

    text: str
    size_bytes: int
    sanitized: dict[str, int]
    next_offset_bytes: int | None = None
    """Where to read on, if the file does not end here."""
    next_line: int | None = None
    entries: list[str] | None = None
    """Of a directory, each counting as a line. That of a subdirectory ends in a slash."""
    media_type: str | None = None
    image: Data | None = None


@tool("Read a file", "read_only", "idempotent")
@route("GET", f"{MACHINE}/text")
class ReadFile(MachineRequest[FileText], operation="read_file"):
    """Read about 10,000 characters of a machine's file, see a PNG or JPEG, or list a directory.
    Hidden characters are shown as escapes, which edit_file understands.
    """

    path: FilePath
    start_line: int | None = Field(None, ge=1, lt=2**53, description="From 1.")
    max_lines: int | None = Field(None, ge=1, description="Default: as many as fit.")
    offset_bytes: int | None = Field(None, ge=0, lt=2**53, description="Instead of start_line.")
    user: User = "agent"

    @model_validator(mode="after")
    def _starts_in_one_way(self) -> Self:
        if self.start_line is not None and self.offset_bytes is not None:
            raise ValueError("give `start_line` or `offset_bytes`, not both")
        return self


class FileSize(Result):
    size_bytes: int


@tool("Write a file", "destructive", "idempotent")
@route("PUT", f"{MACHINE}/text")
class WriteFile(MachineRequest[FileSize], operation="write_file"):
    """Make or replace a machine's file, with any missing parents. Up to 8 MiB."""

    path: FilePath
    text: str | None = Field(None, description="Written as UTF-8.")
    base64: str | None = Field(None, description="Instead of text, for bytes.")
    user: User = "agent"

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if (self.text is None) == (self.base64 is None):
            raise ValueError("give either `text` or `base64`")
        if len(self.content()) > MAX_FILE_BYTES:
            raise ValueError(f"the content is over {MAX_FILE_BYTES} bytes; use copy_in")
        return self

    def content(self) -> bytes:
        if self.base64 is None:
            return (self.text or "").encode()
        try:
            return b64decode("".join(self.base64.split()), validate=True)
        except ValueError:
            raise ValueError("`base64` is not standard, padded base64") from None


@tool("Edit a file", "destructive")
@route("PATCH", f"{MACHINE}/text")
class EditFile(MachineRequest[FileSize], operation="edit_file"):
    """Replace one piece of a machine's file. `old` must occur exactly once."""

    path: FilePath
    old: str = Field(min_length=1, max_length=2**20, description="As read_file showed it.")
    new: str = Field(max_length=2**20, description="Its replacement.")
    user: User = "agent"
