"""A small event loop. asyncio would cost an emulated guest seconds to import."""

import operator
import select
import time
import traceback
from collections.abc import Callable

_DUE = operator.attrgetter("due")


class Timer:
    def __init__(self, due: float, callback: Callable[[], None]) -> None:
        self.due = due
        self.callback = callback


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._timers: set[Timer] = set()

    def watch(self, descriptor: int, events: int, handler: Callable[[], None]) -> None:
        """Handlers must not block, and must bear being called when there is nothing to do."""
        self._epoll.register(descriptor, events)
        self._handlers[descriptor] = handler

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None) is not None:
            self._epoll.unregister(descriptor)

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> Timer:
        timer = Timer(time.monotonic() + delay_s, callback)
        self._timers.add(timer)
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None:
            self._timers.discard(timer)

    def run(self) -> None:
        while True:
            try:
                self._turn()
            except Exception:
                # The kernel panics if its first process ends, which would lose every job.
                traceback.print_exc()

    def _turn(self) -> None:
        timeout_s = None
        if self._timers:
            first = min(self._timers, key=_DUE)
            timeout_s = first.due - time.monotonic()
            if timeout_s <= 0:
                self._timers.remove(first)
                first.callback()
                timeout_s = 0
        for descriptor, _ in self._epoll.poll(timeout_s, 64):
            if (handler := self._handlers.get(descriptor)) is not None:
                handler()
