"""Copying a project in, and its work out to where it replaces nothing of the person's."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import anyio
from anyio import to_thread

from mcp_server.cli.machine.attachment import AttachedJob, no_input
from mcp_server.cli.operator import as_operator
from mcp_server.cli.run.record import Record, Run
from mcp_server.cli.run.summary import listed
from mcp_server.cli.terminal import tell_progress
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.api.jobs import Exec
from sandbox_core.errors import FirecellError, HostFaultError, limit_reached, not_ready
from sandbox_core.home import cache_directory
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system.files import require_room, sync_path
from sandbox_core.workspace import Workspace
from sandbox_core.workspace.git.command import Git, GitError
from sandbox_core.workspace.own_paths import located
from sandbox_core.workspace.summary import INCOMPLETE, Reason

# In a project that is no git checkout, the work of each run is in a directory below this one.
_WORK_DIRECTORY = ".firecell"
_MAX_ARCHIVE_BYTES = 4 * 1024**3
_ARCHIVE_TIMEOUT_S = 600
# tar exits with 1 if a file changed while it was read.
_ARCHIVE = "tar -cz --exclude=node_modules --exclude=.venv --exclude=__pycache__ . || [ $? = 1 ]"
# Commits that the branch does not get. The user's own were copied in, and the host has those.
_OTHER_TIPS = """
git for-each-ref --no-merged HEAD --format='%(objectname)' refs/heads refs/stash | sort -u
git worktree list --porcelain | grep '^worktree ' | tail -n +2
"""
_OBJECT_ID = re.compile("[0-9a-f]{40,64}")
_ROUTINE = (".git/", "__pycache__/", "node_modules/", ".venv/")


async def _copy(run: Run, request: CopyIn | CopyOut) -> Copied | CopiedOut:
    home = run.operator.home
    top, request = await to_thread.run_sync(located, request)
    workspace = Workspace(SocketHost(home), top, (home.path, cache_directory()), may_be_home=True)
    return await workspace.copy(run.operator.tenant, request, tell_progress, as_operator())


async def copy_in(run: Run, record: Record) -> list[str]:
    """Returns notes for the person."""
    paths = {"source": str(record.project), "destination": record.guest_directory}
    exclude = [] if record.is_checkout else [f"/{_WORK_DIRECTORY}/"]
    copied = await _copy(run, CopyIn.parse({"machine": run.name, "exclude": exclude, **paths}))
    return listed("Not copied in", _worth_telling(copied))


def _worth_telling(copied: Copied | CopiedOut) -> list[str]:
    unwanted = tuple(f"({each.value})" for each in (Reason.IGNORED, Reason.EXCLUDED))
    routine = (*unwanted, *(f"{each} (protected)" for each in _ROUTINE))
    told = [each for each in copied.skipped if not each.endswith(routine)]
    # The unwanted come last in the list, so any other that is cut off may be somebody's work.
    if copied.more_skipped and not copied.skipped[-1].endswith(unwanted):
        told.append(f"up to {copied.more_skipped} paths that are not named here")
    return told


async def bring_out(run: Run, record: Record) -> tuple[list[str], bool]:
    """Returns lines for the summary, and whether all the work is out. Safe to repeat."""
    try:
        copied, where = await _copy_work(run, record)
        lines = [where, *_describe(copied)]
        missing = _worth_telling(copied) + copied.conflicts
        if record.is_checkout and await _may_have_other_commits(run, record):
            missing.append("another branch, a stash or a work tree")
        if not missing and not any(note.startswith(INCOMPLETE) for note in copied.notes):
            return lines, True
        lines += listed("Left out", missing)
    except FirecellError as error:
        record.branch = None
        lines = [f"The work could not be copied out. {error.message}"]
    try:
        await _archive(run, record)
    except FirecellError as error:
        return [*lines, f"It could not be archived. {error.message}"], False
    return [*lines, f"The machine's whole project is in {run.archive}, unchecked."], True


async def _copy_work(run: Run, record: Record) -> tuple[CopiedOut, str]:
    copy = _to_branch if record.is_checkout else _to_directory
    try:
        return await copy(run, record)
    except HostFaultError:  # The daemon may have stopped meanwhile. This waits for the next.
        await run.has_machine(record)
        return await copy(run, record)


def _describe(copied: CopiedOut) -> list[str]:
    return [
        *listed("Commits", copied.commits or [], copied.more_commits, separator="; "),
        *listed("Files changed", copied.written, copied.more_written),
        *listed("Files deleted", copied.deleted, copied.more_deleted),
        *listed("Read before you check it out", copied.protected or [], copied.more_protected),
    ]


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


async def _copy_out(run: Run, record: Record, destination: Path, **options: object) -> CopiedOut:
    paths = {"source": record.guest_directory, "destination": str(destination)}
    copied = await _copy(run, CopyOut.parse({"machine": run.name, **paths, **options}))
    assert isinstance(copied, CopiedOut)
    return copied


async def _to_branch(run: Run, record: Record) -> tuple[CopiedOut, str]:
    if record.branch is None:
        taken = await _ask_git(record, "for-each-ref", "--format=%(refname)", "refs/heads")
        # git keeps branches as files, so a branch `firecell` leaves no room for any below it.
        wanted = f"firecell{'-' if 'refs/heads/firecell' in taken else '/'}{run.name}"
        record.branch = next(x for x in _numbered(wanted) if f"refs/heads/{x}" not in taken)
        run.save(record)
    copied = await _copy_out(run, record, record.project, branch=record.branch)
    if copied.commits or copied.written or copied.deleted:
        return copied, f"The work is on the branch {record.branch}."
    return copied, f"Nothing changed, so the branch {record.branch} has no new commit."


def _free_place(parent: Path, name: str) -> Path:
    return next(parent / each for each in _numbered(name) if not os.path.lexists(parent / each))


async def _to_directory(run: Run, record: Record) -> tuple[CopiedOut, str]:
    place = await to_thread.run_sync(_free_place, record.project / _WORK_DIRECTORY, run.name)
    copied = await _copy_out(run, record, place, changed_only=True)
    if copied.written:
        return copied, f"This is no git checkout, so the changed files are in {place}."
    return copied, "No file was added or edited."


async def _ask_git(record: Record, *arguments: str, stdin: bytes = b"") -> list[str]:
    git = Git(record.project)
    try:
        return (await to_thread.run_sync(lambda: git.ask(*arguments, stdin=stdin))).splitlines()
    except (GitError, OSError):
        raise not_ready(f"git cannot read the repository in {record.project}.") from None


async def _may_have_other_commits(run: Run, record: Record) -> bool:
    where = {"machine": run.name, "cwd": record.guest_directory}
    try:
        listing = await run.operator.ask(Exec.parse({**where, "command": _OTHER_TIPS}))
        tips = listing.stdout.split()
        if listing.status != "exited" or not all(map(_OBJECT_ID.fullmatch, tips)):
            return True
        asked = "".join(f"{tip}\n" for tip in tips).encode()
        found = await _ask_git(record, "cat-file", "--batch-check", stdin=asked) if tips else []
    except FirecellError:
        return True
    return any(" commit " not in line for line in found)


async def _archive(run: Run, record: Record) -> None:
    """firecell never unpacks it."""
    draft = run.archive.with_suffix(".draft")
    where = {"machine": run.name, "cwd": record.guest_directory, "timeout_s": _ARCHIVE_TIMEOUT_S}

    async def keep(data: bytes) -> None:
        if await file.tell() + len(data) > _MAX_ARCHIVE_BYTES:
            raise limit_reached(f"It is over {_MAX_ARCHIVE_BYTES} bytes.")
        require_room(run.directory, len(data))
        await file.write(data)

    async def drop(_: bytes) -> None: ...

    try:
        async with await anyio.open_file(draft, "wb") as file:
            job = await AttachedJob.start(run.operator, {**where, "command": _ARCHIVE})
            result = await job.run(no_input, keep, drop)
        if (result.status, result.exit_code) != ("exited", 0):
            raise not_ready("tar failed in the machine.")
        await to_thread.run_sync(sync_path, draft)
        draft.replace(run.archive)
    except OSError as error:
        raise limit_reached(f"Cannot write {draft}: {error.strerror}.") from error
    finally:
        with suppress(FileNotFoundError):
            draft.unlink()
