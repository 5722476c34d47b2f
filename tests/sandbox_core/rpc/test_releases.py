"""A client and a daemon of different releases, with a real daemon on one side."""

import json

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox_core.api.machines import ListMachines
from sandbox_core.errors import FirecellError
from sandbox_core.rpc import control, protocol
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system import unix

pytestmark = pytest.mark.anyio

CALL = {
    "version": protocol.VERSION,
    "tenant": "local",
    "operation": "list_machines",
    "arguments": {},
}


async def send(home, call):
    async with await control.connect_or_start(home) as stream:
        await stream.send(json.dumps(call).encode() + b"\n")
        return json.loads(await BufferedByteReceiveStream(stream).receive_until(b"\n", 2**20))


@pytest.mark.parametrize(
    "change",
    [
        {"version": protocol.VERSION + 1},
        {"operation": "a_later_tool"},
        {"arguments": {"a_later_argument": 1}},
        {"caller": {"a_later_restriction": True}},
        {"arguments": ["of another shape"]},
    ],
)
async def test_a_later_client_works_until_it_needs_what_is_new(shared_home, change):
    assert "machines" in (await send(shared_home.home, CALL | {"a_later_hint": 1}))["result"]
    assert (await send(shared_home.home, CALL | change))["error"] == [
        "not_ready",
        protocol.OTHER_RELEASE,
    ]


async def test_a_later_daemons_answer_is_read_or_explained(home):
    usual = {"machines": [], "images": ["base"], "snapshots": [], "limits": {}}
    answers = [usual | {"a_later_field": 1}, {"of another": "shape"}]

    async def answer(stream):
        async with stream:
            await stream.receive()
            await stream.send(json.dumps({"result": answers.pop(0)}).encode() + b"\n")

    listener = await anyio.abc.SocketListener.from_socket(unix.listen(home.home.socket))
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, answer)
        assert (await SocketHost(home.home).call("local", ListMachines())).images == ["base"]
        with pytest.raises(FirecellError, match="firecell daemon stop"):
            await SocketHost(home.home).call("local", ListMachines())
        tasks.cancel_scope.cancel()
