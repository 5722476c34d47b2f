"""A create whose guest crashes as it starts. The guests here are stand-ins that do only that."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.engines.errors import EngineError
from sandbox_core.machines.provisioning.pool import Pool
from sandbox_core.machines.provisioning.provisioner import Provisioner
from sandbox_core.machines.provisioning.templates import GuestSpec

pytestmark = pytest.mark.anyio


def provisioner_of(*guests):
    template = SimpleNamespace(key="key", restore=AsyncMock(side_effect=guests))
    templates = AsyncMock(**{"get.return_value": template})
    return Provisioner(AsyncMock(), templates, Pool(0), None), templates


def crashing():
    return AsyncMock(**{"settle.side_effect": EngineError("the VMM has ended")})


async def create(provisioner):
    return await provisioner.new_guest(
        GuestSpec("local", "base", None, {}), "name", ignore_progress
    )


async def test_one_crash_costs_neither_the_call_nor_the_template():
    crashed, sound = crashing(), AsyncMock()
    provisioner, templates = provisioner_of(crashed, sound)
    assert await create(provisioner) is sound
    assert (crashed.destroy.await_count, templates.discard_if_current.await_count) == (1, 0)


async def test_two_are_blamed_on_the_template():
    provisioner, templates = provisioner_of(crashing(), crashing())
    with pytest.raises(EngineError):
        await create(provisioner)
    assert templates.discard_if_current.await_count == 1
