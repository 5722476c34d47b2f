from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest

from policies.network.presets import Source
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.network.host_settings import HostSettings, SettingsCache, cache
from sandbox_core.network.host_settings.cache import FRESH_S, RETRY_S
from sandbox_core.network.host_settings.managers import PresetSettings

pytestmark = pytest.mark.anyio

INDEX, MOVED, FILES = (Source(f"{name}.test", 443, True) for name in ("index", "moved", "files"))


def with_index(source):
    indexed = {"@pip": PresetSettings(sources=[source])}
    return HostSettings(presets={"@pip": (source,)}, indexed=indexed)


class World:
    def __init__(self):
        self.now_s = 0
        self.settings = with_index(INDEX)
        self.file_hosts = (FILES,)
        self.calls = []
        self.deferred = []
        self.cache = SettingsCache(self.read, self.deferred.append)

    async def read(self):
        self.calls.append("read")
        await anyio.lowlevel.checkpoint()
        return self.settings

    async def with_file_hosts(self, settings):
        self.calls.append("index")
        await anyio.lowlevel.checkpoint()
        return replace(settings, presets={"@pip": (*settings.presets["@pip"], *self.file_hosts)})

    async def run_deferred(self):
        while self.deferred:
            await self.deferred.pop()()


@pytest.fixture
async def world(monkeypatch):
    world = World()
    clock = SimpleNamespace(Lock=anyio.Lock, current_time=lambda: world.now_s)
    monkeypatch.setattr(cache, "anyio", clock)
    monkeypatch.setattr(cache, "with_file_hosts", world.with_file_hosts)
    return world


async def test_nothing_goes_directly_before_the_settings_are_read(world):
    with pytest.raises(OSError, match="not been read"):
        world.cache.current.proxy_for("example.com", 443, plain_http=False)
    assert (await world.cache.ensure()).proxy_for("example.com", 443, plain_http=False) is None


async def test_callers_at_once_share_one_reading(world):
    await all_of(*[lambda: world.cache.ensure(["@pip"])] * 3)
    assert world.calls == ["read", "index"]


@pytest.mark.parametrize("entry", ["@pip", "*"])
async def test_no_index_is_asked_before_egress_needs_it(world, entry):
    await world.cache.prepare([])
    assert world.calls == []
    await world.cache.prepare(["@npm", "example.com"])
    assert world.calls == ["read"]
    await world.cache.prepare([entry])
    assert world.cache.current.presets["@pip"] == (INDEX, FILES)


async def test_stale_settings_are_read_again_without_making_the_caller_wait(world):
    await world.cache.ensure()
    world.settings = with_index(MOVED)
    for world.now_s, source in ((FRESH_S - 1, INDEX), (FRESH_S, MOVED)):
        await world.cache.prepare(["@npm"])
        assert world.cache.current.presets["@pip"] == (INDEX,)
        await world.run_deferred()
        assert world.cache.current.presets["@pip"] == (source,)


async def test_preset_with_a_problem_is_tried_again_when_it_is_asked_for(world):
    world.settings = HostSettings(problems={"@npm": "No npm.", "proxy": "SOCKS."})
    assert await world.cache.prepare(["@npm"]) == ["@npm: No npm.", "proxy: SOCKS."]
    world.settings = HostSettings()
    world.now_s = RETRY_S - 1
    assert await world.cache.prepare(["@npm"])
    world.now_s = RETRY_S
    assert await world.cache.prepare(["@apt"]) == ["proxy: SOCKS."]
    assert await world.cache.prepare(["@npm"]) == []


@pytest.mark.parametrize(("index", "sources"), [(INDEX, (INDEX, FILES)), (MOVED, (MOVED,))])
async def test_file_hosts_outlast_an_outage_but_not_their_index(world, index, sources):
    await world.cache.prepare(["@pip"])
    world.settings, world.file_hosts, world.now_s = with_index(index), (), FRESH_S
    await world.run_deferred()
    assert world.calls == ["read", "index"] * 2
    assert world.cache.current.presets["@pip"] == sources


async def test_only_a_machine_with_its_preset_waits_for_a_slow_tool(world):
    asked, may_answer, ready = anyio.Event(), anyio.Event(), []

    async def ask_maven():
        asked.set()
        await may_answer.wait()
        return HostSettings(presets={"@maven": (MOVED,)}, guest_files={"maven.xml": "its"})

    settings = SettingsCache(world.read, world.deferred.append, {"@maven": ask_maven})

    async def create(entry):
        await settings.prepare([entry])
        ready.append(entry)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(settings.refresh)
        await asked.wait()
        tasks.start_soon(create, "@maven")
        await create("@pip")
        assert ready == ["@pip"]
        may_answer.set()
    assert settings.current.presets == {"@pip": (INDEX, FILES), "@maven": (MOVED,)}
    assert settings.current.guest_files == {"maven.xml": "its"}


async def test_a_tool_is_asked_again_only_once_a_machine_has_had_its_preset(world):
    async def ask_maven():
        world.calls.append("maven")
        return HostSettings()

    settings = SettingsCache(world.read, world.deferred.append, {"@maven": ask_maven})
    for entry, times in (("@npm", 1), ("@npm", 1), ("@maven", 2), ("@npm", 3)):
        world.now_s += FRESH_S
        await settings.prepare([entry])
        await world.run_deferred()
        assert world.calls.count("maven") == times
