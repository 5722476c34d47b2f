"""A lock for each key, which takes no room while nobody holds it."""

from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import anyio

_Key = TypeVar("_Key", bound=Hashable)


class KeyedLock(Generic[_Key]):
    def __init__(self) -> None:
        self._locks: WeakValueDictionary[_Key, anyio.Lock] = WeakValueDictionary()

    def hold(self, key: _Key) -> anyio.Lock:
        """For `async with`."""
        return self._locks.setdefault(key, anyio.Lock(fast_acquire=True))
