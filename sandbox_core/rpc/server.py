"""Serving a `Host` on the daemon's socket."""

import logging
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteStream, SocketListener, TaskStatus
from pydantic import ValidationError

from sandbox_core.api import Host
from sandbox_core.errors import HostFaultError
from sandbox_core.rpc.calls import HUNG_UP, TRANSFER_TIMEOUT_S, answer
from sandbox_core.rpc.protocol import OTHER_RELEASE, Call, Reply, Wire
from sandbox_core.system import unix

logger = logging.getLogger(__name__)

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
    wire = Wire(stream)
    try:
        with anyio.fail_after(TRANSFER_TIMEOUT_S):
            call = await wire.receive(Call)
        await answer(wire, host, call)
    except HUNG_UP:
        pass
    except (ValidationError, anyio.DelimiterNotFound):
        logger.warning("A caller sent something that is not a call")
        with suppress(*HUNG_UP), anyio.fail_after(TRANSFER_TIMEOUT_S):
            await wire.send(Reply.of_error(HostFaultError("not_ready", OTHER_RELEASE)))
    except Exception:
        logger.exception("A call failed")
    finally:
        await anyio.aclose_forcefully(stream)
