"""The errors that callers of a `Host` see."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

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
    """A call failed. `code` says whose fault it was; `message` says why, and what to do next."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code: ErrorCode = code
        self.message = message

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
