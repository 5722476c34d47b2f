"""For the operator: these are not tools, and they see every tenant."""

from sandbox_core.api.base import Request, Result


class DaemonStatus(Result):
    machines: int
    pooled: int
    readiness: str


class GetStatus(Request[DaemonStatus], operation="get_status"):
    pass
