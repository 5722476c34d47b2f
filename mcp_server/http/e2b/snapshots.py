"""Snapshots, which E2B counts among its templates."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from http import HTTPStatus

from starlette.responses import JSONResponse, Response

from mcp_server.http.e2b.bodies import NewSnapshot, SnapshotQuery
from mcp_server.http.e2b.control import Control, check_running, no_content, page
from mcp_server.http.e2b.errors import unsupported
from mcp_server.http.e2b.records import SnapshotRecord
from policies.names import MAX_NAME_CHARS, is_name
from sandbox_core.api.saving import DeleteSavedState, ListSnapshots, SaveSnapshot

_TAG = "default"
_HASH_CHARS = 12


def untagged(template: str) -> str:
    name, _, tag = template.partition(":")
    if tag not in ("", _TAG):
        raise unsupported("tags", "Give each version a name of its own.")
    return name


def own_name(alias: str) -> str:
    """E2B allows names that firecell does not."""
    if is_name(alias):
        return alias
    words = "-".join(re.findall("[a-z0-9]+", alias.lower()))
    digest = hashlib.sha256(alias.encode()).hexdigest()[:_HASH_CHARS]
    return f"e2b-{words}"[: MAX_NAME_CHARS - _HASH_CHARS - 1].rstrip("-") + f"-{digest}"


async def named(control: Control, template: str) -> str | None:
    """The snapshot that this means, if any."""
    name = own_name(untagged(template))
    if not control.principal.caller.may_use(ListSnapshots().tool_needed()):
        return name if ":" in template else None
    saved = (await control.call(ListSnapshots())).snapshots
    return name if any(each.name == name for each in saved) else None


async def create(control: Control) -> Response:
    alias = untagged((await control.body(NewSnapshot)).name or f"snapshot-{secrets.token_hex(8)}")
    async with control.sandbox() as found:
        check_running(found)
        request = SaveSnapshot(machine=found.record.name, name=own_name(alias))
        await control.lifecycle.call(found.principal, request)
    record = SnapshotRecord(alias=alias, sandbox=request.machine, saved_by=datetime.now(UTC))
    await control.records.put_snapshot(control.principal.tenant, request.name, record)
    return JSONResponse(_shown(alias), HTTPStatus.CREATED)


async def list_all(control: Control) -> Response:
    query, tenant, items = control.query(SnapshotQuery), control.principal.tenant, []
    # First, so that one which is saved meanwhile is not taken for one that has gone.
    records = await control.records.snapshots(tenant)
    for saved in (await control.call(ListSnapshots())).snapshots:
        record, alias, sandbox = records.pop(saved.name, None), saved.name, None
        if record is not None and saved.created_at <= record.saved_by:
            alias, sandbox = record.alias, record.sandbox
        if query.sandbox_id in (None, sandbox) and query.name in (None, alias, f"{alias}:{_TAG}"):
            items.append((f"{saved.created_at.timestamp():017.6f}_{saved.name}", _shown(alias)))
    for gone in records:
        await control.records.forget_snapshot(tenant, gone)
    return page(items, query, ascending=False)


async def delete(control: Control) -> Response:
    name = own_name(untagged(control.http.path_params["id"]))
    await control.call(DeleteSavedState(name=name))
    await control.records.forget_snapshot(control.principal.tenant, name)
    return no_content()


def _shown(alias: str) -> dict[str, object]:
    return {"snapshotID": f"{alias}:{_TAG}", "names": [f"{alias}:{_TAG}"]}
