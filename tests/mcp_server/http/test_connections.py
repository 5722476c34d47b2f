"""The listener by itself, with limits that are quick to reach."""

import ssl
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
import uvicorn

from mcp_server.http import connections
from sandbox_core.system.addresses import Address

pytestmark = pytest.mark.anyio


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
async def listening(tls=None):
    app = App()
    config = uvicorn.Config(app, interface="asgi3", ws="none", log_config=None)
    config.load()
    with anyio.fail_after(30), Address("127.0.0.1", 0).listen() as listener:
        async with anyio.create_task_group() as tasks, AsyncExitStack() as clients:
            door = connections.Connections(uvicorn.Server(config), tls)
            tasks.start_soon(door.accept_all, listener, tasks)

            async def connect(path=None):
                client = await clients.enter_async_context(
                    await anyio.connect_tcp(*listener.getsockname())
                )
                if path is not None:
                    await client.send(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
                    await app.entered.acquire()
                return client

            yield app, connect
            tasks.cancel_scope.cancel()


async def read_to_the_end(client):
    while True:
        await client.receive()


async def is_cut(client):
    with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
        await read_to_the_end(client)
    return True


async def test_idle_and_unadmitted_connections_make_room_and_admitted_ones_never_do(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 600)
    async with listening() as (app, connect):
        busy, idle = [await connect("/")], [await connect("/endless"), await connect()]
        for oldest in idle:
            busy.append(await connect("/"))
            assert await is_cut(oldest)
        assert await is_cut(await connect())
        app.released.set()
        for client in busy:
            while b"done" not in await client.receive():
                pass


async def test_a_client_that_does_not_read_is_cut(monkeypatch):
    monkeypatch.setattr(connections, "WRITE_TIMEOUT_S", 1)
    async with listening() as (app, connect):
        client = await connect("/endless")
        assert (await client.receive()).startswith(b"HTTP/1.1 200")
        await app.cut.wait()


async def test_a_handshake_that_never_comes_is_cut(monkeypatch):
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.1)
    async with listening(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)) as (_, connect):
        assert await is_cut(await connect())
