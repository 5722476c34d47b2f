"""The async API."""

import builtins
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from policies.names import LOCAL_TENANT, NAME_RULE, is_name
from sandbox_core.api import jobs, machines, networks, saving
from sandbox_core.api.machines import ListMachines, MachineList
from sandbox_core.client.code import AsyncCode
from sandbox_core.client.files import AsyncFiles
from sandbox_core.client.transport import ClientTransport
from sandbox_core.client.waiting import clean_up, run_to_end
from sandbox_core.errors import FirecellError, invalid_argument, not_ready


@dataclass(frozen=True, kw_only=True)
class ExecResult:
    """As the tool `exec` gives it. Its text is sanitized, and is still only a guest's word."""

    status: str
    exit_code: int | None
    stdout: str
    stderr: str
    # Whether the middle of long output is left out. For all of it, use `run`.
    is_cut: bool
    duration_ms: int
    rolled_back: bool
    effects: Mapping[str, Any]
    notes: Sequence[str]

    @property
    def ok(self) -> bool:
        return self.status == "exited" and self.exit_code == 0


class _Named(Protocol):
    name: str


class AsyncMachine(AsyncCode, AsyncFiles):
    """One machine. Leaving it as a context manager destroys it."""

    def __init__(self, transport: ClientTransport, name: str) -> None:
        """Get one from AsyncFirecell, or by forking."""
        self._transport = transport
        self.name = name

    def __repr__(self) -> str:
        return f"<AsyncMachine {self.name}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await clean_up(self.destroy)

    async def exec(
        self,
        command: str,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | None = None,
        user: str = "agent",
        shell: str | None = None,
        timeout_s: float = 600,
        credentials: Sequence[str] | None = None,
        rollback: Literal["never", "on_failure", "always"] = "never",
    ) -> ExecResult:
        """Run a bash command to its end. One that fails is a normal result. Cancelling kills it."""
        request = jobs.Exec.parse(
            {
                "machine": self.name,
                "command": command,
                "cwd": cwd,
                "env": env,
                "stdin": stdin,
                "user": user,
                "shell": shell,
                "timeout_s": timeout_s,
                "credentials": credentials,
                "rollback": rollback,
            }
        )
        result = await run_to_end(self._transport, request)
        return ExecResult(
            status=result.status,
            exit_code=result.exit_code,
            stdout=result.stdout,
            stderr=result.stderr,
            is_cut=result.stdout_gap is not None or result.stderr_gap is not None,
            duration_ms=result.duration_ms,
            rolled_back=result.rolled_back,
            effects=result.effects.model_dump(),
            notes=result.notes,
        )

    async def info(self) -> machines.ListedMachine:
        """Its state, size, labels, jobs and checkpoints, as `list_machines` gives them."""
        return await self._call(machines.GetMachine)

    async def fork(self, name: str | None = None) -> "AsyncMachine":
        """A live copy, with its files, memory and processes."""
        return (await self.forks(1, name))[0]

    async def forks(self, count: int, name: str | None = None) -> builtins.list["AsyncMachine"]:
        """Copies of one moment, all or none. Several get `name` with -1, -2 and so on."""
        made = await self._call(saving.Fork, name=name, count=count)
        return [AsyncMachine(self._transport, each) for each in made.machines]

    async def checkpoint(self, name: str) -> None:
        """Save its files, memory and processes, for `restore`."""
        await self._call(saving.Checkpoint, name=name)

    async def restore(self, name: str) -> None:
        """Go back to a checkpoint, which stays."""
        await self._call(saving.RestoreCheckpoint, name=name)

    async def delete_checkpoint(self, name: str) -> None:
        await self._call(saving.DeleteSavedState, name=name)

    async def save_snapshot(self, name: str) -> None:
        """Save it as a starting point, for `from_snapshot`, that outlives it."""
        await self._call(saving.SaveSnapshot, name=name)

    async def suspend(self, *, hibernate: bool = False) -> None:
        """Stop its processes until it is next used. To `hibernate` also frees its memory."""
        await self._call(saving.SuspendMachine, hibernate=hibernate)

    async def set_egress(self, allow: Sequence[str]) -> None:
        """Replace the list of what it may reach. An empty one cuts everything."""
        await self._call(networks.SetEgress, allow=allow)

    async def set_networks(self, names: Sequence[str]) -> builtins.list[str]:
        """Replace the networks that it is on, and return the services that it then reaches."""
        return (await self._call(networks.SetNetworks, networks=names)).peers

    async def expose(self, port: int) -> str:
        """A URL for the HTTP or WebSocket server on one of its ports."""
        url = (await self._call(networks.ExposePort, port=port)).url
        assert url is not None
        return url

    async def unexpose(self, port: int) -> None:
        await self._call(networks.ExposePort, port=port, close=True)

    async def extend(self, lifetime_s: int) -> None:
        """Have it expire this long from now."""
        await self._call(machines.ExtendMachine, lifetime_s=lifetime_s)

    async def destroy(self) -> None:
        """A machine that has gone already is no error."""
        try:
            await self._transport.call(machines.DestroyMachine(machine=self.name))
        except FirecellError as error:
            if error.code != "not_found":
                raise

    async def replace_with(self, fork: _Named) -> None:
        """Destroy it, and give its name and exposed URLs to one of its forks.

        This object then stands for that fork, and `fork` for nothing.
        """
        await self._call(machines.DestroyMachine, replace_with=fork.name)


class AsyncFirecell:
    """Where machines come from. Every call raises FirecellError if it cannot be carried out."""

    def __init__(
        self, url: str | None = None, *, token: str | None = None, tenant: str | None = None
    ) -> None:
        """With a `url`, a `firecell serve` and the tenant of `token`. Without, this host."""
        if (token if url is None else tenant) is not None:
            raise invalid_argument("Give `token` only with `url`, and `tenant` only without it.")
        if tenant is not None and not is_name(tenant):
            raise invalid_argument(f"For `tenant`, use {NAME_RULE}.")
        self._transport = _transport_to(url, token, tenant or LOCAL_TENANT)

    async def create(
        self,
        name: str | None = None,
        *,
        image: str | None = None,
        from_snapshot: str | None = None,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_gib: int | None = None,
        egress: Sequence[str] | None = None,
        egress_ceiling: Sequence[str] | None = None,
        lifetime_s: int | None = None,
        persistent: bool = False,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> AsyncMachine:
        """As the tool `create_isolated_machine`."""
        request = machines.CreateMachine.parse(
            {
                "name": name,
                "image": image,
                "from_snapshot": from_snapshot,
                "vcpus": vcpus,
                "memory_mib": memory_mib,
                "disk_gib": disk_gib,
                "egress": egress,
                "egress_ceiling": egress_ceiling,
                "lifetime_s": lifetime_s,
                "persistent": persistent or None,
                "env": env,
                "labels": labels,
            }
        )
        return AsyncMachine(self._transport, (await self._transport.call(request)).machine)

    async def get(self, name: str) -> AsyncMachine:
        """A machine that exists."""
        await self._transport.call(machines.GetMachine.parse({"machine": name}))
        return AsyncMachine(self._transport, name)

    async def machines(self, *, labels: Mapping[str, str] | None = None) -> list[AsyncMachine]:
        """All of them, or those that have all these `labels`."""
        listed = await self.info(labels=labels)
        return [AsyncMachine(self._transport, each.machine) for each in listed.machines]

    async def info(self, *, labels: Mapping[str, str] | None = None) -> MachineList:
        """As the tool `list_machines`: also the images, the snapshots, and what policy offers."""
        return await self._transport.call(ListMachines.parse({"labels": labels}))

    async def delete_snapshot(self, name: str) -> None:
        await self._transport.call(saving.DeleteSavedState.parse({"name": name}))


def _transport_to(url: str | None, token: str | None, tenant: str) -> ClientTransport:
    # Imported here, since only Linux has what the local one needs.
    if url is not None:
        from sandbox_core.client.remote import RemoteTransport

        return RemoteTransport(url, token)
    if sys.platform != "linux":
        raise not_ready("Machines need a Linux host. Give the `url` of one.")
    from sandbox_core.client.local import LocalTransport

    return LocalTransport(tenant)
