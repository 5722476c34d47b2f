"""copy_out. Every decision is made, and every limit checked, before anything is written."""

import stat
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from anyio import from_thread, to_thread

from sandbox_core.api.copies import CopiedOut, CopyOut
from sandbox_core.api.trees import Entry
from sandbox_core.errors import invalid_argument, policy_denied
from sandbox_core.workspace.compare.records import BaseRecords
from sandbox_core.workspace.compare.three_way import Action
from sandbox_core.workspace.copy_out.scan import GuestEntry, GuestScan, find_source
from sandbox_core.workspace.copy_out.writer import HostWriter, PlannedRemoval, PlannedWrite
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts, is_safe
from sandbox_core.workspace.protection import Protection
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.streaming import kinds_differ
from sandbox_core.workspace.summary import CopySummary, Reason


async def copy_out(
    request: CopyOut, tree: HostTree, guest: GuestTree, summary: CopySummary
) -> CopiedOut:
    destination = await to_thread.run_sync(tree.locate, request.destination, "destination")
    source, entry = await find_source(guest, request.source)
    bases = await BaseRecords.load(guest, source, tree.path.joinpath(*destination))
    protection = await to_thread.run_sync(Protection, tree)
    scan = GuestScan(guest, source, protection, destination, summary)
    planner = _Planner(request, scan, tree, destination, protection, bases, summary)
    writes = await planner.plan(entry)
    try:
        writer = HostWriter(scan, tree, destination, protection, bases, summary)
        await writer.write(writes, planner.removals)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(tree.remove_empty_directories)
        raise
    finally:
        await bases.save(summary)
    return summary.copied_out(suggest_delete=not request.delete)


@dataclass(frozen=True)
class _Planner:
    """Paths are from the source. What is not async blocks."""

    request: CopyOut
    scan: GuestScan
    tree: HostTree
    destination: Parts
    protection: Protection
    bases: BaseRecords
    summary: CopySummary
    removals: list[PlannedRemoval] = field(default_factory=list)

    async def plan(self, source: Entry) -> list[PlannedWrite]:
        await to_thread.run_sync(self._check_destination, source.kind)
        await to_thread.run_sync(self._start_afresh_if_empty)
        items = [GuestEntry.of((), source)]
        if source.kind == "directory":
            known, selection, scope = await to_thread.run_sync(self._select)
            items += await self.scan.walk(selection, scope, self.request.changed_only)
            if self.request.delete and not self.request.changed_only:
                known = await to_thread.run_sync(self.bases.project_files)
            await to_thread.run_sync(self._list_deleted, known)
        else:
            self.summary.source_name = self.destination[-1]
        fingerprints = await self.scan.fingerprints(items, self._is_worth_a_digest)
        return await to_thread.run_sync(self._decide_all, items, fingerprints)

    def _check_destination(self, kind: str) -> None:
        destination = self.destination
        status = self.tree.status(destination)
        if status is not None and stat.S_ISDIR(status.st_mode) != (kind == "directory"):
            raise kinds_differ()
        if not all(map(is_safe, destination)):
            raise invalid_argument("Give a `destination` without control or invisible characters.")
        self.protection.look_around(destination)
        if self.protection.refusal(destination, kind):
            raise policy_denied(
                "`destination` is where secrets are kept, or where the host's tools would act on "
                "it unasked. Use another path, and let the user review it and move it there."
            )

    def _start_afresh_if_empty(self) -> None:
        """Whoever clears out a directory and copies to it again has deleted nothing on purpose."""
        mode = self.tree.mode(self.destination)
        if not mode or (stat.S_ISDIR(mode) and not self.tree.names(self.destination)):
            for path in (*self.bases.known(), ()):
                self.bases.forget_on_host(path)

    def _select(self) -> tuple[set[Parts], Selection, Scope]:
        """The guest has the tree's own ignore files, but not those that were above it."""
        known, root = set[Parts](), None
        if self.request.changed_only:
            known, origin = self.bases.project_files(), self.bases.origin()
            root = None if origin is None else self.tree.resolve(origin)
        selection = Selection(root or (), exclude=self.request.exclude, known=known)
        if root is None:
            return known, selection, Scope()
        above = selection.above_source(self.tree)
        return known, selection, selection.with_host_rules(above, self.tree, ())

    def _list_deleted(self, known: set[Parts]) -> None:
        for path in self.scan.gone(known):
            base, host_path = self.bases.of(path), self.destination + path
            mode = self.tree.mode(host_path)
            is_there = stat.S_ISREG(mode) or stat.S_ISLNK(mode)
            if base.was_removed and not (is_there or base.copied_in):
                continue
            if is_there and self.request.delete:
                self._plan_removal(path)
            elif is_there:
                may_go = self.request.overwrite
                with suppress(OSError):
                    may_go |= base.host_is_untouched(self.tree.fingerprint(host_path, mode))
                (self.summary.deleted if may_go else self.summary.conflict)(path)
            elif base.is_shared or base.written:  # The user has made the deletion too.
                self.bases.forget_on_host(path)
                if base.came_from_here:
                    self.bases.forget_in_guest(path)
            else:
                self.summary.deleted(path)

    def _plan_removal(self, path: Parts) -> None:
        """Even `overwrite` deletes nothing that the host has changed, or that no copy has had."""
        base, host_path = self.bases.of(path), self.destination + path
        if reason := self.protection.refusal(host_path, "file"):
            self.summary.skip(path, reason)
            return
        with suppress(OSError):
            if base.is_shared and (status := self.tree.status(host_path)):
                found = self.tree.fingerprint(host_path, status.st_mode)
                if base.host_is_untouched(found):
                    self.removals.append(PlannedRemoval(path, status, found))
                    return
        self.summary.conflict(path)

    def _is_worth_a_digest(self, path: Parts) -> bool:
        """Whether there is something to compare the file with."""
        if self.request.changed_only and self.bases.of(path).copied_in:
            return True
        return bool(self.tree.mode(self.destination + path))

    def _decide_all(
        self, items: list[GuestEntry], fingerprints: dict[Parts, str | None]
    ) -> list[PlannedWrite]:
        writes = []
        for item in items:
            from_thread.check_cancelled()
            try:
                if write := self._decide(item, fingerprints.get(item.path)):
                    writes.append(write)
            except NotADirectoryError:
                self.summary.conflict(item.path)
            except OSError:
                self.summary.skip(item.path, Reason.UNWRITABLE)
        return writes

    def _decide(self, item: GuestEntry, theirs: str | None) -> PlannedWrite | None:
        base, changed_only = self.bases.of(item.path), self.request.changed_only
        if changed_only and (item.kind == "directory" or not base.has_changed(theirs)):
            return None
        path = self.destination + item.path
        if reason := self.protection.refusal(path, item.kind):
            self.summary.skip(item.path, reason)
            return None
        if item.kind == "directory":
            return PlannedWrite(item)
        status = self.tree.status(path)
        if status and not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            self.summary.conflict(item.path)
            return None
        ours = status and self.tree.fingerprint(path, status.st_mode)
        action = base.copy_out_action(theirs, ours, changed_only)
        if action is Action.WRITE or (action is Action.CONFLICT and self.request.overwrite):
            return PlannedWrite(item, status, ours)
        if action is Action.CONFLICT:
            self.summary.conflict(item.path)
        # Only if shared: else guessing what a host file holds would earn the right to replace it.
        elif ours and ours == theirs and base.is_shared and base.has_changed(theirs):
            self.bases.record_out(item.path, ours, replaced=ours)
        return None
