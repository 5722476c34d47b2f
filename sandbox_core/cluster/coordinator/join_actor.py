"""What runs on each of Ray's hosts, as an actor. It has that host's daemon join the cluster."""

import ipaddress

import anyio
from pydantic import BaseModel
from pyroute2 import IPRoute

from policies.names import LOCAL_TENANT
from policies.network.addresses import address_class
from sandbox_core.api import Caller
from sandbox_core.cluster.messages import Contact, JoinCluster
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.client import exchange

NO_DAEMON = "No daemon runs there."


class JoinResult(BaseModel):
    # The daemon that has joined, or why none did.
    outcome: Contact | str
    # The host's public ones, on all its interfaces.
    ip_addresses: list[str] = []


class JoinActor:
    def join(self, coordinator_certificate: str, ip_address: str) -> JoinResult:
        """Both certificates are public. No key, command or file passes through Ray."""
        request = JoinCluster(
            coordinator_certificate=coordinator_certificate, ip_address=ip_address
        )
        try:
            outcome = anyio.run(_join, request)
        except FirecellError as error:
            outcome = error.message
        return JoinResult(outcome=outcome, ip_addresses=public_addresses())


def public_addresses() -> list[str]:
    """Ray listens on every interface, and no guest can reach the others anyway."""
    with IPRoute(groups=0) as links:
        found = {each.get("IFA_LOCAL") or each.get("IFA_ADDRESS") for each in links.get_addr()}
    return sorted(each for each in found if address_class(ipaddress.ip_address(each)) == "public")


async def _join(request: JoinCluster) -> Contact | str:
    home = Home.from_environment()
    # It is not started from here: it would have Ray's token, and end when Ray does.
    if (stream := await control.connect(home)) is None:
        return NO_DAEMON
    async with stream:
        caller = Caller(operator=True, who="ray")
        return await exchange(stream, home, LOCAL_TENANT, request, caller=caller)
