"""The streams of attached jobs. Only input wakes a suspended machine."""

from sandbox_core.api import Result
from sandbox_core.api import attached as api
from sandbox_core.api.jobs import JobResult
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.handlers.jobs import exec_command
from sandbox_core.machines.jobs.job import POLL_S
from sandbox_core.machines.supervisor import Supervisor


@handlers.add
async def attach(call: Call, request: api.Attach) -> JobResult:
    call.caller.check_operator()
    return await exec_command(call, request)


def _supervisor(call: Call, name: str) -> Supervisor:
    call.caller.check_operator()
    return call.look_at(name).supervisor


@handlers.add
async def read_attached(call: Call, request: api.ReadAttached) -> api.OutputChunk:
    offsets = (request.stdout_offset, request.stderr_offset)
    stdout, stderr, ended = await _supervisor(call, request.machine).ask(
        lambda agent: agent.read_attached(request.job, offsets, POLL_S), wake=False
    )
    return api.OutputChunk(stdout=stdout, stderr=stderr, ended=ended)


@handlers.add
async def write_attached(call: Call, request: api.WriteAttached) -> api.InputWritten:
    supervisor = _supervisor(call, request.machine)
    running = call.look_at(request.machine).jobs.running()
    if request.data and any(job.name == request.job and job.row.as_root for job in running):
        (await call.limits()).check_root()
    state = await supervisor.ask(
        lambda agent: agent.write_attached(
            request.job, request.offset, request.data, request.close, POLL_S
        )
    )
    return api.InputWritten(ready=state.ready, open=state.open)


@handlers.add
async def tend_attached(call: Call, request: api.TendAttached) -> Result:
    await _supervisor(call, request.machine).ask(
        lambda agent: agent.tend_attached(request.job, request.size), wake=False
    )
    return Result()
