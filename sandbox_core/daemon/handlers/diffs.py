"""What has changed in a machine's files since its birth, a checkpoint or copy_in.

The guest's own journal usually knows. The host never reads a guest's disk, so for what a file used
to hold, or for a checkpoint that is not in the machine's past, it restores the earlier state in a
guest of its own and asks that. Its processes stay frozen, and it is destroyed afterwards.
What copy_in sent is on record, and needs no such guest.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from anyio import to_thread

from policies.output import Report, show_file
from sandbox_core.api.base import User
from sandbox_core.api.saving import COPY_IN, Diff, DiffMachine
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.engines.engines import Engines, could_not_start
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import Guest
from sandbox_core.errors import not_found
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.agent.protocol import ORIGIN, WRITE_COUNT_BITS, RefusedError
from sandbox_core.guest.agent.summary import classify, fold_git, summarize
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.machines import copy_records, originals
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.guest_files import Asker, GuestFiles
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.sanitizing import INCOMPLETE, sanitize_in_thread, show_changes
from sandbox_core.workspace.compare.copied_in import is_within
from sandbox_core.workspace.compare.records import all_copied_in
from sandbox_core.workspace.guest_tree import GuestTree

_MAX_LINES = 60
_MAX_CHANGES_BYTES = 64 * 1024 * 1024
_BYTES_PER_CHANGE = 200
_MAX_PAGES = 200
_MAX_PATCHED_FILES = 30
_MAX_PATCHED_FILE_BYTES = 1000 * 1000
_PATCH_CHARS = 10_000

_T = TypeVar("_T")
_Kinds = dict[str, list[str]]
# What a file used to hold, or None if that is not known.
_ReadOld = Callable[[str], Awaitable[bytes | None]]


@dataclass
class _Signatures:
    before: dict[str, int | None] = field(default_factory=dict)
    after: dict[str, int | None] = field(default_factory=dict)
    complete: bool = True


@dataclass(eq=False)
class _Earlier:
    """The earlier state, which is only restored if it is asked something."""

    _machine: Machine
    _checkpoint: str | None
    _engines: Engines
    _capacity: Capacity

    def __post_init__(self) -> None:
        self._guest: Guest | None = None
        self._room = ExitStack()

    @property
    def was_booted(self) -> bool:
        return self._guest is not None and self._guest.lost_memory

    def mark(self) -> str:
        if self._checkpoint is None:
            return self._machine.row.birth_mark
        row = self._machine.row
        return self._machine.saved_states.get(row.tenant, row.id, self._checkpoint).bundle

    async def ask(self, call: Callable[[Agent], Awaitable[_T]], *, while_held: bool = False) -> _T:
        supervisor = self._machine.supervisor
        try:
            if self._guest is None:
                async with supervisor.locked():
                    saved = supervisor.bundle.birth
                    if self._checkpoint:
                        saved = self._engines.bundle(self.mark())
                    self._room.enter_context(self._capacity.starting(self._machine.size.memory_mib))
                    self._guest = await self._engines.revive(saved, None, may_boot=True)
                await self._guest.resume()
            return await call(self._guest.agent)
        except (EngineError, UnresponsiveError, ProtocolError) as error:
            raise could_not_start(error) from error

    async def aclose(self) -> None:
        with self._room:
            if self._guest is not None:
                await self._guest.destroy()


@handlers.add
async def diff_machine(
    call: Call, request: DiffMachine, engines: Engines, capacity: Capacity
) -> Diff:
    machine = await call.use(request.machine)
    user: User = "root" if (await call.limits()).allow_root else "agent"
    secrets = list(machine.lifecycle.secrets)
    earlier = _Earlier(machine, request.since, engines, capacity)
    # One at a time, which bounds the guests and the memory that diffs can take.
    async with machine.diffing, aclosing(earlier):
        files = GuestFiles(machine.supervisor, user)
        path = await files.resolve(request.path) if request.path else ""
        if request.since == COPY_IN:
            guest = GuestTree(_Steps(files), call.tenant, call.caller, request.machine, user)
            kinds, is_complete, read_old = await _since_copy_in(machine, guest, path)
        else:
            changes = await _changes(machine, earlier)
            kinds = await sanitize_in_thread(_classify_within, changes, path)
            is_complete, read_old = changes.complete, partial(_read, GuestFiles(earlier, user))
        shown, report = await sanitize_in_thread(
            lambda: show_changes(
                {kind: summarize(paths, _MAX_LINES) for kind, paths in kinds.items()}, secrets
            )
        )
        notes = [] if is_complete else [INCOMPLETE]
        patch = None
        if request.path:
            patch, more = await _patch(read_old, files, kinds, notes, secrets)
            report += more
        if earlier.was_booted:
            notes.append(
                "The earlier state had to be booted from its disk, and may lack its last writes."
            )
    return Diff(files=shown, patch=patch, sanitized=report.as_dict(), notes=notes)


@dataclass(frozen=True)
class _Steps:
    """A `Host` for the steps of a copy that read one machine's files."""

    _files: GuestFiles

    async def call(self, tenant: str, request: Any, *_: object, **__: object) -> Any:
        return await self._files.do(request)


async def _since_copy_in(
    machine: Machine, guest: GuestTree, path: str
) -> tuple[_Kinds, bool, _ReadOld]:
    """The changes, whether those are all, and a way to read what was sent."""
    supervisor = machine.supervisor
    async with supervisor.locked():
        stored = await to_thread.run_sync(copy_records.read, supervisor.bundle)
    everything = await to_thread.run_sync(all_copied_in, stored)
    if not everything.fingerprints and not everything.directories:
        raise not_found(
            f"Nothing has been copied into machine `{machine.row.name}`. Leave out `since`, or "
            "name a checkpoint."
        )
    sent = everything.within(path)
    modified, deleted = await sent.modified_and_deleted(guest)
    if (changes := await _since(supervisor, ORIGIN)) is None:
        raise RefusedError("unknown_mark")
    written = (p for p, now in changes.after.items() if now is not None and is_within(p, path))
    added = await to_thread.run_sync(sent.added_among, written)

    async def read_old(path: str) -> bytes | None:
        async with supervisor.locked():
            content = await to_thread.run_sync(originals.read, supervisor.bundle, path)
        return content if content is not None and sent.was_sent(path, content) else None

    return {"added": added, "modified": modified, "deleted": deleted}, changes.complete, read_old


async def _read(then: GuestFiles, path: str) -> bytes:
    return (await then.read(path, 0, _MAX_PATCHED_FILE_BYTES + 1)).data


def _classify_within(changes: _Signatures, path: str) -> _Kinds:
    within = {p: s for p, s in changes.after.items() if is_within(p, path)}
    kinds = classify(changes.before, within)
    return kinds if "/.git/" in f"{path}/" else fold_git(kinds)


async def _changes(machine: Machine, earlier: _Earlier) -> _Signatures:
    if (changes := await _since(machine.supervisor, earlier.mark())) is not None:
        return changes
    # Each has gone its own way from a past that they share.
    for mark in (machine.row.birth_mark, ORIGIN):
        ours = await _since(machine.supervisor, mark)
        if ours and (theirs := await _since(earlier, mark)):
            before, after = {**ours.before, **theirs.after}, {**theirs.before, **ours.after}
            if mark == ORIGIN:  # One of them has been booted since.
                before, after = _without_write_counts(before), _without_write_counts(after)
            return _Signatures(before, after, ours.complete and theirs.complete)
    raise RefusedError("unknown_mark")


def _without_write_counts(signatures: dict[str, int | None]) -> dict[str, int | None]:
    return {path: each and each & ~WRITE_COUNT_BITS for path, each in signatures.items()}


async def _since(asker: Asker, mark: str) -> _Signatures | None:
    """None if the guest has no such mark."""
    changes, count, size_bytes = _Signatures(), 0, 0
    for _ in range(_MAX_PAGES):
        try:
            page = await asker.ask(lambda agent: agent.changes(mark, count))  # noqa: B023 (called at once)
        except RefusedError as error:
            if error.reason == "unknown_mark":
                return None
            raise
        for path, before, after in page.changes:
            changes.before[path], changes.after[path] = before, after
            size_bytes += len(path) + _BYTES_PER_CHANGE
        count += len(page.changes)
        if not page.more or size_bytes > _MAX_CHANGES_BYTES:
            break
    changes.complete = page.complete and not page.more
    return changes


async def _patch(
    read_old: _ReadOld,
    now: GuestFiles,
    kinds: _Kinds,
    notes: list[str],
    secrets: list[str],
) -> tuple[str, Report]:
    added = set(kinds["added"])
    # Edits come first, or a build's output could leave no room for them.
    paths = [path for each in kinds.values() for path in each if not path.endswith("/")]
    paths.sort(key=lambda path: (path in added, path))
    text, done, unreadable = b"", 0, 0
    for path in paths[:_MAX_PATCHED_FILES]:
        if len(text) > _PATCH_CHARS:
            break
        done += 1
        try:
            old = None
            if path not in added and (old := await read_old(path)) is None:
                unreadable += 1
                continue
            text += await now.patch(path, old, _MAX_PATCHED_FILE_BYTES)
        except RefusedError:
            unreadable += 1
    page = await sanitize_in_thread(
        lambda: show_file(
            text[: 8 * _PATCH_CHARS],
            at_start=False,
            at_end=True,
            max_lines=None,
            budget_chars=_PATCH_CHARS,
            secrets=secrets,
            before=b"",
        )
    )
    if unreadable:
        notes.append(
            f"The patch leaves out {unreadable} that are over 1 MB, are not readable files, or "
            "whose earlier text was not kept."
        )
    if done < len(paths) or page.consumed_bytes < len(text):
        notes.append("The patch is cut short. Give a narrower `path`, or use read_file.")
    return page.text, page.report
