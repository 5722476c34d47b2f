"""copy_out. Every decision is made, and every limit checked, before anything is written."""

import hashlib
import stat

import anyio
from anyio import from_thread, to_thread

from sandbox_core.api.copies import CopiedOut, CopyOut
from sandbox_core.api.trees import MAX_BATCH_BYTES, Entry
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.compare.records import BaseRecords
from sandbox_core.workspace.compare.three_way import Action, file_fingerprint, link_fingerprint
from sandbox_core.workspace.copy_out.scan import GuestEntry, GuestScan, Route, find_source
from sandbox_core.workspace.copy_out.writer import HostWriter, PlannedWrite
from sandbox_core.workspace.git.layout import git_directory_of
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts, is_safe
from sandbox_core.workspace.protection import Protection
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.summary import CopySummary, Reason


async def copy_out(
    request: CopyOut, tree: HostTree, guest: GuestTree, summary: CopySummary
) -> CopiedOut:
    destination = await to_thread.run_sync(tree.locate, request.destination, "destination")
    source, entry = await find_source(guest, request.source)
    bases = BaseRecords(await guest.records(), source, tree.path.joinpath(*destination))
    protection = await to_thread.run_sync(Protection, tree)
    route = Route(source, destination)
    planner = _Planner(request, route, tree, protection, bases, summary)
    writes = await planner.plan(guest, entry)
    try:
        delivery = HostWriter(route, tree, guest, protection, bases, summary)
        await delivery.carry_out(writes, planner.scan)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(tree.remove_empty_directories)
        raise
    finally:
        await bases.save(guest, summary)
    return summary.copied_out()


class _Planner:
    """Paths are from the source. What is not async blocks."""

    def __init__(
        self,
        request: CopyOut,
        route: Route,
        tree: HostTree,
        protection: Protection,
        bases: BaseRecords,
        summary: CopySummary,
    ) -> None:
        self._request = request
        self._route = route
        self._tree = tree
        self._protection = protection
        self._bases = bases
        self._summary = summary
        self.scan: GuestScan | None = None

    async def plan(self, guest: GuestTree, source: Entry) -> list[PlannedWrite]:
        await to_thread.run_sync(self._check_destination, source.kind)
        await to_thread.run_sync(self._start_afresh_if_empty)
        items = [GuestEntry.of((), source)]
        if source.kind == "directory":
            items += await self._scan(guest)
        else:
            self._summary.source_name = self._route.destination[-1]
        fingerprints = await self._fingerprints(guest, items)
        return await to_thread.run_sync(self._decide_all, items, fingerprints)

    def _check_destination(self, kind: str) -> None:
        destination = self._route.destination
        status = self._tree.status(destination)
        if status is not None and stat.S_ISDIR(status.st_mode) != (kind == "directory"):
            raise FirecellError(
                "invalid_argument",
                "One of `source` and `destination` is a directory, and the other is not. "
                "`destination` is the path that `source` gets, so end it with the new name.",
            )
        if not all(map(is_safe, destination)):
            raise FirecellError(
                "invalid_argument", "Give a `destination` without control or invisible characters."
            )
        self._protection.look_around(destination)
        if self._protection.refusal(destination, kind):
            raise FirecellError(
                "policy_denied",
                "`destination` is where secrets are kept, or where the host's tools would act on "
                "it unasked. Use another path, and let the user review it and move it there.",
            )

    def _start_afresh_if_empty(self) -> None:
        """Whoever clears out a directory and copies to it again has deleted nothing on purpose."""
        mode = self._tree.mode(self._route.destination)
        if not mode or (stat.S_ISDIR(mode) and not self._tree.names(self._route.destination)):
            for path in (*self._bases.known(), ()):
                self._bases.forget_on_host(path)

    async def _scan(self, guest: GuestTree) -> list[GuestEntry]:
        known = await to_thread.run_sync(self._known)
        selection, scope = await to_thread.run_sync(self._select, known)
        self.scan = scan = GuestScan(self._route, selection, self._protection, self._summary)
        await scan.walk(guest, scope, honour_gitignore=self._request.changed_only)
        await to_thread.run_sync(self._list_deleted, known, scan, selection)
        return scan.items

    def _known(self) -> set[Parts]:
        known = self._bases.known() if self._request.changed_only else set()
        return {path for path in known if git_directory_of(path) is None}

    def _select(self, known: set[Parts]) -> tuple[Selection, Scope]:
        """The guest has the tree's own ignore files, but not those that were above it."""
        origin = self._bases.origin() if self._request.changed_only else None
        base = None if origin is None else self._tree.resolve(origin)
        selection = Selection(base or (), exclude=self._request.exclude, known=known)
        if base is None:
            return selection, Scope()
        return selection, selection.with_host_rules(
            selection.above_source(self._tree), self._tree, ()
        )

    def _list_deleted(self, known: set[Parts], scan: GuestScan, selection: Selection) -> None:
        for path in sorted(filter(scan.is_gone, known)):
            from_thread.check_cancelled()
            if selection.excludes(path):
                continue
            history, host_path = self._bases.of(path), self._route.destination + path
            mode = self._tree.mode(host_path)
            if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                try:
                    is_untouched = history.host_is_untouched(
                        self._host_fingerprint(host_path, mode)
                    )
                except OSError:
                    is_untouched = False
                may_go = is_untouched or self._request.overwrite
                (self._summary.deleted if may_go else self._summary.conflict)(path)
            elif history.is_shared or history.written:  # The user has made the deletion too.
                self._bases.forget_on_host(path)
                if history.came_from_here:
                    self._bases.forget_in_guest(path)
            else:
                self._summary.deleted(path)

    async def _fingerprints(self, guest: GuestTree, items: list[GuestEntry]) -> dict[Parts, str]:
        """The guest's word on the files that there is something to compare with.

        A lie can hide its own change or fetch an unchanged file. It cannot make a host file
        replaceable, which rests on digests that were computed on the host.
        """
        wanted = await to_thread.run_sync(
            lambda: {item.path: item for item in filter(self._is_worth_a_digest, items)}
        )
        fingerprints = {}
        async for path, digest in guest.digest_all(self._route.source, list(wanted)):
            if digest is not None:
                fingerprints[path] = file_fingerprint(digest, wanted[path].executable)
            await self._summary.advance("files compared", 1)
        return fingerprints

    def _is_worth_a_digest(self, item: GuestEntry) -> bool:
        from_thread.check_cancelled()
        if item.kind != "file":
            return False
        if self._request.changed_only and self._bases.of(item.path).copied_in:
            return True
        return bool(self._tree.mode(self._route.destination + item.path))

    def _decide_all(
        self, items: list[GuestEntry], fingerprints: dict[Parts, str]
    ) -> list[PlannedWrite]:
        writes = []
        for item in items:
            from_thread.check_cancelled()
            is_link = item.kind == "link"
            theirs = link_fingerprint(item.target) if is_link else fingerprints.get(item.path)
            try:
                if write := self._decide(item, theirs):
                    writes.append(write)
            except NotADirectoryError:
                self._summary.conflict(item.path)
            except OSError:
                self._summary.skip(item.path, Reason.UNWRITABLE)
        return writes

    def _decide(self, item: GuestEntry, theirs: str | None) -> PlannedWrite | None:
        history, changed_only = self._bases.of(item.path), self._request.changed_only
        if changed_only and (item.kind == "directory" or not history.has_changed(theirs)):
            return None
        path = self._route.destination + item.path
        if reason := self._protection.refusal(path, item.kind):
            self._summary.skip(item.path, reason)
            return None
        if item.kind == "directory":
            return PlannedWrite(item)
        status = self._tree.status(path)
        if status and not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            self._summary.conflict(item.path)
            return None
        ours = status and self._host_fingerprint(path, status.st_mode)
        verdict = history.outward(theirs, ours, changed_only)
        if verdict is Action.WRITE or (verdict is Action.CONFLICT and self._request.overwrite):
            return PlannedWrite(item, status, ours)
        if verdict is Action.CONFLICT:
            self._summary.conflict(item.path)
        # Only if shared: else guessing what a host file holds would earn the right to replace it.
        elif ours and ours == theirs and history.is_shared and history.has_changed(theirs):
            self._bases.record_out(item.path, ours, replaced=ours)
        return None

    def _host_fingerprint(self, path: Parts, mode: int) -> str:
        if stat.S_ISLNK(mode):
            return link_fingerprint(self._tree.target(path))
        digest = hashlib.sha256()
        with self._tree.open(path) as file:
            while data := file.read(MAX_BATCH_BYTES):
                from_thread.check_cancelled()
                digest.update(data)
        return file_fingerprint(digest.hexdigest(), bool(mode & stat.S_IXUSR))
