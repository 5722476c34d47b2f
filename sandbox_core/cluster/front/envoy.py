"""What runs on each of Ray's hosts, as an actor. It has that host's daemon join the cluster."""

import anyio

from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller
from sandbox_core.cluster.messages import Contact, JoinCluster
from sandbox_core.daemon import control
from sandbox_core.daemon.client import exchange
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home

NO_DAEMON = "No daemon runs there."


class Envoy:
    def enrol(self, front_certificate: str, ip_address: str) -> Contact | str:
        """Both certificates are public. Nothing else of firecell's passes through Ray."""
        request = JoinCluster(front_certificate=front_certificate, ip_address=ip_address)
        try:
            return anyio.run(_join, request)
        except FirecellError as error:
            return error.message


async def _join(request: JoinCluster) -> Contact | str:
    home = Home.from_environment()
    # It is not started from here: it would have Ray's token, and end when Ray does.
    if (stream := await control.connect(home)) is None:
        return NO_DAEMON
    async with stream:
        caller = Caller(operator=True, who="ray")
        return await exchange(stream, home, LOCAL_TENANT, request, caller=caller)
