"""Calls to the daemon, made as the person at this host's command line."""

import functools
import sys
from dataclasses import dataclass

from mcp_server.cli.identity import as_operator
from mcp_server.cli.shared import find_home
from sandbox_core.api.base import Request, Result, ResultT
from sandbox_core.api.machines import ListedMachine, ListMachines
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc.client import SocketHost


@dataclass(frozen=True)
class Operator:
    home: Home
    tenant: str

    def call(self, request: Request[ResultT], progress: Progress = ignore_progress) -> ResultT:
        return clock.run(self.ask, request, progress)

    async def ask(self, request: Request[ResultT], progress: Progress = ignore_progress) -> ResultT:
        return await SocketHost(self.home).call(self.tenant, request, progress, as_operator())

    def find(self, name: str) -> ListedMachine:
        for machine in self.call(ListMachines()).machines:
            if machine.machine == name:
                return machine
        raise FirecellError(
            "not_found", f"There is no machine {name!r}. See `firecell machine list`."
        )


def operator_for(tenant: str) -> Operator:
    return Operator(find_home(), tenant)


def tell(message: str) -> None:
    """On stderr, so that stdout holds only the result."""
    print(f"firecell: {message}", file=sys.stderr, flush=True)


def print_list(items: list[str], when_empty: str) -> None:
    if items:
        print(*items, sep="\n", flush=True)
    else:
        tell(when_empty)


def tell_notes(result: Result) -> None:
    for note in result.notes:
        tell(note)


async def tell_progress(message: str) -> None:
    _tell_unless_just_told(message)


_tell_unless_just_told = functools.lru_cache(maxsize=1)(tell)
