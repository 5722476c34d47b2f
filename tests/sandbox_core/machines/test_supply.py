"""A create whose guest crashes as it starts. The guests here are stand-ins that do only that."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sandbox_core.machines.pool import Pool
from sandbox_core.machines.supply import Order, Supply
from sandbox_core.progress import ignore_progress
from sandbox_core.vmm.errors import VmmError

pytestmark = pytest.mark.anyio


def supply_of(*guests):
    template = SimpleNamespace(key="key", restore=AsyncMock(side_effect=guests))
    return Supply(AsyncMock(), AsyncMock(**{"get.return_value": template}), Pool(0))


def crashing():
    return AsyncMock(**{"settle.side_effect": VmmError("the VMM has ended")})


async def create(supply):
    return await supply.new_guest(Order("local", "base", None, {}), "name", ignore_progress)


async def test_one_crash_costs_neither_the_call_nor_the_template():
    crashed, sound = crashing(), AsyncMock()
    supply = supply_of(crashed, sound)
    assert await create(supply) is sound
    assert (crashed.destroy.await_count, supply.templates.discard_if_current.await_count) == (1, 0)


async def test_two_are_blamed_on_the_template():
    supply = supply_of(crashing(), crashing())
    with pytest.raises(VmmError):
        await create(supply)
    assert supply.templates.discard_if_current.await_count == 1
