"""`firecell machine fork`, `diff`, `checkpoint`, `suspend` and `resume`."""

import json

from mcp_server.cli.machine.operator import Operator, print_list, tell_notes, tell_progress
from mcp_server.cli.terminal import confirm_removal
from sandbox_core.api import saving


def fork(operator: Operator, machine: str, name: str | None, count: int, *, as_json: bool) -> None:
    request = saving.Fork.parse({"machine": machine, "name": name, "count": count})
    result = operator.call(request, tell_progress)
    tell_notes(result)
    print(json.dumps(result.model_dump(mode="json")) if as_json else "\n".join(result.machines))


def diff(
    operator: Operator, machine: str, path: str | None, since: str | None, *, as_json: bool
) -> None:
    request = saving.DiffMachine.parse({"machine": machine, "path": path, "since": since})
    result = operator.call(request, tell_progress)
    files = result.files
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
    elif result.patch:
        print(result.patch.removesuffix("\n"))
    else:
        kinds = {"A": files.added, "M": files.modified, "D": files.deleted}
        lines = [f"{letter} {path}" for letter, paths in kinds.items() for path in paths]
        print_list(lines, "No file has changed.")
    tell_notes(result)


def list_checkpoints(operator: Operator, machine: str) -> None:
    print_list(operator.find(machine).checkpoints, f"{machine} has no checkpoints.")


def checkpoint(operator: Operator, machine: str, name: str) -> None:
    tell_notes(operator.call(saving.Checkpoint.parse({"machine": machine, "name": name})))
    print(f"Saved {machine} as {name}.")


def restore(operator: Operator, machine: str, name: str, *, ask: bool) -> None:
    request = saving.RestoreCheckpoint.parse({"machine": machine, "name": name})
    if ask:
        confirm_removal(f"Lose all that {machine} has done since {name}?")
    tell_notes(operator.call(request))
    print(f"Restored {machine} to {name}.")


def remove_checkpoint(operator: Operator, machine: str, name: str) -> None:
    operator.call(saving.DeleteSavedState.parse({"machine": machine, "name": name}))
    print(f"Removed the checkpoint {name}.")


def suspend(operator: Operator, machine: str, *, hibernate: bool) -> None:
    _show(operator.call(saving.SuspendMachine.parse({"machine": machine, "hibernate": hibernate})))


def resume(operator: Operator, machine: str) -> None:
    _show(operator.call(saving.ResumeMachine.parse({"machine": machine})))


def _show(result: saving.Suspended) -> None:
    tell_notes(result)
    print(f"{result.machine} is {result.state}.")
