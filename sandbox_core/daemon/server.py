"""Serving a `Host` on the daemon's socket."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream, SocketListener, TaskStatus
from pydantic import ValidationError

from sandbox_core.api import REQUESTS, Host, Request
from sandbox_core.daemon.wire import HEARTBEAT_S, OTHER_RELEASE, VERSION, Call, Reply, Wire
from sandbox_core.errors import ApprovalNeededError, FirecellError, HostFaultError
from sandbox_core.system import unix

logger = logging.getLogger(__name__)

_TRANSFER_TIMEOUT_S = 60
_ACCEPT_RETRY_S = 0.1
_HUNG_UP = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, TimeoutError)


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
    wire = Wire(stream)
    try:
        with anyio.fail_after(_TRANSFER_TIMEOUT_S):
            call = await wire.receive(Call)
        await _Exchange(stream, wire).run(host, call)
    except _HUNG_UP:
        pass
    except (ValidationError, anyio.DelimiterNotFound):
        logger.warning("A caller sent something that is not a call")
        with suppress(*_HUNG_UP), anyio.fail_after(_TRANSFER_TIMEOUT_S):
            await wire.send(Reply(error=("not_ready", OTHER_RELEASE), is_host_fault=True))
    except Exception:
        logger.exception("A call failed")
    finally:
        await anyio.aclose_forcefully(stream)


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


class _Exchange:
    def __init__(self, stream: ByteStream, wire: Wire) -> None:
        self._stream = stream
        self._wire = wire
        self._sending = anyio.Lock(fast_acquire=True)

    async def run(self, host: Host, call: Call) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_caller, tasks.cancel_scope)
            await self._send(await self._answer(host, call))
            tasks.cancel_scope.cancel()

    async def _answer(self, host: Host, call: Call) -> Reply:
        try:
            result = await host.call(call.tenant, _request_in(call), self._progress, call.caller)
        except ApprovalNeededError as error:
            return Reply(error=(error.code, error.message), to_approve=error.entries)
        except FirecellError as error:
            is_host_fault = isinstance(error, HostFaultError)
            return Reply(error=(error.code, error.message), is_host_fault=is_host_fault)
        return Reply(result=result.model_dump(mode="json"))

    async def _watch_caller(self, call: anyio.CancelScope) -> None:
        with suppress(*_HUNG_UP):
            while True:
                with anyio.move_on_after(HEARTBEAT_S):
                    await self._stream.receive(1)
                    break
                await self._send(Reply())
        call.cancel()

    async def _progress(self, message: str) -> None:
        await self._send(Reply(progress=message))

    async def _send(self, reply: Reply) -> None:
        # If the caller has gone, `_watch_caller` cancels the call.
        with suppress(*_HUNG_UP), anyio.fail_after(_TRANSFER_TIMEOUT_S):
            async with self._sending:
                await self._wire.send(reply)
