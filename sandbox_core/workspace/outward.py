"""copy_out. Every decision is made, and every limit checked, before anything is written."""

import hashlib
import stat

import anyio
from anyio import from_thread, to_thread

from sandbox_core.api.copies import CopiedOut, CopyOut
from sandbox_core.api.trees import MAX_BATCH_BYTES, Entry
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.baseline import Baseline
from sandbox_core.workspace.delivery import Delivery, Order
from sandbox_core.workspace.git_layout import git_directory_of
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.history import Verdict, file_fingerprint, link_fingerprint
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.ledger import Ledger, Reason
from sandbox_core.workspace.names import Parts, is_safe
from sandbox_core.workspace.protection import Protection
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.survey import Item, Route, Survey, find_source


async def copy_out(request: CopyOut, tree: HostTree, guest: GuestTree, ledger: Ledger) -> CopiedOut:
    destination = await to_thread.run_sync(tree.locate, request.destination, "destination")
    source, entry = await find_source(guest, request.source)
    baseline = Baseline(await guest.records(), source, tree.path.joinpath(*destination))
    protection = await to_thread.run_sync(Protection, tree)
    route = Route(source, destination)
    planner = _Planner(request, route, tree, protection, baseline, ledger)
    orders = await planner.plan(guest, entry)
    try:
        delivery = Delivery(route, tree, guest, protection, baseline, ledger)
        await delivery.carry_out(orders, planner.survey)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(tree.remove_empty_directories)
        raise
    finally:
        await baseline.save(guest, ledger)
    return ledger.copied_out()


class _Planner:
    """Paths are from the source. What is not async blocks."""

    def __init__(
        self,
        request: CopyOut,
        route: Route,
        tree: HostTree,
        protection: Protection,
        baseline: Baseline,
        ledger: Ledger,
    ) -> None:
        self._request = request
        self._route = route
        self._tree = tree
        self._protection = protection
        self._baseline = baseline
        self._ledger = ledger
        self.survey: Survey | None = None

    async def plan(self, guest: GuestTree, source: Entry) -> list[Order]:
        await to_thread.run_sync(self._check_destination, source.kind)
        await to_thread.run_sync(self._start_afresh_if_empty)
        items = [Item.of((), source)]
        if source.kind == "directory":
            items += await self._survey(guest)
        else:
            self._ledger.source_name = self._route.destination[-1]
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
            for path in (*self._baseline.known(), ()):
                self._baseline.forget_on_host(path)

    async def _survey(self, guest: GuestTree) -> list[Item]:
        known = await to_thread.run_sync(self._known)
        selection, scope = await to_thread.run_sync(self._select, known)
        self.survey = survey = Survey(self._route, selection, self._protection, self._ledger)
        await survey.walk(guest, scope, honour_gitignore=self._request.changed_only)
        await to_thread.run_sync(self._list_deleted, known, survey, selection)
        return survey.items

    def _known(self) -> set[Parts]:
        known = self._baseline.known() if self._request.changed_only else set()
        return {path for path in known if git_directory_of(path) is None}

    def _select(self, known: set[Parts]) -> tuple[Selection, Scope]:
        """The guest has the tree's own ignore files, but not those that were above it."""
        origin = self._baseline.origin() if self._request.changed_only else None
        base = None if origin is None else self._tree.resolve(origin)
        selection = Selection(base or (), exclude=self._request.exclude, known=known)
        if base is None:
            return selection, Scope()
        return selection, selection.with_host_rules(
            selection.above_source(self._tree), self._tree, ()
        )

    def _list_deleted(self, known: set[Parts], survey: Survey, selection: Selection) -> None:
        for path in sorted(filter(survey.is_gone, known)):
            from_thread.check_cancelled()
            if selection.excludes(path):
                continue
            history, host_path = self._baseline.history(path), self._route.destination + path
            mode = self._tree.mode(host_path)
            if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                try:
                    is_untouched = history.host_is_untouched(
                        self._host_fingerprint(host_path, mode)
                    )
                except OSError:
                    is_untouched = False
                may_go = is_untouched or self._request.overwrite
                (self._ledger.deleted if may_go else self._ledger.conflict)(path)
            elif history.is_shared or history.delivered:  # The user has made the deletion too.
                self._baseline.forget_on_host(path)
                if history.came_from_here:
                    self._baseline.forget_in_guest(path)
            else:
                self._ledger.deleted(path)

    async def _fingerprints(self, guest: GuestTree, items: list[Item]) -> dict[Parts, str]:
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
            await self._ledger.advance("files compared", 1)
        return fingerprints

    def _is_worth_a_digest(self, item: Item) -> bool:
        from_thread.check_cancelled()
        if item.kind != "file":
            return False
        if self._request.changed_only and self._baseline.history(item.path).copied_in:
            return True
        return bool(self._tree.mode(self._route.destination + item.path))

    def _decide_all(self, items: list[Item], fingerprints: dict[Parts, str]) -> list[Order]:
        orders = []
        for item in items:
            from_thread.check_cancelled()
            is_link = item.kind == "link"
            theirs = link_fingerprint(item.target) if is_link else fingerprints.get(item.path)
            try:
                if order := self._decide(item, theirs):
                    orders.append(order)
            except NotADirectoryError:
                self._ledger.conflict(item.path)
            except OSError:
                self._ledger.skip(item.path, Reason.UNWRITABLE)
        return orders

    def _decide(self, item: Item, theirs: str | None) -> Order | None:
        history, changed_only = self._baseline.history(item.path), self._request.changed_only
        if changed_only and (item.kind == "directory" or not history.has_changed(theirs)):
            return None
        path = self._route.destination + item.path
        if reason := self._protection.refusal(path, item.kind):
            self._ledger.skip(item.path, reason)
            return None
        if item.kind == "directory":
            return Order(item)
        status = self._tree.status(path)
        if status and not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            self._ledger.conflict(item.path)
            return None
        ours = status and self._host_fingerprint(path, status.st_mode)
        verdict = history.outward(theirs, ours, changed_only)
        if verdict is Verdict.WRITE or (verdict is Verdict.CONFLICT and self._request.overwrite):
            return Order(item, status, ours)
        if verdict is Verdict.CONFLICT:
            self._ledger.conflict(item.path)
        # Only if shared: else guessing what a host file holds would earn the right to replace it.
        elif ours and ours == theirs and history.is_shared and history.has_changed(theirs):
            self._baseline.record_out(item.path, ours, replaced=ours)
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
