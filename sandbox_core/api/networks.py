"""What a machine may reach, and what may reach it."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from policies.network.allowlist import parse_entry
from policies.network.hosts import BadHostError
from sandbox_core.api.base import MachineRequest, Name, Result
from sandbox_core.api.catalog import MACHINE, route, tool

_MAX_ENTRIES = 100
_MAX_NETWORKS = 16


def _entry(text: str) -> str:
    try:
        return parse_entry(text)
    except BadHostError as error:
        raise ValueError(f"it {error}") from None


def _tidy(name: object) -> object:
    return name.strip().lower() if isinstance(name, str) else name


Entries = Annotated[list[Annotated[str, AfterValidator(_entry)]], Field(max_length=_MAX_ENTRIES)]


class EgressResult(Result):
    machine: str
    egress: list[str]


@tool("Set egress", "destructive", "idempotent", "open_world")
@route("PUT", f"{MACHINE}/egress")
class SetEgress(MachineRequest[EgressResult], operation="set_egress"):
    """Set the hosts that a machine may reach. Allow only what the task needs, within
    `egress_ceiling` in list_machines; for more, the user may be asked.
    """

    allow: Entries = Field(
        description="Replaces the list; [] cuts all. Each is a read-only preset (@pip, @npm, @go, "
        "@cargo, @maven, @apt, @github...), example.com or *.example.com (ports 80 and 443), "
        "host:port, or *."
    )


class NetworksResult(Result):
    machine: str
    networks: list[str]
    peers: list[str]


@tool("Set networks", "destructive", "idempotent")
@route("PUT", f"{MACHINE}/networks")
class SetNetworks(MachineRequest[NetworksResult], operation="set_networks"):
    """Join networks with the operator's services, such as a database, to reach each of `peers` by
    name. Your own machines never reach each other.
    """

    networks: list[Annotated[Name, BeforeValidator(_tidy)]] = Field(
        max_length=_MAX_NETWORKS, description="Replaces the list. From list_machines."
    )


class PortResult(Result):
    machine: str
    port: int
    url: str | None


@tool("Expose a port", "idempotent")
@route("POST", f"{MACHINE}/ports")
class ExposePort(MachineRequest[PortResult], operation="expose_port"):
    """Get a URL for the user to open a machine's HTTP or WebSocket server."""

    port: int = Field(ge=1, le=65535, description="It may be on localhost.")
    close: bool = Field(False, description="Withdraw the URL.")
