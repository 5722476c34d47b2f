"""One machine's place on the network: what it may reach, and the way in to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import anyio

from policies.network.permissions import NetworkPermissions
from policies.policy import Policy
from sandbox_core.engines.guests import Guest
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import GuestSetup
from sandbox_core.machines import variables
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.network.gateway import Gateway, Peer
from sandbox_core.network.http import OutageError
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.streams import Flow, Stream
from sandbox_core.tenants.policies import Policies

_UNAVAILABLE = "the machine does not answer"
_NO_ROOM = "a limit keeps the machine from waking"


class Service(Peer, Protocol):
    """A machine that others can connect to, on this host or on another node."""

    def networks(self) -> list[str]: ...


@dataclass(eq=False)
class MachineNetwork:
    """Nothing here takes the machine's lock to change what it may reach, so a cut never waits."""

    lifecycle: Lifecycle
    supervisor: Supervisor
    _proxy: Proxy
    _policies: Policies
    # Those of its tenant, at each moment.
    _services: Mapping[str, Service]
    _url_of_label: Callable[[str], str | None]

    def __post_init__(self) -> None:
        row = self.lifecycle.row
        self.machine_id, self.tenant, self.name = row.id, row.tenant, row.name
        self.permissions = NetworkPermissions.model_validate_json(row.permissions)
        self.gateway = Gateway(self._proxy, self, row.uploaded_bytes, self.lifecycle.trail)
        self.recorded_upload_bytes = self.metered_upload_bytes = row.uploaded_bytes
        # The label of each exposed port.
        self.ports: dict[int, str] = {}
        self.changing = anyio.Lock()
        self._variables = variables.as_setup(row.env)
        self.supervisor.guest_tasks.append(self._serve)

    def policy(self) -> Policy | None:
        return self._policies.latest(self.tenant)

    def allows_ingress(self) -> bool:
        policy = self.policy()
        return policy is not None and policy.ingress.allow

    def urls(self) -> dict[int, str]:
        urls = {port: self._url_of_label(label) for port, label in self.ports.items()}
        return {port: url for port, url in urls.items() if url and self.allows_ingress()}

    def egress(self) -> list[str]:
        policy = self.policy()
        return self.permissions.egress(policy) if policy else []

    def networks(self) -> list[str]:
        policy = self.policy()
        return self.permissions.joined(policy) if policy else []

    def peers(self) -> dict[str, Service]:
        joined = set(self.networks())
        return {
            name: service
            for name, service in self._services.items()
            if service is not self and not joined.isdisjoint(service.networks())
        }

    def on_traffic(self) -> None:
        self.lifecycle.touch()

    async def guest_setup(self) -> GuestSetup:
        await self._proxy.settings.ensure(self.permissions.allow)
        return {**await self._proxy.guest_setup(self.tenant), **self._variables}

    async def _serve(self, guest: Guest) -> None:
        """Until that guest ends. Meanwhile the kernel keeps what it sends."""
        await self._policies.known(self.tenant)
        await self._proxy.settings.ensure(self.permissions.allow)
        await self.gateway.serve(guest.process.listeners)

    async def wake(self) -> None:
        self.on_traffic()
        try:
            await self.supervisor.wake()
        except FirecellError as error:
            over_a_limit = error.code == "limit_reached"
            raise OutageError(_NO_ROOM if over_a_limit else _UNAVAILABLE) from None

    async def connect(self, port: int, flow: Flow, *, localhost: bool) -> Stream:
        """To a server in the guest, which is woken. Raises OutageError."""

        async def invite(token: bytes) -> None:
            await self.supervisor.ask(lambda agent: agent.connect(port, token, localhost=localhost))

        self.on_traffic()
        try:
            return await self.gateway.reverse_connections.expect(invite, flow)
        except RefusedError as error:
            if error.reason != "not_listening":
                raise OutageError("the machine can take no more connections") from None
            where = "" if localhost else ", except perhaps on its own localhost"
            raise OutageError(f"nothing listens on port {port} in the machine{where}") from None
        except FirecellError:
            raise OutageError(_UNAVAILABLE) from None
