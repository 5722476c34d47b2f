"""copy_out with `branch`. Nothing reaches the repository until all of it has been checked."""

from collections.abc import Iterable

from anyio import to_thread

from sandbox_core.api.copies import CopiedOut, CopyOut
from sandbox_core.errors import FirecellError, invalid_argument, not_ready
from sandbox_core.workspace.branch import names
from sandbox_core.workspace.branch.packing import packed, split, too_much
from sandbox_core.workspace.branch.quarantine import object_format, quarantined, unsound
from sandbox_core.workspace.branch.repository import Repository
from sandbox_core.workspace.compare.records import BaseRecords, Delivery
from sandbox_core.workspace.git.command import GitError
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.limits import MAX_ENTRIES
from sandbox_core.workspace.protection import Protection, ProtectionByName
from sandbox_core.workspace.summary import CopySummary


async def copy_to_branch(
    request: CopyOut, branch: str, tree: HostTree, guest: GuestTree, summary: CopySummary
) -> CopiedOut:
    names.check_form(branch)
    destination = await to_thread.run_sync(tree.locate, request.destination, "destination")
    top = tree.path.joinpath(*destination)
    try:
        repository = await to_thread.run_sync(Repository, tree, top, branch)
        known = await to_thread.run_sync(repository.known_commits)
        async with packed(guest, request.source, request.exclude, known) as work:
            tip, head = await work.tips()
            if object_format(tip) != repository.object_format:
                raise invalid_argument("The two repositories name objects by different hashes.")
            bases = await BaseRecords.load(guest, work.source, top)
            await work.list_left_out(bases, summary)
            summary.size_bytes = await work.size_bytes()
            async with quarantined(work, tip) as objects:
                repository.borrow(objects)
                await to_thread.run_sync(repository.check_whole, tip, head)
                await to_thread.run_sync(_describe, repository, tip, tree, destination, summary)
                earlier = bases.delivery(branch)
                tip = await to_thread.run_sync(_take, repository, tip, head, earlier)
        commits = await to_thread.run_sync(repository.move_to, tip)
    except GitError:
        raise not_ready(
            "The host's git cannot read or write the repository in `destination`, so the branch "
            "was not made. Ask the user to run `git fsck` there, and to see that its disk has room."
        ) from None
    bases.record_delivery(branch, Delivery(tip, head))
    await bases.save(summary)
    return summary.branched(branch, commits)


def bundle_to_branch(
    given: str, branch: str, bundle: str, tree: HostTree, summary: CopySummary
) -> CopiedOut:
    """Blocks. The bundle is from a server, which has checked its objects."""
    names.check_form(branch)
    destination = tree.locate(given, "destination")
    try:
        repository = Repository(tree, tree.path.joinpath(*destination), branch)
        tip = repository.unbundle(bundle)
        if repository.old and not repository.contains(tip, repository.old):
            raise _only_forward()
        _describe(repository, tip, tree, destination, summary)
        return summary.branched(branch, repository.move_to(tip))
    except GitError:
        raise not_ready(
            "The repository in `destination` cannot take the machine's commits, so the branch was "
            "not made. It must have all that the remotes of the machine's checkout have: fetch "
            "those, and copy again."
        ) from None


def _only_forward() -> FirecellError:
    return invalid_argument(
        "`branch` has commits on the host that the machine lacks, and only moves forward. "
        "Give a new name."
    )


def _describe(
    repository: Repository, tip: str, tree: HostTree, top: tuple[str, ...], summary: CopySummary
) -> None:
    try:
        changes, touched = repository.changes(tip), repository.touched_by_new_commits(tip)
    except GitError:
        raise unsound() from None
    protection = Protection(tree)
    protection.look_around(top)
    list_protected({*changes, *touched}, protection, top, summary)
    for path, status in changes.items():
        if status == "D":
            summary.deleted(split(path))
        else:
            summary.wrote_on_host(split(path), 0)


def list_protected(
    paths: Iterable[str], protection: ProtectionByName, top: tuple[str, ...], summary: CopySummary
) -> None:
    ordered = sorted(paths)
    if len(ordered) > MAX_ENTRIES:
        raise too_much(f"The commits change over {MAX_ENTRIES} files")
    for path in map(split, ordered):
        if protection.refusal(top + path, "link"):
            summary.protected(path)


def _take(repository: Repository, tip: str, head: str | None, earlier: Delivery | None) -> str:
    """Returns the branch's new tip: the machine's HEAD, or a last commit with all of its files."""
    old, parents = repository.old, [head] if head else []
    if old and not (head and repository.contains(head, old)):
        # The machine never has the last commit that a copy added, so the next must build on that.
        is_ours = earlier is not None and earlier.tip == old
        base = earlier and earlier.head
        if not is_ours or (base and not (head and repository.contains(head, base))):
            raise _only_forward()
        parents = [old] if head == base else [*parents, old]
    repository.take_objects(tip)
    tree = repository.tree_of(tip)
    if len(parents) == 1 and repository.tree_of(parents[0]) == tree:
        return parents[0]
    return repository.commit(tree, parents)
