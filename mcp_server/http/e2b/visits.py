"""The requests that are under way inside each sandbox, so that a pause can end them."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

_LEAVING_S = 15


class Visits:
    def __init__(self) -> None:
        # By machine id. Each event is set when its request has ended.
        self._under_way: dict[str, dict[anyio.CancelScope, anyio.Event]] = {}

    @contextmanager
    def visit(self, machine_id: str) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            visits = self._under_way.setdefault(machine_id, {})
            visits[scope] = anyio.Event()
            try:
                yield scope
            finally:
                visits.pop(scope).set()
                if not visits:
                    del self._under_way[machine_id]

    async def end(self, machine_id: str) -> None:
        """It waits for them, since a request may make a last call as it ends."""
        visits = dict(self._under_way.get(machine_id, {}))
        for scope in visits:
            scope.cancel()
        with anyio.move_on_after(_LEAVING_S):
            for ended in visits.values():
                await ended.wait()
