"""Python's `exec`, on a real machine, while the way to it fails."""

import json
import socket
from contextlib import suppress

import anyio
import pytest
from anyio import to_thread
from anyio.abc import SocketAttribute

from sandbox_core import AsyncFirecell, FirecellError
from tests.support.homes import until
from tests.support.hosted import SMALL

pytestmark = pytest.mark.anyio

# It counts its runs, and ends once it is told to.
COMMAND = "echo ran >>runs; until [ -e go ]; do sleep 0.1; done; cat runs"


def refusal(status, code=None):
    body = f'{{"error": {{"code": "{code}", "message": "No."}}}}' if code else "<p>Bad gateway"
    return f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def pipe(source, sink):
    with suppress(anyio.BrokenResourceError):
        async for data in source:
            await sink.send(data)


class Proxy:
    """Before the server. `meddle` takes the start of a request, and may give an answer to it."""

    def __init__(self, port):
        self._port = port
        self.meddle = lambda request: None

    async def serve(self, client):
        async with client:
            request = await client.receive()
            answer = self.meddle(request)
            if isinstance(answer, bytes):
                await client.send(answer)
                async for _ in client:
                    pass
                return
            server = await anyio.connect_tcp("127.0.0.1", self._port)
            async with server, anyio.create_task_group() as tasks:
                await server.send(request)
                if answer == "hang up":
                    tasks.start_soon(pipe, client, server)
                    await server.receive()
                else:
                    if answer != "withhold":
                        tasks.start_soon(pipe, server, client)
                    await pipe(client, server)
                tasks.cancel_scope.cancel()


@pytest.fixture
async def proxy(served, acme, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    proxy = Proxy(served.port)
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", family=socket.AF_INET)
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, proxy.serve)
        url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        proxy.machine = await AsyncFirecell(url, token=acme.token).create("one", **SMALL)
        yield proxy
        tasks.cancel_scope.cancel()


def jobs(acme):
    return acme.ok("GET", "/v1/machines/one")["jobs"]


def let_it_end(acme):
    acme.ok("PUT", "/v1/machines/one/text", path="go", text="")


@pytest.mark.slow
async def test_a_command_runs_once_and_outlasts_errors_that_pass(proxy, acme):
    starting = ["hang up"]
    waiting = [refusal(429, "limit_reached"), refusal(409, "not_ready"), refusal(502)]
    waiting += [refusal(500, "machine_failed")]

    def meddle(request):
        if request.startswith(b"POST"):
            return starting.pop() if starting else None
        if not waiting:
            let_it_end(acme)
        return waiting.pop() if waiting else None

    proxy.meddle = meddle
    result = await proxy.machine.exec(COMMAND)
    assert (result.ok, result.stdout, starting, waiting) == (True, "ran\n", [], [])


@pytest.mark.slow
async def test_a_command_outlasts_the_daemon(where, served, acme):
    machine = await AsyncFirecell(**where).create("one", **SMALL)

    async def crash():
        await until(lambda: acme.get("/v1/machines/one/file?path=runs").is_success)
        await to_thread.run_sync(served.sandbox.kill_daemon)
        await to_thread.run_sync(let_it_end, acme)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(crash)
        result = await machine.exec(COMMAND)
    assert (result.ok, result.stdout) == (True, "ran\n")


async def test_a_note_that_only_one_poll_gives_is_kept(proxy, acme):
    polls = []

    def meddle(request):
        if not request.startswith(b"GET") or polls:
            return None
        polls.append(request.split()[1].decode().partition("?")[0])
        body = json.dumps(acme.ok("GET", f"{polls[0]}?wait_s=0") | {"notes": ["Said once."]})
        let_it_end(acme)
        return f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    proxy.meddle = meddle
    result = await proxy.machine.exec(COMMAND)
    assert (result.stdout, list(result.notes)) == ("ran\n", ["Said once."])


async def test_an_outage_that_lasts_is_given_up_on_and_kills_nothing(proxy, acme, monkeypatch):
    monkeypatch.setattr("sandbox_core.client.waiting.MAX_PATIENCE_S", 0.5)
    proxy.meddle = lambda request: refusal(503) if request.startswith(b"GET") else None
    with pytest.raises(FirecellError, match="was not killed") as caught:
        await proxy.machine.exec(COMMAND)
    (job,) = jobs(acme)
    assert f"`{job['job']}`" in caught.value.message


async def test_a_refusal_to_start_is_raised_at_once(proxy):
    answers = [refusal(429, "limit_reached")]
    proxy.meddle = lambda request: answers.pop() if answers else None
    with pytest.raises(FirecellError, match="limit_reached"):
        await proxy.machine.exec("true")


async def test_cancelling_kills_a_command_whose_name_never_came(proxy, acme):
    answers = ["withhold"]
    proxy.meddle = lambda request: answers.pop() if answers else None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(proxy.machine.exec, COMMAND)
        await until(lambda: jobs(acme))
        tasks.cancel_scope.cancel()
    assert jobs(acme) == []


async def test_cancelling_does_not_start_a_command_that_never_arrived(proxy, acme):
    answers = [b""]
    proxy.meddle = lambda request: answers.pop() if answers else None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(proxy.machine.exec, COMMAND)
        await until(lambda: not answers)
        tasks.cancel_scope.cancel()
    assert acme.run("/v1/machines/one", "ls") == ""
