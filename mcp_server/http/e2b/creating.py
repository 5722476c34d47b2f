"""New sandboxes, from a template or by forking."""

import hashlib
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import anyio
from starlette.responses import JSONResponse, Response

from mcp_server.http.e2b import network, snapshots, views
from mcp_server.http.e2b.bodies import NewForks, NewSandbox
from mcp_server.http.e2b.control import Control, check_running
from mcp_server.http.e2b.lifecycle import Found, seconds
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import CreateMachine, DestroyMachine, ExtendMachine
from sandbox_core.api.saving import Fork
from sandbox_core.errors import FirecellError, machine_failed
from sandbox_core.images.custom import BUILT_IN

_IMAGES = {"code-interpreter-v1": "data"}
_ID_BYTES = 10
_CLEAN_UP_S = 30

# E2B's programs expect the account `user`, at /home/user and with sudo. It becomes the first name
# of uid 1000, which stays `agent` too. `openai-agents` works in /workspace, which E2B's file calls
# would make as root. A snapshot may have had all this before.
_ADD_USER = r"""
set -e
for file in /etc/{passwd,group,shadow}; do
  [ -f $file ] && text=$'\n'$(<$file) && [[ $text != *$'\n'user:* ]] || continue
  [[ $text =~ $'\n'agent(:[^$'\n']*) ]] || continue
  echo "user${BASH_REMATCH[1]/\/home\/agent/\/home\/user}$text" >$file
done
for directory in /home/user /workspace; do
  [ -e $directory ] || { mkdir -p $directory; chown 1000:1000 $directory; }
done
if [ -d /etc/sudoers.d ]; then
  echo '#1000 ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
  shelved=/usr/libexec/sudo/sudo
  command -v sudo || [ ! -f $shelved ] || install -m 4755 $shelved /usr/bin/
fi
"""


async def create(control: Control) -> Response:
    body, policy = await control.body(NewSandbox), await control.policy()
    key = control.http.headers.get("Idempotency-Key")
    name = _new_id(key and f"{control.principal.tenant} {key}")
    longest_s = policy.limits.max_lifetime_s if body.auto_pause else 1
    ceiling = list(policy.egress.allow)
    wanted = await _source(control, body.template) | {
        "name": name,
        "request_id": name if key else None,
        "vcpus": body.cpu_count,
        "memory_mib": body.memory_mb,
        "lifetime_s": max(body.timeout, longest_s),
        "egress": network.egress(body.network, body.allow_internet_access, ceiling),
        "env": body.env_vars,
        "labels": body.metadata,
    }
    await control.call(CreateMachine.parse(wanted))
    async with (
        _destroyed_on_failure(control, [name]),
        control.lifecycle.find(control.principal, name) as found,
    ):
        if found.record.expires_at is None:  # Otherwise this request is a repeat.
            if policy.limits.allow_root and control.principal.caller.may_use(Exec.operation):
                await _add_user(control, found)
            now = time.time()
            found.record = found.record.but(
                template=body.template,
                started_at=now,
                expires_at=seconds(found.machine.expires_at),
                pauses_on_timeout=body.auto_pause,
                pause_at=now + body.timeout if body.auto_pause else None,
                auto_resume=body.auto_resume.enabled,
                timeout_s=body.timeout,
                retention_s=body.paused_retention_seconds,
            )
            await control.lifecycle.keep(found)
    return JSONResponse(views.connected(found, control.access), HTTPStatus.CREATED)


async def fork(control: Control) -> Response:
    """Unlike on E2B, either all are made or none."""
    body, lifecycle, made = await control.body(NewForks), control.lifecycle, []
    async with control.sandbox() as parent:
        check_running(parent)
        control.principal.caller.check_tool(ExtendMachine.operation)  # For the forks' timeouts.
        request = Fork(machine=parent.record.name, name=_new_id(), count=body.count)
        names = (await lifecycle.call(parent.principal, request)).machines
    async with _destroyed_on_failure(control, names):
        for name in names:
            async with lifecycle.find(control.principal, name) as found:
                own = found.record.model_dump(include={"name", "machine_id", "created_at"})
                found.record = parent.record.but(**own, started_at=time.time())
                await lifecycle.set_timeout(found, min(body.timeout, await lifecycle.left_s(found)))
                made.append({"sandbox": views.connected(found, control.access)})
    return JSONResponse(made, HTTPStatus.CREATED)


def _new_id(seed: str | None = None) -> str:
    """Long enough never to come twice, unless from the same seed."""
    data = hashlib.sha256(seed.encode()).digest() if seed else secrets.token_bytes(_ID_BYTES)
    return f"e{data[:_ID_BYTES].hex()}"


async def _source(control: Control, template: str) -> dict[str, str]:
    if (image := _IMAGES.get(template, template)) in BUILT_IN:
        return {"image": image}
    if (snapshot := await snapshots.named(control, template)) is not None:
        return {"from_snapshot": snapshot}
    image = snapshots.untagged(template)
    return {"image": _IMAGES.get(image) or snapshots.own_name(image)}


async def _add_user(control: Control, found: Found) -> None:
    request = Exec(machine=found.record.name, command=_ADD_USER, user="root")
    result = await control.lifecycle.call(found.principal, request)
    if result.exit_code != 0:
        raise machine_failed(
            f"The account `user` could not be added to this template ({result.status}). See that "
            f"it has bash and coreutils. It said: {result.stderr[-200:]!r}"
        )


@asynccontextmanager
async def _destroyed_on_failure(control: Control, names: Sequence[str]) -> AsyncIterator[None]:
    """Since the caller would never learn their ids."""
    try:
        yield
    except BaseException:
        with anyio.move_on_after(_CLEAN_UP_S, shield=True):
            for name in names:
                with suppress(FirecellError):
                    await control.call(DestroyMachine(machine=name))
        raise
