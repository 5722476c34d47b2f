"""A lock for each key, which takes no room while nobody holds it."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import anyio

_Key = TypeVar("_Key", bound=Hashable)


class _Entry:
    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)


class KeyedLock(Generic[_Key]):
    def __init__(self) -> None:
        self._entries: WeakValueDictionary[_Key, _Entry] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, key: _Key) -> AsyncIterator[None]:
        entry = self._entries.setdefault(key, _Entry())
        async with entry.lock:
            yield
