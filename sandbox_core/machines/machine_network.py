"""One machine's place on the network: what it may reach, and the way in to it."""

from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from importlib import resources
from typing import Protocol

import anyio

from policies import delegation
from policies.network.permissions import NetworkPermissions
from policies.policy import Policy
from sandbox_core.engines.guests import Guest
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import COMMAND_FILE, FORWARDS, RefusedError
from sandbox_core.guest.client import GuestSetup
from sandbox_core.home import Home
from sandbox_core.machines import variables
from sandbox_core.machines.delegation_server import DelegationServer
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.network.gateway import Gateway, Peer
from sandbox_core.network.http import OutageError
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.streams import Flow, Stream
from sandbox_core.tenants.policies import Policies

_UNAVAILABLE = "the machine does not answer"
_NO_ROOM = "a limit keeps the machine from waking"
_COMMAND = resources.files("sandbox_core.guest").joinpath("command.py").read_text("utf-8")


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
    # Of every machine on this host, by id.
    _networks: Mapping[str, "MachineNetwork"]
    _home: Home

    def __post_init__(self) -> None:
        row = self.lifecycle.row
        self.machine_id, self.tenant, self.name = row.id, row.tenant, row.name
        self.permissions = NetworkPermissions.model_validate_json(row.permissions)
        self._delegator = self._networks.get(self.permissions.delegator or "")
        self._for_delegates: tuple[Policy, NetworkPermissions, Policy] | None = None
        within = self._delegator.gateway if self._delegator else None
        self.gateway: Gateway = Gateway(
            self._proxy, self, row.uploaded_bytes, self.lifecycle.trail, within
        )
        self.recorded_upload_bytes = self.metered_upload_bytes = row.uploaded_bytes
        # The label of each exposed port.
        self.ports: dict[int, str] = {}
        self.changing = anyio.Lock()
        self.cut_off_at: float | None = None
        self._variables = variables.as_setup(row.env)
        self.supervisor.guest_tasks.append(self._serve)

    def policy(self) -> Policy | None:
        policy = self._policies.latest(self.tenant)
        if policy is None or self.has_lost_its_run or self.has_expired:
            return None
        return self._delegator.for_delegates(policy) if self._delegator else policy

    @property
    def has_expired(self) -> bool:
        return self.lifecycle.has_expired

    @property
    def has_lost_its_run(self) -> bool:
        if self.permissions.delegator is None:
            return False
        return self._delegator is None or self._delegator.machine_id not in self._networks

    def for_delegates(self, policy: Policy) -> Policy:
        """The same object until either changes, since gateways keep what they derive from it."""
        known = self._for_delegates
        if known is None or known[0] is not policy or known[1] is not self.permissions:
            size = self.supervisor.manifest.size.model_dump()
            narrowed = delegation.narrowed(policy, self.permissions, size)
            known = self._for_delegates = policy, self.permissions, narrowed
        return known[2]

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
        setup = {**await self._proxy.guest_setup(self.tenant), **self._variables}
        if (run := self.permissions.run) is not None:
            setup[FORWARDS] = " ".join(map(str, run.forwards))
            if run.delegate:
                setup[COMMAND_FILE] = _COMMAND
        return setup

    async def _serve(self, guest: Guest) -> None:
        """Until that guest ends. Meanwhile the kernel keeps what it sends."""
        await self._policies.known(self.tenant)
        await self._proxy.settings.ensure(self.permissions.allow)
        if not (self.permissions.run and self.permissions.run.delegate):
            return await self.gateway.serve(guest.process.listeners)
        async with aclosing(DelegationServer(self._home, self.lifecycle.row)) as server:
            self.gateway.delegation_server = server
            return await self.gateway.serve(guest.process.listeners)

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
