"""One machine's place on the network: what it may reach, and the way in to it."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

import anyio

from policies.network.reach import Reach
from policies.policy import Policy
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import GuestSetup
from sandbox_core.machines.guests import Guest
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.tenants import Policies
from sandbox_core.network.gateway import Gateway, Peer
from sandbox_core.network.http import OutageError
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.streams import Pace, Stream

_UNAVAILABLE = "the machine does not answer"
_NO_ROOM = "a limit keeps the machine from waking"


class Service(Peer, Protocol):
    """A machine that others can connect to, on this host or on another node."""

    def networks(self) -> list[str]: ...


class Link:
    """Nothing here takes the machine's lock to change what it may reach, so a cut never waits."""

    def __init__(
        self, machine: Machine, proxy: Proxy, policies: Policies, services: Mapping[str, Service]
    ) -> None:
        """`services` are those of its tenant, at each moment."""
        self.machine = machine
        self._proxy = proxy
        self._policies = policies
        self._services = services
        self.tenant, self.name = machine.row.tenant, machine.name
        self.reach = Reach.model_validate_json(machine.row.reach)
        self.gateway = Gateway(proxy, self, machine.row.uploaded_bytes, machine.trail)
        self.recorded_upload_bytes = self.metered_upload_bytes = machine.row.uploaded_bytes
        # The label of each exposed port.
        self.ports: dict[int, str] = {}
        self.changing = anyio.Lock()

    def policy(self) -> Policy | None:
        return self._policies.latest(self.tenant)

    async def allows_root(self) -> bool:
        await self._read_policy_once()
        policy = self.policy()
        return policy is not None and policy.limits.allow_root

    async def _read_policy_once(self) -> None:
        if self.policy() is None:
            with suppress(FirecellError):
                await self._policies.current(self.tenant)

    def egress(self) -> list[str]:
        policy = self.policy()
        return self.reach.egress(policy) if policy else []

    def networks(self) -> list[str]:
        policy = self.policy()
        return self.reach.joined(policy) if policy else []

    def peers(self) -> dict[str, Service]:
        joined = set(self.networks())
        return {
            name: service
            for name, service in self._services.items()
            if service is not self and not joined.isdisjoint(service.networks())
        }

    def on_traffic(self) -> None:
        self.machine.used_at = time.monotonic()

    async def guest_setup(self) -> GuestSetup:
        return await self._proxy.guest_setup(self.tenant)

    async def serve(self, guest: Guest) -> None:
        """Until that guest ends. Meanwhile the kernel keeps what it sends."""
        await self._read_policy_once()
        await self._proxy.settings.ensure(self.reach.allow)
        await self.gateway.serve(guest.vmm.listeners)

    async def wake(self) -> None:
        self.on_traffic()
        try:
            await self.machine.wake()
        except FirecellError as error:
            over_a_limit = error.code == "limit_reached"
            raise OutageError(_NO_ROOM if over_a_limit else _UNAVAILABLE) from None

    async def connect(self, port: int, pace: Pace, *, localhost: bool) -> Stream:
        """To a server in the guest, which is woken. Raises OutageError."""

        async def invite(token: bytes) -> None:
            await self.machine.ask(lambda agent: agent.connect(port, token, localhost=localhost))

        self.on_traffic()
        try:
            return await self.gateway.arrivals.expect(invite, pace)
        except RefusedError as error:
            if error.reason != "not_listening":
                raise OutageError("the machine can take no more connections") from None
            where = "" if localhost else ", except perhaps on its own localhost"
            raise OutageError(f"nothing listens on port {port} in the machine{where}") from None
        except FirecellError:
            raise OutageError(_UNAVAILABLE) from None
