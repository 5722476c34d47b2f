"""A person's pause, with a real store, against a hostile guest and against tools."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from sandbox_core.api import Caller
from sandbox_core.api.base import Rank
from sandbox_core.api.machines import DestroyMachine
from sandbox_core.api.reports import StopJob
from sandbox_core.daemon.call import Call
from sandbox_core.daemon.handlers.machines import destroy_machine
from sandbox_core.daemon.handlers.outputs import stop_job
from sandbox_core.daemon.upkeep.chores import MachineChores
from sandbox_core.engines.bundle import Manifest
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.machines import replacing
from sandbox_core.machines.jobs.job import Job
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.saver import Saver
from sandbox_core.machines.state import State
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.store import open_store, tables
from tests.sandbox_core.machines.test_jobs import MACHINE

pytestmark = pytest.mark.anyio


class HostileGuest:
    """Its engine obeys. Its agent answers every request with `fault`."""

    def __init__(self):
        self.paused = self.stale = self.has_run = False
        self.fault = RefusedError("failed")
        self.agent = SimpleNamespace(hold_timeouts=self.freeze, requests_under_way=0)
        self.bundle, self.process, self.begin_save = Mock(), Mock(), AsyncMock()
        self.ended_by_reboot = Mock(return_value=False)
        self.is_stalled = AsyncMock(return_value=False)

    async def pause(self):
        self.paused = True

    async def resume(self):
        self.paused, self.has_run = False, True

    async def settle(self, **_):
        await self.resume()
        await self.freeze()

    async def freeze(self, *_, **__):
        raise self.fault


@pytest.fixture
async def machine(tmp_path, monkeypatch):
    """A person has paused it."""
    monkeypatch.setattr(Manifest, "model_validate_json", Mock())
    monkeypatch.setattr("sandbox_core.machines.saver.remove_bundle", AsyncMock())
    async with open_store(tmp_path / "store.sqlite3") as store:
        await store.run(tables.add_machines, [MACHINE], [], None)
        life, engines, states = Lifecycle(MACHINE, store, Mock(), Mock()), Mock(), MagicMock()
        supervisor = Supervisor(life, engines, Mock(), states, AsyncMock(), Mock(), store, Mock())
        supervisor.guest = HostileGuest()
        await supervisor.pause_until_resumed(Rank.OPERATOR)
        saver = Saver(life, supervisor, engines, Mock())
        yield Machine(life, supervisor, saver, Mock(), Mock(), states)


def call_by(caller, **machines):
    registry = SimpleNamespace(get=lambda tenant, name, caller: machines[name])
    return Call("local", AsyncMock(), caller, Mock(), registry, Mock())


@pytest.mark.parametrize("fault", [RefusedError("failed"), UnresponsiveError("no answer")])
async def test_a_guest_that_fails_its_hibernation_is_paused_again(machine, fault):
    guest = machine.supervisor.guest
    guest.fault = fault
    with pytest.raises(FirecellError):
        await machine.saver.hibernate()
    assert guest.has_run
    assert (guest.paused, machine.lifecycle.state) == (True, State.PAUSED)


async def test_only_a_machine_that_no_person_has_paused_is_hibernated_when_idle(machine):
    chores, life = MachineChores(Mock(), Mock(), Mock()), machine.lifecycle
    machine.saver = AsyncMock()
    for rank, hibernations in ((Rank.OPERATOR, 0), (0, 1)):
        await life.set_pause_rank(rank)
        await chores._hibernate_if_idle(machine, life.used_at)
        assert machine.saver.hibernate.await_count == hibernations


async def test_no_tool_puts_a_paused_fork_in_its_parents_place(machine, monkeypatch):
    monkeypatch.setattr(replacing, "replace", AsyncMock())
    parent = Mock(is_leaving=False, open_calls=0, row=MACHINE, holds_work=False)
    request = DestroyMachine(machine="parent", replace_with="box")
    with pytest.raises(FirecellError, match="A person has paused `box`"):
        await destroy_machine(
            call_by(Caller(), parent=parent, box=machine), request, Mock(), Mock()
        )
    replacing.replace.assert_not_awaited()
    operator = call_by(Caller(operator=True), parent=parent, box=machine)
    await destroy_machine(operator, request, Mock(), Mock())
    replacing.replace.assert_awaited_once()


async def test_a_job_that_is_stopped_meanwhile_gets_no_placeholder_from_the_next_daemon(machine):
    records = AsyncMock()
    parts = machine.lifecycle, machine.supervisor, machine.saver, records
    machine.jobs.get = AsyncMock(return_value=Job(SimpleNamespace(name="job-1"), Mock(), *parts))
    await stop_job(call_by(Caller(operator=True), box=machine), StopJob(machine="box", job="job-1"))
    records.set_placeholders_revoked.assert_awaited_once_with("job-1", True)
    assert not machine.supervisor.guest.has_run
