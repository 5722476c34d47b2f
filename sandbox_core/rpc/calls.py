"""Both ends of one call, on the daemon's socket or on a line to a node."""

from contextlib import suppress
from typing import Any

import anyio

from sandbox_core.api.base import REQUESTS, Caller, Host, Request, ResultT
from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.rpc.protocol import HEARTBEAT_S, OTHER_RELEASE, VERSION, Call, Messages, Reply

TRANSFER_TIMEOUT_S = 60
HUNG_UP = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, OSError)

_SILENCE_TIMEOUT_S = 30


async def ask(
    wire: Messages, tenant: str, request: Request[ResultT], progress: Progress, caller: Caller
) -> ResultT:
    """Raises the call's FirecellError, a ValidationError, or one of HUNG_UP."""
    call = Call(
        version=VERSION,
        tenant=tenant,
        operation=request.operation,
        arguments=request.model_dump(mode="json", exclude_unset=True),
        caller=caller,
    )
    with anyio.fail_after(_SILENCE_TIMEOUT_S):
        await wire.send(call)
    while True:
        with anyio.fail_after(_SILENCE_TIMEOUT_S):
            reply = await wire.receive(Reply)
        reply.raise_error()
        if reply.result is not None:
            return request.result_type().model_validate(reply.result)
        if reply.progress is not None:
            await progress(reply.progress)


async def answer(wire: Messages, host: Host, call: Call) -> bool:
    """Returns whether the caller stayed for the answer. May raise one of HUNG_UP."""
    sending, reply = anyio.Lock(fast_acquire=True), None

    async def send(news: Reply) -> None:
        # If the caller has gone, `watch_caller` cancels the call.
        with suppress(*HUNG_UP), anyio.fail_after(TRANSFER_TIMEOUT_S):
            async with sending:
                await wire.send(news)

    async def watch_caller() -> None:
        with suppress(*HUNG_UP):
            while True:
                with anyio.move_on_after(HEARTBEAT_S):
                    await wire.wait_for_more()
                    break
                await send(Reply())
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch_caller)
        outcome = await _carry_out(host, call, lambda message: send(Reply(progress=message)))
        async with sending:  # So that no heartbeat is cut in half.
            reply = outcome
            tasks.cancel_scope.cancel()
    if reply is not None:
        with anyio.fail_after(TRANSFER_TIMEOUT_S):
            await wire.send(reply)
    return reply is not None


async def _carry_out(host: Host, call: Call, progress: Progress) -> Reply:
    try:
        result = await host.call(call.tenant, _request_in(call), progress, call.caller)
    except FirecellError as error:
        return Reply.of_error(error)
    return Reply(result=result.model_dump(mode="json"))


def _request_in(call: Call) -> Request[Any]:
    """Its sender has validated it, so what we do not know of is from a later release."""
    kind = REQUESTS.get(call.operation)
    if (
        call.version != VERSION
        or kind is None
        or not call.arguments.keys() <= kind.model_fields.keys()
    ):
        raise HostFaultError("not_ready", OTHER_RELEASE)
    return kind.parse(call.arguments)
