"""What a hostile guest or client can cost the server through E2B's API."""

import json
from contextlib import aclosing, contextmanager
from types import SimpleNamespace

import anyio
import pytest
from starlette.requests import Request

from mcp_server.http.e2b.bodies import SandboxQuery
from mcp_server.http.e2b.control import MAX_QUERY_PARAMETERS, Control
from mcp_server.http.e2b.envd import filesystem, interpreter, processes
from mcp_server.http.e2b.envd.connect import DeadlineError
from sandbox_core.api import streams
from sandbox_core.errors import FirecellError, limit_reached

pytestmark = pytest.mark.anyio


async def translated(data):
    return [json.loads(line) async for line in interpreter._Translator().feed(data)]


async def test_an_event_of_too_many_parts_becomes_a_note():
    def event(value):
        shown = {"type": "display", "data": {"application/json": value}, "is_result": True}
        return json.dumps(shown).encode() + b"\n"

    table, commas = ["text"] * 100_000, "," * interpreter.MAX_EVENT_PARTS
    many = [[]] * interpreter.MAX_EVENT_PARTS
    results = await translated(event(table) + event(many) + event(commas))
    assert [each.get("json") for each in results] == [table, None, commas]
    assert "too many parts" in results[1]["text"]


async def test_other_tasks_run_between_events():
    with anyio.CancelScope() as scope:
        scope.cancel()
        await translated(b'{"type": "stdout", "data": "YQ=="}\n' * 2)
    assert scope.cancelled_caught


async def test_a_long_listing_needs_a_place_among_the_large_bodies():
    @contextmanager
    def hold(kind):
        raise limit_reached(f"No room for {kind}.")
        yield

    async def list_pages(count):
        async def call(kind, offset, **_):
            following = offset + 1 if offset < count else None
            return SimpleNamespace(entries=[], next_offset=following, model_dump_json=lambda: "")

        exchange = SimpleNamespace(call=call, hold=hold, where=lambda path: {})
        return await filesystem._list(exchange, filesystem._Listing())

    assert await list_pages(10) == {"entries": []}
    with pytest.raises(FirecellError, match="large_bodies"):
        await list_pages(100)


async def test_streamed_input_that_is_never_taken_gives_up_its_call(monkeypatch):
    async def stream_input(*, is_taken):
        async def call(kind, **_):
            if kind is streams.ListJobs:
                return SimpleNamespace(jobs=[SimpleNamespace(job="job", pid=7)])
            if not is_taken:
                await anyio.sleep_forever()
            return SimpleNamespace(open=True, ready=True)

        async def events():
            for each in ({"start": {"process": {"pid": 7}}}, {"data": {"input": {"pty": "eA=="}}}):
                yield processes._InputEvent.model_validate(each)

        async with aclosing(events()) as sent:
            return await processes._stream_input(SimpleNamespace(call=call), sent)

    monkeypatch.setattr(processes, "_STALLED_INPUT_S", 0)
    assert await stream_input(is_taken=True) == {}
    with pytest.raises(DeadlineError):
        await stream_input(is_taken=False)


def test_a_query_has_few_parameters():
    def query(count):
        http = Request({"type": "http", "query_string": b"state=paused&" * count})
        return Control.query(SimpleNamespace(http=http), SandboxQuery)

    assert query(MAX_QUERY_PARAMETERS).state == {"paused"}
    with pytest.raises(FirecellError, match="at most"):
        query(MAX_QUERY_PARAMETERS + 1)
