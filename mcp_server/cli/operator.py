"""The person at this host's command line, as the daemon and the audit log know them."""

import os
from dataclasses import dataclass
from typing import Any

from mcp_server.cli.shared import find_home
from mcp_server.cli.terminal import tell
from sandbox_core.api import Caller
from sandbox_core.api.base import Request, Result, ResultT
from sandbox_core.api.machines import ListedMachine, ListMachines
from sandbox_core.audit.log import AuditLog
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import not_found, not_ready
from sandbox_core.home import Home
from sandbox_core.rpc.client import SocketHost


def as_operator() -> Caller:
    name = os.environ.get("SUDO_USER") or os.environ.get("USER") or os.geteuid()
    return Caller(operator=True, who=f"cli:{name}")


def put_on_record(home: Home, event: str, tenant: str, **fields: Any) -> None:
    try:
        AuditLog(home.audit).record(event, tenant=tenant, who=as_operator().who, **fields)
    except OSError as error:
        raise not_ready(
            f"That was done, but is not in the audit log: {error}. Check the disk."
        ) from error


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
        raise not_found(f"There is no machine {name!r}. See `firecell machine list`.")


def operator_for(tenant: str) -> Operator:
    return Operator(find_home(), tenant)


def tell_notes(result: Result) -> None:
    for note in result.notes:
        tell(note)
