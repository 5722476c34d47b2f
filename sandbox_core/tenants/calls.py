"""The calls that each tenant has under way, so that removing it can end them."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from sandbox_core.errors import FirecellError, not_ready


class TenantCalls:
    def __init__(self) -> None:
        self._calls: dict[anyio.CancelScope, tuple[str, anyio.Event]] = {}
        self._barred: set[str] = set()

    @contextmanager
    def call(self, tenant: str) -> Iterator[None]:
        self._check(tenant)
        ended = anyio.Event()
        with anyio.CancelScope() as scope:
            self._calls[scope] = tenant, ended
            try:
                yield
            finally:
                del self._calls[scope]
                ended.set()
        if scope.cancelled_caught:
            raise _being_removed()

    @asynccontextmanager
    async def barring(self, tenant: str) -> AsyncIterator[None]:
        """The block begins when the tenant's calls have ended, and no other begins within it."""
        self._check(tenant)
        self._barred.add(tenant)
        try:
            calls = {scope: end for scope, (whose, end) in self._calls.items() if whose == tenant}
            for scope in calls:
                scope.cancel()
            for ended in calls.values():
                await ended.wait()
            yield
        finally:
            self._barred.remove(tenant)

    def _check(self, tenant: str) -> None:
        if tenant in self._barred:
            raise _being_removed()


def _being_removed() -> FirecellError:
    return not_ready("The operator is removing this tenant.")
