"""The listener by itself, with limits that are quick to reach."""

import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
import pytest

from mcp_server.http.connections import HEAD_TIMEOUT_S, CappedListener
from mcp_server.http.running import make_http_server
from sandbox_core.system.addresses import Address
from tests.support.clock import on_a_clock

pytestmark = pytest.mark.timeout(60)
on_a_fast_clock = on_a_clock(0.03)


class App:
    """`/endless` writes until its client is cut. Any other path answers when it is released."""

    def __init__(self):
        self.entered, self.released, self.cut = anyio.Semaphore(0), anyio.Event(), anyio.Event()

    async def __call__(self, scope, receive, send):
        scope["state"]["is_admitted"] = scope["path"] == "/"
        await send({"type": "http.response.start", "status": 200})
        self.entered.release()
        if scope["path"] != "/endless":
            await self.released.wait()
            return await send({"type": "http.response.body", "body": b"done"})
        await receive()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._pour, send)
            await receive()
            tasks.cancel_scope.cancel()
        return self.cut.set()

    async def _pour(self, send):
        while True:
            await send({"type": "http.response.body", "body": bytes(2**20), "more_body": True})
            await anyio.lowlevel.checkpoint()


@asynccontextmanager
async def listening(tls=None, most=100):
    app = App()
    with CappedListener(Address("127.0.0.1", 0).listen(), most) as listener:
        async with anyio.create_task_group() as tasks, AsyncExitStack() as clients:
            server = make_http_server(partial(listener.serve, app), tls)
            tasks.start_soon(server.serve, [listener])

            async def connect(path=None):
                client = await clients.enter_async_context(
                    await anyio.connect_tcp(*listener.getsockname())
                )
                if path is not None:
                    await client.send(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
                    await app.entered.acquire()
                return client

            yield app, connect
            app.released.set()
            server.should_exit = True


async def read_to_the_end(client):
    while True:
        await client.receive()


async def is_cut(client):
    with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
        await read_to_the_end(client)
    return True


@on_a_clock(10)  # So that no deadline passes.
async def test_idle_and_unadmitted_connections_make_room_and_admitted_ones_never_do():
    async with listening(most=3) as (app, connect):
        busy, idle = [await connect("/")], [await connect("/endless"), await connect()]
        for oldest in idle:
            busy.append(await connect("/"))
            assert await is_cut(oldest)
        assert await is_cut(await connect())
        app.released.set()
        for client in busy:
            while b"done" not in await client.receive():
                pass


@on_a_fast_clock
async def test_a_client_that_does_not_read_is_cut():
    async with listening() as (app, connect):
        client = await connect("/endless")
        assert (await client.receive()).startswith(b"HTTP/1.1 200")
        await app.cut.wait()


@on_a_fast_clock
async def test_a_handshake_that_never_comes_is_cut():
    async with listening(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)) as (_, connect):
        assert await is_cut(await connect())


@on_a_fast_clock
async def test_a_slow_head_is_cut_also_after_a_request_but_a_slow_answer_is_not():
    async with listening() as (app, connect):
        waiting, slow = await connect("/"), await connect()
        await slow.send(b"GET / HT")
        assert await is_cut(slow)
        await anyio.sleep(HEAD_TIMEOUT_S)
        app.released.set()
        while b"done" not in await waiting.receive():
            pass
        await waiting.send(b"GET / HT")
        assert await is_cut(waiting)
