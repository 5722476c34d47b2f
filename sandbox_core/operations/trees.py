"""The steps that copies are made of."""

from sandbox_core.api import Result
from sandbox_core.api import trees as api
from sandbox_core.machines import baseline
from sandbox_core.operations.base import Call, operation
from sandbox_core.operations.files import files_of


@operation
async def begin_copy(call: Call, request: api.BeginCopy) -> api.Identity:
    machine = (await call.use(request.machine, request.user)).machine
    return api.Identity(machine_id=machine.row.id)


@operation
async def end_copy(call: Call, request: api.EndCopy) -> Result:
    """Also for a machine that has been destroyed meanwhile."""
    whose = {"tenant": call.tenant, "who": call.caller.who}
    call.daemon.services.auditor.record("copy_ended", whose | request.model_dump())
    return Result()


@operation
async def stat_path(call: Call, request: api.StatPath) -> api.PathStatus:
    return await (await files_of(call, request.machine, request.user)).stat(request.path)


@operation
async def list_directories(call: Call, request: api.ListDirectories) -> api.Listings:
    return await (await files_of(call, request.machine, request.user)).list_directories(
        request.paths
    )


@operation
async def digest_files(call: Call, request: api.DigestFiles) -> api.Digests:
    return await (await files_of(call, request.machine, request.user)).digest(request.paths)


@operation
async def get_files(call: Call, request: api.GetFiles) -> api.Pieces:
    return await (await files_of(call, request.machine, request.user)).get(request.spans)


@operation
async def put_files(call: Call, request: api.PutFiles) -> Result:
    files = await files_of(call, request.machine, request.user)
    with call.find(request.machine).jobs.outside_rollback():
        await files.put(request.upload, request.parts)
    return Result()


@operation
async def write_part(call: Call, request: api.WritePart) -> Result:
    files = await files_of(call, request.machine, request.user)
    with call.find(request.machine).jobs.outside_rollback():
        await files.write_part(
            request.upload, request.path, request.offset_bytes, request.data, request.last, None
        )
    return Result()


@operation
async def discard_upload(call: Call, request: api.DiscardUpload) -> Result:
    await (await files_of(call, request.machine, request.user)).discard(
        request.upload, request.path
    )
    return Result()


@operation
async def get_baseline(call: Call, request: api.GetBaseline) -> api.Baseline:
    machine = call.find(request.machine).machine
    return api.Baseline(records=await machine.with_bundle(baseline.read))


@operation
async def update_baseline(call: Call, request: api.UpdateBaseline) -> Result:
    entry = call.find(request.machine)
    with entry.jobs.outside_rollback():
        await entry.machine.with_bundle(lambda bundle: baseline.update(bundle, request.records))
    return Result()
