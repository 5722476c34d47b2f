"""The errors that callers of a `Host` see."""

import errno
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

ErrorCode = Literal[
    "invalid_argument",
    "not_found",
    "already_exists",
    "policy_denied",
    "limit_reached",
    "not_ready",
    "machine_failed",
    "credential_failed",
]


class FirecellError(Exception):
    """A call failed. `code` says whose fault it was; `message` says why, and what to do next.

    `reason` is a word that tells failures with one code apart, such as `is_directory`, if any.
    """

    def __init__(self, code: ErrorCode, message: str, reason: str | None = None) -> None:
        super().__init__(code, message)
        self.code: ErrorCode = code
        self.message = message
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


# For each code, what makes an error with it from a message.
invalid_argument = partial(FirecellError, "invalid_argument")
not_found = partial(FirecellError, "not_found")
already_exists = partial(FirecellError, "already_exists")
policy_denied = partial(FirecellError, "policy_denied")
limit_reached = partial(FirecellError, "limit_reached")
not_ready = partial(FirecellError, "not_ready")
machine_failed = partial(FirecellError, "machine_failed")
credential_failed = partial(FirecellError, "credential_failed")


class ApprovalNeededError(FirecellError):
    """A denial that a person may lift. If they do, call again with `entries` as approved."""

    def __init__(self, message: str, entries: Sequence[str]) -> None:
        super().__init__("policy_denied", message)
        self.entries = tuple(entries)


class HostFaultError(FirecellError):
    """Only the operator can put this right. The message is for them, and may name host paths."""


class HostFullError(FirecellError):
    """Nothing was done, and another host may have the room."""


class MovingError(FirecellError):
    """Nothing was done, since the machine is on its way to another node of a cluster."""


class _FileError(FirecellError, OSError):
    def __str__(self) -> str:
        return f"{super().__str__()} ({self.reason}: {self.filename!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """OSError's own would take `code` for the `errno`."""
        return as_file_error, (FirecellError(self.code, self.message, self.reason), self.filename)


class _NoSuchFileError(_FileError, FileNotFoundError): ...


class _NotPermittedError(_FileError, PermissionError): ...


class _IsDirectoryError(_FileError, IsADirectoryError): ...


class _NotDirectoryError(_FileError, NotADirectoryError): ...


class _ExistsError(_FileError, FileExistsError): ...


_FILE_ERRORS = {
    "no_such_file": (_NoSuchFileError, errno.ENOENT),
    "not_permitted": (_NotPermittedError, errno.EACCES),
    "is_directory": (_IsDirectoryError, errno.EISDIR),
    "not_directory": (_NotDirectoryError, errno.ENOTDIR),
    "exists": (_ExistsError, errno.EEXIST),
    "not_empty": (_FileError, errno.ENOTEMPTY),
}


def as_file_error(error: FirecellError, path: str) -> FirecellError:
    """One that is also the built-in error for its reason, if there is such a one.

    Only the Python API raises these. Our own code takes an OSError for a fault of the host's.
    """
    if error.reason not in _FILE_ERRORS:
        return error
    kind, number = _FILE_ERRORS[error.reason]
    both = kind(error.code, error.message, error.reason)
    both.errno, both.strerror, both.filename = number, error.message, path
    return both
