"""Serving a `Host` on the daemon's socket."""

import logging
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteStream, SocketListener, TaskStatus
from pydantic import ValidationError

from sandbox_core.api import REQUESTS, Host
from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.rpc.protocol import (
    HEARTBEAT_S,
    HUNG_UP,
    OTHER_RELEASE,
    VERSION,
    CallConnection,
    CallMessage,
    Reply,
    SocketConnection,
)
from sandbox_core.system import unix

logger = logging.getLogger(__name__)

_TRANSFER_TIMEOUT_S = 60
_ACCEPT_RETRY_S = 0.1


async def serve(
    host: Host, path: Path, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
) -> None:
    """Serve until cancelled, which also cancels the calls under way."""
    listener = await SocketListener.from_socket(unix.listen(path))
    try:
        async with anyio.create_task_group() as calls:
            task_status.started()
            while True:
                try:
                    calls.start_soon(_handle, host, await listener.accept())
                except OSError as error:  # Out of descriptors, most likely. That passes.
                    logger.warning("Could not accept a call: %s", error)
                    await anyio.sleep(_ACCEPT_RETRY_S)
    finally:
        path.unlink(missing_ok=True)  # noqa: ASYNC240 (as quick as closing it)
        await anyio.aclose_forcefully(listener)


async def _handle(host: Host, stream: ByteStream) -> None:
    connection = SocketConnection(stream)
    try:
        with anyio.fail_after(_TRANSFER_TIMEOUT_S):
            call = await connection.receive(CallMessage)
        await answer(connection, host, call)
    except HUNG_UP:
        pass
    except (ValidationError, anyio.DelimiterNotFound):
        logger.warning("A caller sent something that is not a call")
        with suppress(*HUNG_UP), anyio.fail_after(_TRANSFER_TIMEOUT_S):
            await connection.send(Reply.of_error(HostFaultError("not_ready", OTHER_RELEASE)))
    except Exception:
        logger.exception("A call failed")
    finally:
        await anyio.aclose_forcefully(stream)


async def answer(connection: CallConnection, host: Host, call: CallMessage) -> bool:
    """Returns whether the caller stayed for the answer. May raise one of HUNG_UP."""
    sending, reply = anyio.Lock(fast_acquire=True), None

    async def send(news: Reply) -> None:
        # If the caller has gone, `watch_caller` cancels the call.
        with suppress(*HUNG_UP), anyio.fail_after(_TRANSFER_TIMEOUT_S):
            async with sending:
                await connection.send(news)

    async def watch_caller() -> None:
        with suppress(*HUNG_UP):
            while True:
                with anyio.move_on_after(HEARTBEAT_S):
                    await connection.wait_for_more()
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
        with anyio.fail_after(_TRANSFER_TIMEOUT_S):
            await connection.send(reply)
    return reply is not None


async def _carry_out(host: Host, call: CallMessage, progress: Progress) -> Reply:
    # Its sender has validated it, so what we do not know of is from a later release.
    kind = REQUESTS.get(call.operation)
    if call.version != VERSION or kind is None or call.arguments.keys() - kind.model_fields.keys():
        return Reply.of_error(HostFaultError("not_ready", OTHER_RELEASE))
    try:
        result = await host.call(call.tenant, kind.parse(call.arguments), progress, call.caller)
    except FirecellError as error:
        return Reply.of_error(error)
    return Reply(result=result.model_dump(mode="json"))
