"""The process that serves one run that delegates. The daemon starts it, and hands it a listener.

Only that run's machine can reach the listener, so every request speaks for the run.
"""

import logging
import os
import socket
import sys
from pathlib import Path

import anyio

from mcp_server.http.admission import Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.app import make_delegation_app
from mcp_server.http.auth.accounts import open_accounts
from mcp_server.http.auth.principal import Principal
from mcp_server.http.running import make_http_server
from mcp_server.http.settings import Settings
from sandbox_core.api import Caller
from sandbox_core.api.catalog import HOSTED_TOOLS
from sandbox_core.api.networks import ExposePort
from sandbox_core.api.runs import DELEGATION_HOST
from sandbox_core.api.saving import SaveSnapshot
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.concurrency import clock
from sandbox_core.home import Home
from sandbox_core.rpc.client import SocketHost
from sandbox_core.tenants.policies import Policies

# The daemon would refuse these anyway, and a model pays for each tool that it is shown.
_LEFT_OUT = (ExposePort.operation, SaveSnapshot.operation)
TOOLS = tuple(name for name in HOSTED_TOOLS if name not in _LEFT_OUT)


def main(home: str, tenant: str, machine_id: str, name: str, descriptor: str) -> None:
    logging.basicConfig(level=logging.ERROR)  # A guest's bad requests must not fill the log.
    caller = Caller(who=f"run:{name}", hosted=True, delegate_of=machine_id, tools=TOOLS)
    with socket.socket(fileno=int(descriptor)) as listener:
        clock.run(_serve, Home(Path(home)), Principal(tenant, caller, is_narrowed=True), listener)


async def _serve(home: Home, principal: Principal, listener: socket.socket) -> None:
    policies = Policies(home)
    auditor = Auditor(AuditLog(home.audit), policies.audit_mib_per_day)
    settings = Settings(f"http://{DELEGATION_HOST}", tls=None, no_auth=True, oauth=None)
    async with open_accounts(home) as accounts, anyio.create_task_group() as tasks:
        tasks.start_soon(_end_with_daemon)
        tasks.start_soon(auditor.run)
        admission = Admission(settings, accounts, None, Allowances(policies), anyone=principal)
        gate = make_delegation_app(admission, SocketHost(home), auditor, tasks)
        await make_http_server(gate, None).serve([listener])
        tasks.cancel_scope.cancel()


async def _end_with_daemon() -> None:
    """At once, since a request that was still under way would start another daemon."""
    await anyio.wait_readable(sys.stdin.fileno())
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
