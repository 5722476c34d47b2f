"""`firecell machine cp`. It keeps the rules of the tools, with the paths of `cp -r`."""

import json
import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any

import typer

from mcp_server.cli.machine.group import User, commands
from mcp_server.cli.operator import Operator, as_operator, operator_for, tell_notes
from mcp_server.cli.shared import AsJson, Tenant
from mcp_server.cli.terminal import tell, tell_progress
from policies.names import LOCAL_TENANT
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.api.trees import StatPath
from sandbox_core.concurrency import clock
from sandbox_core.errors import invalid_argument
from sandbox_core.home import cache_directory
from sandbox_core.rpc.client import SocketHost

_IN_A_MACHINE = re.compile(r"([^/:]+):(?:~(?:/|$))?(.*)", re.DOTALL)
Patterns = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="As in .gitignore. Repeatable.")
]


@commands.command()
def cp(
    source: Annotated[
        str, typer.Argument(help="A path, or MACHINE:PATH. DIR/. is what is in DIR.")
    ],
    destination: Annotated[str, typer.Argument(help="Likewise. A directory gets it inside.")],
    include: Patterns = None,
    exclude: Patterns = None,
    changed_only: Annotated[
        bool, typer.Option("--changed-only", help="Only what changed since it was copied in.")
    ] = False,
    branch: Annotated[
        str | None,
        typer.Option(help="Bring a checkout's work out as this branch of the destination."),
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Also delete here what the machine has deleted.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="On a conflict, replace the destination's file.")
    ] = False,
    user: User = "agent",
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Copy a file or a directory in or out. Skips secrets. Exits with 1 if incomplete."""
    # Late, or every other command of the group would wait for these.
    from sandbox_core.workspace import Workspace
    from sandbox_core.workspace.own_paths import located
    from sandbox_core.workspace.summary import INCOMPLETE

    operator = operator_for(tenant)
    options: dict[str, Any] = {"user": user, "exclude": exclude, "overwrite": overwrite}
    if not source or not destination:
        raise invalid_argument("A path is empty. For this directory, write a dot.")
    out, into = _IN_A_MACHINE.fullmatch(source), _IN_A_MACHINE.fullmatch(destination)
    if into and not out:
        if changed_only or delete or branch is not None:
            raise invalid_argument(
                "--changed-only, --delete and --branch are for copies out of a machine."
            )
        options |= {"machine": into[1], "include": include}
        top, request = located(_copy_in(operator, source, into[2] or ".", options))
    elif out and not into:
        if include:
            raise invalid_argument("--include is for copies into a machine.")
        options |= {
            "machine": out[1],
            "changed_only": changed_only,
            "branch": branch,
            "delete": delete,
        }
        top, request = located(_copy_out(out[2] or ".", destination, options))
    else:
        raise invalid_argument(
            "Give one of the two as MACHINE:PATH. Write a path on this host that has a colon "
            "as ./PATH."
        )
    protected = (operator.home.path, cache_directory())
    workspace = Workspace(SocketHost(operator.home), top, protected, may_be_home=True)
    result = clock.run(workspace.copy, tenant, request, tell_progress, as_operator())
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
    else:
        _describe(result)
    if result.conflicts or any(note.startswith(INCOMPLETE) for note in result.notes):
        raise typer.Exit(1)


def _own_name(source: str) -> str:
    """What it is called inside a directory. `app/.` stands for what is in `app`, and has none."""
    name = source.rstrip("/").rpartition("/")[2]
    return "" if name in (".", "..") else name


def _copy_in(operator: Operator, source: str, path: str, options: dict[str, Any]) -> CopyIn:
    from sandbox_core.workspace.own_paths import real_source

    real = str(real_source(source))
    where = {"machine": options["machine"], "user": options["user"]}
    there = operator.call(StatPath.parse(where | {"path": path})).entry
    if path.endswith("/") or (there is not None and there.kind == "directory"):
        path = str(PurePosixPath(path, _own_name(source)))
    return CopyIn.parse(options | {"source": real, "destination": path})


def _copy_out(path: str, destination: str, options: dict[str, Any]) -> CopyOut:
    if options["branch"] is None and (destination.endswith("/") or os.path.isdir(destination)):
        destination = os.path.join(destination, _own_name(path))
    return CopyOut.parse(options | {"source": path, "destination": destination})


def _describe(result: Copied | CopiedOut) -> None:
    files = "1 file" if result.files == 1 else f"{result.files} files"
    branch = result.branch if isinstance(result, CopiedOut) else None
    done = f"The branch {branch} adds or changes {files}." if branch else None
    print(done or f"Copied {files}, {result.size_bytes:,} bytes.", flush=True)
    lists = {"skipped": (result.skipped, result.more_skipped)}
    if isinstance(result, CopiedOut):
        lists["commit"] = result.commits or [], result.more_commits
        lists["protected"] = result.protected or [], result.more_protected
        lists["deleted in the machine"] = result.deleted, result.more_deleted
    else:
        lists["deleted on this host"] = result.deleted, result.more_deleted
        lists["tracked secret, copied"] = result.tracked_secrets or [], result.more_tracked_secrets
    lists["conflict"] = result.conflicts, result.more_conflicts
    for label, (paths, more) in lists.items():
        for path in [*paths, *([f"{more} more"] if more else [])]:
            tell(f"{label}: {path}")
    tell_notes(result)
