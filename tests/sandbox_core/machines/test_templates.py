import pytest

from sandbox_core.machines.provisioning.templates import (
    MAX_TEMPLATES_PER_TENANT,
    UNUSED_FOR_S,
    Templates,
)
from sandbox_core.store import tables
from sandbox_core.store.store import open_store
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
