"""The machine of `firecell run`, in which a coding agent itself works."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from sandbox_core.api.base import MachineRequest
from sandbox_core.api.jobs import Credentials
from sandbox_core.api.machines import CreateMachine, MachineResult

MAX_FORWARDS = 16
DELEGATION_HOST = "firecell.internal"
DELEGATION_MCP_URL = f"http://{DELEGATION_HOST}/mcp"


class CreateRun(CreateMachine, operation="create_run"):
    """For the operator: a machine that no tool or token can see, and nor can they see its forks.

    With `delegate`, the agent inside finds firecell's tools at `DELEGATION_MCP_URL`, which is
    http://firecell.internal/mcp. That is Streamable HTTP, and needs no token, header or egress. The
    command `firecell` is then in /usr/local/bin.
    """

    forwards: list[Annotated[int, Field(ge=1, le=65535)]] = Field(
        [],
        max_length=MAX_FORWARDS,
        description="Ports on the host's loopback, which it reaches at its own localhost.",
    )
    delegate: bool = Field(False, description="Whether it may make machines of its own.")
    delegated_credentials: Credentials = Field(
        [], description="Those of the policy that it may use in them. Never a login."
    )
    holds_work: bool = Field(
        False, description="Until `release_run`, expiry cuts it off and does not destroy it."
    )

    @model_validator(mode="after")
    def _has_a_delegate_for_credentials(self) -> Self:
        if self.delegated_credentials and not self.delegate:
            raise ValueError("`delegated_credentials` needs `delegate`")
        return self


class ReleaseRun(MachineRequest[MachineResult], operation="release_run"):
    """For the operator: a run's work is out, so its machine expires like any other."""
