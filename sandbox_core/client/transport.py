"""What the Python API needs of the place where machines are."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from sandbox_core.api.base import Request, ResultT
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.api.hosted import DownloadFile, UploadFile
from sandbox_core.errors import limit_reached

# A whole file is held in memory, and a guest chooses its size.
MAX_READ_BYTES = 256 * 1024 * 1024


class ClientTransport(Protocol):
    """It holds no connection, so there is nothing to close. Each method raises FirecellError."""

    async def call(self, request: Request[ResultT]) -> ResultT: ...

    def connected(self) -> AbstractAsyncContextManager["ClientTransport"]:
        """One that is quicker for many calls in a row, while the block lasts."""

    def read(self, request: DownloadFile) -> AbstractAsyncContextManager[AsyncIterator[bytes]]: ...

    async def write(self, request: UploadFile, chunks: AsyncIterator[bytes]) -> None: ...

    async def copy(self, request: CopyIn | CopyOut) -> Copied | CopiedOut:
        """Its host path is as a program gave it."""


def check_read_size(size_bytes: int) -> None:
    if size_bytes > MAX_READ_BYTES:
        raise limit_reached(f"The file is over {MAX_READ_BYTES} bytes. Use `read_into`.")
