"""Cells, which are jobs like any other, and their contexts, which only the guest keeps."""

from sandbox_core.api import Result
from sandbox_core.api import code as api
from sandbox_core.api.jobs import JobResult
from sandbox_core.api.streams import StartedJob
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.handlers.jobs import exec_command
from sandbox_core.daemon.handlers.streams import start_job
from sandbox_core.guest.client import new_once, validate


@handlers.add
async def run_code(call: Call, request: api.RunCode) -> JobResult:
    fields = request.model_dump(exclude={"code"})
    return await exec_command(call, api.CellCommand(command=request.code, **fields))


@handlers.add
async def start_cell(call: Call, request: api.StartCell) -> StartedJob:
    fields = request.model_dump(exclude={"code"})
    # A command cannot be empty, and a cell can.
    return await start_job(call, api.StreamedCellCommand(command=request.code or "\n", **fields))


@handlers.add
async def list_contexts(call: Call, request: api.ListContexts) -> api.ContextList:
    machine = await call.use(request.machine)
    contexts = await machine.supervisor.ask(lambda agent: agent.list_contexts())
    return validate(api.ContextList, {"contexts": contexts})


@handlers.add
async def create_context(call: Call, request: api.CreateContext) -> api.ContextList:
    machine = await call.use(request.machine, request.user)
    with machine.jobs.outside_rollback():
        context = await machine.supervisor.ask(
            lambda a: a.create_context(request.user, request.language, request.context, request.cwd)
        )
    return validate(api.ContextList, {"contexts": [context]})


@handlers.add
async def end_context(call: Call, request: api.RestartContext | api.RemoveContext) -> Result:
    machine = await call.use(request.machine, request.user)
    which = request.user, request.language, request.context
    remove, once = isinstance(request, api.RemoveContext), new_once()
    with machine.jobs.outside_rollback():
        await machine.supervisor.ask(lambda agent: agent.end_context(*which, remove, once))
    return Result()
