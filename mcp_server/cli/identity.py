"""The person at this host's command line, as the daemon and the audit log know them."""

import os
from typing import Any

from sandbox_core.api import Caller
from sandbox_core.audit.log import AuditLog
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home


def as_operator() -> Caller:
    name = os.environ.get("SUDO_USER") or os.environ.get("USER") or os.geteuid()
    return Caller(operator=True, who=f"cli:{name}")


def put_on_record(home: Home, event: str, tenant: str, **fields: Any) -> None:
    try:
        AuditLog(home.audit).record(event, tenant=tenant, who=as_operator().who, **fields)
    except OSError as error:
        raise FirecellError(
            "not_ready", f"That was done, but is not in the audit log: {error}. Check the disk."
        ) from error
