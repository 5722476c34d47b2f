"""The `Host` on the other side of the daemon's socket."""

from typing import Any

import anyio
from anyio.abc import UNIXSocketStream
from pydantic import ValidationError

from sandbox_core.api import Request
from sandbox_core.api.base import MODEL, Caller, ResultT
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import HostFaultError
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.protocol import (
    OTHER_RELEASE,
    VERSION,
    CallConnection,
    CallMessage,
    Reply,
    SocketConnection,
)

_SILENCE_TIMEOUT_S = 30


class SocketHost:
    """Holds no connection and no state, so it carries on when the daemon restarts.

    A call starts the daemon if none is running. In a coordinator's home, it goes to that.
    """

    def __init__(self, home: Home) -> None:
        self._home = home

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        async with await control.connect_to_host(self._home) as stream:
            return await exchange(stream, self._home, tenant, request, progress, caller)


async def exchange(
    stream: UNIXSocketStream,
    home: Home,
    tenant: str,
    request: Request[ResultT],
    progress: Progress = ignore_progress,
    caller: Caller = MODEL,
) -> ResultT:
    try:
        reply = await ask(SocketConnection(stream), tenant, request, progress, caller)
        return reply.result_of(request)
    except ValidationError:
        raise HostFaultError(
            "not_ready",
            f"The call may have taken effect, but its answer is unreadable. {OTHER_RELEASE}",
        ) from None
    except TimeoutError:
        raise HostFaultError(
            "not_ready", f"The daemon does not answer. Its log is {home.log}."
        ) from None
    except (anyio.IncompleteRead, anyio.BrokenResourceError):
        raise HostFaultError(
            "not_ready",
            "The daemon stopped during this call, which may or may not have taken effect. Your "
            "machines are kept. Check with list_machines, which starts the daemon again.",
        ) from None


async def ask(
    connection: CallConnection,
    tenant: str,
    request: Request[Any],
    progress: Progress,
    caller: Caller,
) -> Reply:
    """Returns the last reply, after which the connection can take another call."""
    call = CallMessage(
        version=VERSION,
        tenant=tenant,
        operation=request.operation,
        arguments=request.model_dump(mode="json", exclude_unset=True),
        caller=caller,
    )
    with anyio.fail_after(_SILENCE_TIMEOUT_S):
        await connection.send(call)
    while True:
        with anyio.fail_after(_SILENCE_TIMEOUT_S):
            reply = await connection.receive(Reply)
        if reply.result is not None or reply.error is not None:
            return reply
        if reply.progress is not None:
            await progress(reply.progress)
