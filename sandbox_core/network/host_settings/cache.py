"""Keeping the host's settings up to date. Reading them takes a second or two, so few calls wait."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import anyio

from policies.network.presets import MIRROR_PRESETS
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.config import Config
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings.file_hosts import with_file_hosts
from sandbox_core.network.host_settings.reading import read_host_settings
from sandbox_core.network.host_settings.settings import HostSettings, Proxies

FRESH_S = 300
RETRY_S = 10

# The base image has their tools, so every machine gets their settings.
_FOR_BASE = ("@apt", "@npm", "@pip")
_UNREAD = HostSettings(proxies=Proxies.unknown("The host's settings have not been read yet."))

Reader = Callable[[], Awaitable[HostSettings]]
StartSoon = Callable[[Callable[[], Awaitable[None]]], None]


@dataclass(eq=False, repr=False)
class SettingsCache:
    """Each method takes the egress that is about to be used. No index is asked before one is."""

    _read: Reader
    _start_soon: StartSoon
    # By preset, those that `_read` leaves out. Only a machine with that preset waits for one.
    _read_apart: Mapping[str, Reader] = field(default_factory=dict)

    @classmethod
    def of_host(
        cls, home: Home, cache: Cache, config: Config, start_soon: StartSoon
    ) -> "SettingsCache":
        read = partial(read_host_settings, home, cache, config)
        apart = {name: partial(read, [name]) for name in MIRROR_PRESETS if name not in _FOR_BASE}
        return cls(partial(read, _FOR_BASE), start_soon, apart)

    def __post_init__(self) -> None:
        self._main = _Part(self._read, self._join)
        self._apart = {name: _Part(read, self._join) for name, read in self._read_apart.items()}
        self._in_use = {self._main}
        self.current = _UNREAD

    async def ensure(self, egress: Collection[str] = ()) -> HostSettings:
        """Waits only for what has never been looked at."""
        self._in_use.update(parts := self._parts(egress))
        if lacking := [part for part in parts if not part.is_ready_for(egress)]:
            await all_of(*(partial(part.ensure, egress) for part in lacking))
        return self.current

    async def prepare(self, egress: Collection[str]) -> list[str]:
        """As `ensure`, also trying again for a preset that has a problem. Returns those left."""
        if not egress:
            return []
        for part in self._parts(egress):
            if any(entry in part.settings.problems for entry in egress):
                await part.refresh(RETRY_S)
        problems = (await self.ensure(egress)).problems
        self._start_soon(self.refresh)
        return [f"{name}: {problems[name]}" for name in (*egress, "proxy") if name in problems]

    async def refresh(self) -> None:
        """In turn, to spare the processors. One not in use is read once, for refusals to name."""
        for part in (self._main, *self._apart.values()):
            await part.refresh(FRESH_S if part in self._in_use else math.inf)

    def _parts(self, egress: Collection[str]) -> list["_Part"]:
        return [self._main, *(self._apart[name] for name in _among(self._apart, egress))]

    def _join(self) -> None:
        others = (part.settings for part in self._apart.values())
        self.current = reduce(HostSettings.with_presets_of, others, self._main.settings)


def _among(presets: Iterable[str], egress: Collection[str]) -> list[str]:
    return [name for name in presets if name in egress or "*" in egress]


class _Part:
    """What one reader gives."""

    def __init__(self, read: Reader, on_change: Callable[[], None]) -> None:
        self._read = read
        self._on_change = on_change
        self._lock = anyio.Lock()
        self._read_at = -math.inf
        self._has_file_hosts = False
        self.settings = _UNREAD

    def is_ready_for(self, egress: Collection[str]) -> bool:
        needs_file_hosts = not self._has_file_hosts and _among(self.settings.indexed, egress)
        return self.settings is not _UNREAD and not needs_file_hosts

    async def ensure(self, egress: Collection[str]) -> None:
        if self.settings is _UNREAD:
            await self.refresh(FRESH_S)
        if not self.is_ready_for(egress):
            async with self._lock:
                if not self._has_file_hosts:
                    self.settings = await with_file_hosts(self.settings)
                    self._has_file_hosts = True
                    self._on_change()

    async def refresh(self, max_age_s: float) -> None:
        async with self._lock:
            if anyio.current_time() - self._read_at < max_age_s:
                return
            settings, before = await self._read(), self.settings
            if self._has_file_hosts:
                if settings.indexed == before.indexed:  # So that an outage takes away none.
                    known = {name: before.presets[name] for name in settings.indexed}
                    settings = replace(settings, presets={**settings.presets, **known})
                settings = await with_file_hosts(settings)
            self.settings, self._read_at = settings, anyio.current_time()
            self._on_change()
