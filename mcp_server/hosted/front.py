"""What every endpoint has to work with."""

from dataclasses import dataclass

from mcp_server.auth.accounts import Accounts
from mcp_server.hosted.admission import Admission
from mcp_server.hosted.allowances import Allowances
from mcp_server.hosted.metrics import Metrics
from mcp_server.hosted.settings import Settings
from mcp_server.hosted.transfers import Transfers
from sandbox_core.api import Host
from sandbox_core.audit.auditor import Auditor


@dataclass(frozen=True)
class Front:
    settings: Settings
    host: Host
    accounts: Accounts
    admission: Admission
    allowances: Allowances
    transfers: Transfers
    auditor: Auditor
    metrics: Metrics
