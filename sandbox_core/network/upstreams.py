"""The connections to servers that one client's requests share."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, closing

import anyio
from anyio.abc import TaskGroup

from policies.network.route import DeniedError
from sandbox_core.concurrency.tasks import Work, first_of
from sandbox_core.network.http import HTTP2, OutageError, RelayHooks
from sandbox_core.network.http1 import Http1Server
from sandbox_core.network.http2.connection import Http2Connection, Http2Stream
from sandbox_core.network.http2.sides import Http2Server, outage
from sandbox_core.network.streams import Stream

SETTINGS_TIMEOUT_S = 20


class Upstreams:
    """Of those that no request uses, only the last is kept."""

    def __init__(self) -> None:
        self._kept: tuple[Hashable, Http1Server | Http2Connection] | None = None
        self._dialling = anyio.Lock(fast_acquire=True)
        self._failure: Exception | None = None
        self._streams: set[Stream] = set()
        self._tasks: TaskGroup

    async def during(self, work: Work) -> None:
        """Run it, and then close them all."""

        async def host() -> None:
            async with anyio.create_task_group() as self._tasks:
                await anyio.sleep_forever()

        try:
            await first_of(host, work)
        finally:
            self.drop()
            for stream in self._streams:
                stream.close()

    @asynccontextmanager
    async def use(
        self, key: Hashable, hooks: RelayHooks
    ) -> AsyncIterator[Http1Server | Http2Server]:
        server = await self._take(key, hooks)
        if isinstance(server, Http1Server):
            try:
                yield server
            except BaseException:
                server.close()
                raise
            if server.go_again():
                self._keep(key, server)
            else:
                server.close()
            return
        try:
            with closing(Http2Stream(server)) as stream:
                yield Http2Server(stream, server.scheme)
        finally:
            self._end_if_unused(server)

    def drop(self) -> None:
        kept, self._kept = self._kept, None
        if kept and isinstance(kept[1], Http1Server):
            kept[1].close()
        elif kept and isinstance(kept[1], Http2Connection):
            self._end_if_unused(kept[1])

    def _keep(self, key: Hashable, server: Http1Server | Http2Connection) -> None:
        self.drop()
        self._kept = key, server

    def _end_if_unused(self, server: Http2Connection) -> None:
        if not server.streams and not (self._kept and self._kept[1] is server):
            server.end(EOFError())

    async def _take(self, key: Hashable, hooks: RelayHooks) -> Http1Server | Http2Connection:
        """One at a time, since requests that come together can share what the first one dials."""
        earlier = self._failure
        async with self._dialling:
            if self._failure and self._failure is not earlier:
                raise self._failure  # Or each would wait for the timeouts of all before it.
            if self._kept and self._kept[0] == key:
                server = self._kept[1]
                if isinstance(server, Http2Connection) and server.has_room:
                    return server
                if isinstance(server, Http1Server) and server.stream.is_quiet():
                    self._kept = None
                    return server
            self.drop()
            try:
                return await self._dial(key, hooks)
            except (DeniedError, OutageError) as error:
                self._failure = error
                raise

    async def _dial(self, key: Hashable, hooks: RelayHooks) -> Http1Server | Http2Connection:
        stream = await hooks.connect()
        if stream.protocol != HTTP2:
            return Http1Server(stream)
        self._streams.add(stream)
        server = Http2Connection(stream, None)
        self._tasks.start_soon(self._run, server, stream)
        self._keep(key, server)
        with anyio.move_on_after(SETTINGS_TIMEOUT_S):
            await server.wait_for_settings()
        if not server.has_room:
            failure = server.failure or TimeoutError()
            raise failure if isinstance(failure, DeniedError) else outage(failure)
        return server

    async def _run(self, server: Http2Connection, stream: Stream) -> None:
        await server.run()
        self._streams.remove(stream)
        stream.linger()
        stream.close()
