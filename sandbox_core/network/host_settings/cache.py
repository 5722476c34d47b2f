"""Keeping the host's settings up to date. Reading them takes a second or two, so few calls wait."""

import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace

import anyio

from sandbox_core.network.host_settings.file_hosts import with_file_hosts
from sandbox_core.network.host_settings.settings import HostSettings, Proxies

FRESH_S = 300
RETRY_S = 10

_UNREAD = HostSettings(proxies=Proxies.unknown("The host's settings have not been read yet."))


@dataclass(eq=False, repr=False)
class SettingsCache:
    """Each method takes the egress that is about to be used. No index is asked before one is."""

    _read: Callable[[], Awaitable[HostSettings]]
    _start_soon: Callable[[Callable[[], Awaitable[None]]], None]

    def __post_init__(self) -> None:
        self._lock = anyio.Lock()
        self._read_at = -math.inf
        self._has_file_hosts = False
        self.current = _UNREAD

    async def ensure(self, egress: Collection[str] = ()) -> HostSettings:
        """Waits only for what has never been looked at."""
        if self.current is _UNREAD:
            await self.refresh()
        if ("@pip" in egress or "*" in egress) and not self._has_file_hosts:
            async with self._lock:
                if not self._has_file_hosts:
                    self.current = await with_file_hosts(self.current)
                    self._has_file_hosts = True
        return self.current

    async def prepare(self, egress: Collection[str]) -> list[str]:
        """As `ensure`, also trying again for a preset that has a problem. Returns those left."""
        if not egress:
            return []
        if any(entry in self.current.problems for entry in egress):
            await self.refresh(RETRY_S)
        problems = (await self.ensure(egress)).problems
        self._start_soon(self.refresh)
        return [f"{name}: {problems[name]}" for name in (*egress, "proxy") if name in problems]

    async def refresh(self, max_age_s: float = FRESH_S) -> None:
        async with self._lock:
            if anyio.current_time() - self._read_at < max_age_s:
                return
            settings = await self._read()
            if self._has_file_hosts:
                if settings.pip == self.current.pip:  # So that an outage takes away none.
                    known = {"@pip": self.current.presets.get("@pip", ())}
                    settings = replace(settings, presets={**settings.presets, **known})
                settings = await with_file_hosts(settings)
            self.current, self._read_at = settings, anyio.current_time()
