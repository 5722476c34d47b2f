"""Jobs whose streams flow whole, for a person's terminal or pipe. These are not tools.

Their output comes raw from the guest, so only the operator may ask for it.
"""

from typing import Annotated, Generic

from pydantic import Field

from sandbox_core.api.base import Data, MachineRequest, Name, Result, ResultT
from sandbox_core.api.jobs import Exec

MAX_INPUT_BYTES = 256 * 1024

_Cells = Annotated[int, Field(ge=0, lt=2**16)]
_Offset = Annotated[int, Field(ge=0, lt=2**53)]
TerminalSize = tuple[_Cells, _Cells]
"""Rows and columns."""


class Attach(Exec, operation="attach"):
    """As exec. The job is hung up on unless it is read, written or tended now and then."""

    size: TerminalSize | None = None


class _Step(MachineRequest[ResultT], Generic[ResultT]):
    """Safe to repeat."""

    audited = False

    job: Name


class OutputChunk(Result):
    stdout: Data
    stderr: Data
    ended: bool


class ReadAttached(_Step[OutputChunk], operation="read_attached"):
    """Waits a moment for output from these offsets on. What lies before them is dropped."""

    stdout_offset: _Offset
    stderr_offset: _Offset


class InputWritten(Result):
    ready: bool
    """If not, the job has yet to read it: repeat the request before sending more."""
    open: bool


class WriteAttached(_Step[InputWritten], operation="write_attached"):
    offset: _Offset
    data: Annotated[Data, Field(max_length=MAX_INPUT_BYTES)]
    close: bool


class TendAttached(_Step[Result], operation="tend_attached"):
    size: TerminalSize | None
