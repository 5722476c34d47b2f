"""The daemon's socket: one connection for each call, and one line of JSON for each message.

The caller sends a call. The daemon answers with any number of progress messages, then a result
or an error. Hanging up cancels the call. Nothing here names an operation, so a new request model
needs no change on either side.
"""

from typing import Any, Protocol, TypeVar

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import BaseModel

from sandbox_core.api.base import MODEL, Caller, Request, ResultT
from sandbox_core.errors import (
    ApprovalNeededError,
    ErrorCode,
    FirecellError,
    HostFaultError,
    HostFullError,
    MovingError,
)

VERSION = 2
# The largest is a write_file of 8 MiB, whose text can take six bytes of JSON for each byte.
MAX_MESSAGE_BYTES = 64 * 1024 * 1024
# The daemon says something at least this often, so a caller can tell slow work from a hung daemon.
HEARTBEAT_S = 5
HUNG_UP = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, OSError)

OTHER_RELEASE = (
    "The running daemon and this client are from different releases of firecell. Run `firecell "
    "daemon stop`, which keeps your machines, restart the client, and call again."
)

_ERROR_KINDS = {"host_fault": HostFaultError, "host_full": HostFullError, "moving": MovingError}

Message = TypeVar("Message", bound=BaseModel)


class CallMessage(BaseModel):
    version: int
    tenant: str
    operation: str
    arguments: dict[str, Any]
    # Believed, since whoever can open the socket can also rewrite the policy.
    caller: Caller = MODEL


class Reply(BaseModel):
    """Progress, a result or an error. With none, it is a heartbeat."""

    progress: str | None = None
    result: dict[str, Any] | None = None
    error: tuple[ErrorCode, str] | None = None
    error_kind: str = ""
    error_reason: str | None = None
    # With an error: the entries of an ApprovalNeededError.
    to_approve: tuple[str, ...] = ()

    @classmethod
    def of_error(cls, error: FirecellError) -> "Reply":
        return cls(
            error=(error.code, error.message),
            error_kind=next((n for n, kind in _ERROR_KINDS.items() if isinstance(error, kind)), ""),
            error_reason=error.reason,
            to_approve=error.entries if isinstance(error, ApprovalNeededError) else (),
        )

    def result_of(self, request: Request[ResultT]) -> ResultT:
        """Raises the call's FirecellError, or a ValidationError."""
        if self.error is not None and self.to_approve:
            raise ApprovalNeededError(self.error[1], self.to_approve)
        if self.error is not None:
            raise _ERROR_KINDS.get(self.error_kind, FirecellError)(*self.error, self.error_reason)
        return request.result_type().model_validate(self.result)


class CallConnection(Protocol):
    """What can carry calls: the daemon's socket, or a connection to a node."""

    async def send(self, message: BaseModel) -> None: ...

    async def receive(self, kind: type[Message]) -> Message: ...

    async def wait_for_more(self) -> None:
        """Until the other end hangs up or speaks out of turn. It may raise as `receive` does."""


class SocketConnection:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._lines = BufferedByteReceiveStream(stream)

    async def send(self, message: BaseModel) -> None:
        await self._stream.send(message.model_dump_json(exclude_defaults=True).encode() + b"\n")

    async def receive(self, kind: type[Message]) -> Message:
        return kind.model_validate_json(await self._lines.receive_until(b"\n", MAX_MESSAGE_BYTES))

    async def wait_for_more(self) -> None:
        await self._stream.receive(1)
