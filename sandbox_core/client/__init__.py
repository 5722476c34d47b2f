"""Machines for Python programs. `machines` is the API, and `blocking` is its twin for scripts.

Each call goes through a transport: `local` to this host's daemon, or `remote` to `firecell serve`.
"""

from sandbox_core.client.blocking import Firecell, Job, Machine
from sandbox_core.client.code import CodeResult, Display
from sandbox_core.client.jobs import AsyncJob, Output, RunResult
from sandbox_core.client.machines import AsyncFirecell, AsyncMachine, ExecResult

__all__ = [
    "AsyncFirecell",
    "AsyncJob",
    "AsyncMachine",
    "CodeResult",
    "Display",
    "ExecResult",
    "Firecell",
    "Job",
    "Machine",
    "Output",
    "RunResult",
]
