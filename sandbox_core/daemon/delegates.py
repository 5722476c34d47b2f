"""The bounds on a run that delegates, beyond those of its narrowed policy."""

from typing import Any

from policies.delegation import MAX_DELEGATED_MACHINES
from sandbox_core.api import Request
from sandbox_core.api.machines import CreateMachine, MachineList
from sandbox_core.errors import policy_denied
from sandbox_core.images import custom
from sandbox_core.machines.machine import Machine


def check_delegated(request: Request[Any], run: Machine) -> None:
    """Before anything is looked up, since what is not found would name the tenant's others."""
    credentials = _credentials(run)
    if not set(getattr(request, "credentials", ())) <= set(credentials):
        raise policy_denied(
            f"The credentials that this run may use are: {', '.join(credentials) or 'none'}."
        )
    if isinstance(request, CreateMachine):
        if request.from_snapshot is not None:
            raise policy_denied("A run has no snapshots. Fork one of your machines.")
        if request.image not in (None, *_images(run)):
            raise policy_denied(f"The images that this run may use are: {', '.join(_images(run))}.")


def as_delegated(listed: MachineList, run: Machine) -> MachineList:
    most = min(MAX_DELEGATED_MACHINES, listed.limits.get("machines", 0))
    changes = {
        "images": _images(run),
        "credentials": [each for each in listed.credentials if each.name in _credentials(run)],
        "limits": listed.limits | {"machines": most},
    }
    return listed.model_copy(update=changes)


def _credentials(run: Machine) -> tuple[str, ...]:
    given = run.network.permissions.run
    return given.credentials if given else ()


def _images(run: Machine) -> list[str]:
    return list(dict.fromkeys([*custom.BUILT_IN, run.supervisor.manifest.image]))
