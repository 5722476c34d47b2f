"""Machines for Python programs. `machines` is the API, and `blocking` is its twin for scripts.

Each call goes through a transport: `local` to this host's daemon, or `remote` to `firecell serve`.
"""

from sandbox_core.api.copies import Copied, CopiedOut
from sandbox_core.api.files import FileText
from sandbox_core.api.machines import ListedMachine, MachineList
from sandbox_core.api.paths import FileEvent, FileInfo, WatchEvents
from sandbox_core.api.saving import Diff
from sandbox_core.client.blocking import Firecell, Job, Machine, Watch
from sandbox_core.client.code import CodeResult, Display
from sandbox_core.client.files import AsyncWatch
from sandbox_core.client.jobs import AsyncJob, Output, RunResult
from sandbox_core.client.machines import AsyncFirecell, AsyncMachine, ExecResult

__all__ = [
    "AsyncFirecell",
    "AsyncJob",
    "AsyncMachine",
    "AsyncWatch",
    "CodeResult",
    "Copied",
    "CopiedOut",
    "Diff",
    "Display",
    "ExecResult",
    "FileEvent",
    "FileInfo",
    "FileText",
    "Firecell",
    "Job",
    "ListedMachine",
    "Machine",
    "MachineList",
    "Output",
    "RunResult",
    "Watch",
    "WatchEvents",
]
