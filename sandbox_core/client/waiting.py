"""Seeing a command through to its end, and cleaning up, whatever happens to single calls."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from sandbox_core.api.base import Request, ResultT
from sandbox_core.api.jobs import AnyCommand, Exec, JobResult, ReadJob, RunCommand
from sandbox_core.api.streams import SignalJob
from sandbox_core.client.transport import ClientTransport
from sandbox_core.errors import FirecellError, HostFaultError, not_ready
from sandbox_core.guest.agent.protocol import ATTACHMENT_LEASE_S

# An outage is sat out for as long as the command may run, within these bounds.
_MIN_PATIENCE_S = 30
MAX_PATIENCE_S = 600
_CLEAN_UP_TIMEOUT_S = 60
_RETRY_S = 1
# Enough for a quick command to need one call. A slow one then has a name to be followed by.
_FIRST_WAIT_S = 1


async def run_to_end(transport: ClientTransport, request: Exec) -> JobResult:
    """Only cancelling kills the command. After any error it is left to its own `timeout_s`."""
    # With an id, the call is safe to repeat, and a broken connection does not end the job.
    request = request.model_copy(
        update={"request_id": secrets.token_hex(16), "wait_s": _FIRST_WAIT_S}
    )
    job = None
    try:
        result = await start_patiently(transport, request)
        # Some notes are given only once.
        job, notes = result.job, dict.fromkeys(result.notes)
        while result.status == "running":
            read = ReadJob(machine=request.machine, job=job)
            result = await _patiently(transport, read, _may_pass, _patience_s(request))
            notes |= dict.fromkeys(result.notes)
    except FirecellError as error:
        if job is None:
            raise
        fate = f"The command was not killed, and may still be running as `{job}`."
        raise FirecellError(error.code, f"{error.message} {fate}") from error
    except BaseException:
        await kill_started(transport, request, job)
        raise
    return result.model_copy(update={"notes": list(notes)})


def _patience_s(request: AnyCommand) -> float:
    return min(max(request.timeout_s, _MIN_PATIENCE_S), MAX_PATIENCE_S)


async def start_patiently(transport: ClientTransport, request: RunCommand[ResultT]) -> ResultT:
    """It must have a `request_id`."""
    return await _patiently(transport, request, _is_outage, _patience_s(request))


async def call_patiently(transport: ClientTransport, request: Request[ResultT]) -> ResultT:
    """For a step of a stream, which is safe to repeat. By the end its lease has run out."""
    return await _patiently(transport, request, _may_pass, ATTACHMENT_LEASE_S)


def _is_outage(error: FirecellError) -> bool:
    """As opposed to a refusal, which the caller is to hear of at once."""
    return isinstance(error, HostFaultError) and error.code != "policy_denied"


def _may_pass(error: FirecellError) -> bool:
    return isinstance(error, HostFaultError) or error.code in ("not_ready", "limit_reached")


async def _patiently(
    transport: ClientTransport,
    request: Request[ResultT],
    is_worth_retrying: Callable[[FirecellError], bool],
    patience_s: float,
) -> ResultT:
    deadline = None
    while True:
        try:
            return await transport.call(request)
        except FirecellError as error:
            deadline = deadline or anyio.current_time() + patience_s
            if not is_worth_retrying(error) or anyio.current_time() >= deadline:
                raise
        await anyio.sleep(_RETRY_S)


async def kill_started(transport: ClientTransport, request: AnyCommand, job: str | None) -> None:
    """Kill what `request` has started, if anything, also when cancelled."""
    with suppress(FirecellError):
        await clean_up(lambda: _kill(transport, request, job))


async def _kill(transport: ClientTransport, request: AnyCommand, job: str | None) -> None:
    if job is None:
        # Repeating the request gives the job's name, but would start one that never arrived. So
        # its id is first offered to a command that does nothing, which is refused if it is taken.
        nothing = Exec(machine=request.machine, command=":", request_id=request.request_id)
        try:
            await transport.call(nothing)
            return
        except FirecellError as error:
            if error.code != "invalid_argument":
                raise
        job = (await transport.call(request.model_copy(update={"wait_s": 0}))).job
    await transport.call(SignalJob(machine=request.machine, job=job, signal="KILL"))


async def clean_up(work: Callable[[], Awaitable[object]]) -> None:
    """Also when cancelled, and when a server's limits turn it away at first."""
    with anyio.move_on_after(_CLEAN_UP_TIMEOUT_S, shield=True):
        while True:
            try:
                await work()
                return
            except FirecellError as error:
                if error.code != "limit_reached":
                    raise
            await anyio.sleep(_RETRY_S)
    raise not_ready("Cleaning up took too long. The machine may still be there.")
