"""What every endpoint has to work with."""

from dataclasses import dataclass

from mcp_server.http.admission import Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.accounts import Accounts
from mcp_server.http.metrics import Metrics
from mcp_server.http.settings import Settings
from mcp_server.http.transfers import Transfers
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
