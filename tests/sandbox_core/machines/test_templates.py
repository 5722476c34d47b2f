import secrets
import time
from contextlib import asynccontextmanager
from unittest.mock import DEFAULT, AsyncMock, Mock

import anyio
import pytest
from anyio import from_thread

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.engines.errors import EngineError
from sandbox_core.machines.provisioning.readiness import Ready
from sandbox_core.machines.provisioning.templates import (
    MAX_TEMPLATES_PER_TENANT,
    UNUSED_FOR_S,
    GuestSpec,
    Templates,
)
from sandbox_core.store import open_store, tables
from sandbox_core.system.process import host_boot

pytestmark = pytest.mark.anyio

NOW = 10 * UNUSED_FOR_S


async def kept_of(home, rows):
    async with open_store(home.store) as store:
        for name, tenant, boot, age_s in rows:
            (home.bundles / name).mkdir(parents=True)
            await store.run(
                tables.put_template, tables.TemplateRow(name, tenant, name, boot, NOW - age_s)
            )
        templates = Templates(home, store, background=None)
        loaded = await templates.load()
        await templates.evict(NOW)
        kept = {row.key for row in await store.run(tables.templates)}
    assert {path.name for path in home.bundles.iterdir()} & loaded == kept
    return kept


async def test_templates_go_when_unused_or_from_before_a_reboot(home):
    rows = [
        ("fresh", "local", host_boot(), UNUSED_FOR_S - 1),
        ("unused", "local", host_boot(), UNUSED_FOR_S + 1),
        ("rebooted", "local", "another boot", 1),
    ]
    assert await kept_of(home.home, rows) == {"fresh"}


async def test_a_tenant_keeps_its_most_lately_used(home):
    rows = [(f"t{n}", "local", host_boot(), 1000 + n) for n in range(MAX_TEMPLATES_PER_TENANT + 2)]
    kept = await kept_of(home.home, [*rows, ("theirs", "other", host_boot(), 9000)])
    assert kept == {"theirs", *(f"t{n}" for n in range(MAX_TEMPLATES_PER_TENANT))}


@asynccontextmanager
async def with_a_stand_in_engine(home):
    """For what happens around a boot. Gives a way to open the templates, as a new daemon does."""
    guest = AsyncMock(**{"agent.start.return_value": Mock(end=Mock(exit_code=0))})
    guest.save_as_template.side_effect = lambda bundle: bundle.path.mkdir(parents=True)
    engine = Mock(boot=AsyncMock(return_value=guest))
    engine.unused_bundle = lambda: Bundle(home.bundles / secrets.token_hex(8))
    async with open_store(home.store) as store, anyio.create_task_group() as tasks:

        async def opened():
            templates = Templates(home, store, Background(tasks))
            await templates.load()
            return templates

        with anyio.fail_after(60):
            yield opened, engine


async def get(templates, engine, progress=ignore_progress):
    spec = GuestSpec("local", "base", Size(vcpus=1, memory_mib=256, disk_gib=1), None)
    return await templates.get(spec, Ready(Mock(), "kit", engine), progress)


async def test_one_that_is_evicted_while_its_manifest_is_read_is_made_again(home):
    async with with_a_stand_in_engine(home.home) as (opened, engine):
        stored = await get(await opened(), engine)
        templates = await opened()

        def evict_once(*_):
            engine.manifest.side_effect = None
            from_thread.run(templates.evict, time.time() + 2 * UNUSED_FOR_S)

        engine.manifest.side_effect = evict_once
        made = await get(templates, engine)
        assert (stored.bundle.path.exists(), made.bundle.path.exists()) == (False, True)
        assert await get(templates, engine) is made
        assert engine.boot.await_count == 2


async def test_a_boot_goes_on_when_its_caller_gives_up(home):
    async with with_a_stand_in_engine(home.home) as (opened, engine):
        templates = await opened()
        with pytest.raises(ConnectionError):
            await get(templates, engine, AsyncMock(side_effect=ConnectionError))
        assert (await get(templates, engine)).bundle.path.exists()
        assert engine.boot.await_count == 1


async def test_a_boot_that_fails_is_reported_and_the_next_call_tries_again(home):
    async with with_a_stand_in_engine(home.home) as (opened, engine):
        templates = await opened()
        engine.boot.side_effect = [EngineError("no boot"), DEFAULT]
        with pytest.raises(EngineError, match="no boot"):
            await get(templates, engine)
        assert (await get(templates, engine)).bundle.path.exists()


async def test_removing_a_tenant_ends_its_boot(home):
    async with with_a_stand_in_engine(home.home) as (opened, engine):
        templates, began, ended = await opened(), anyio.Event(), anyio.Event()

        async def boot(*_):
            began.set()
            try:
                await anyio.sleep_forever()
            finally:
                ended.set()

        engine.boot.side_effect = boot
        with pytest.raises(ConnectionError):
            await get(templates, engine, AsyncMock(side_effect=ConnectionError))
        await began.wait()
        await templates.forget("other")
        assert not ended.is_set()
        await templates.forget("local")
        assert ended.is_set()
