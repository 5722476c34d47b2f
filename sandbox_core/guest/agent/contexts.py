"""The table of contexts. Each gets an interpreter with its first cell, and after losing one."""

from collections.abc import Callable, Mapping
from functools import partial

from .cells import GuestCell
from .cgroups import Cgroup, JobCgroups
from .changes import Changes
from .codec import Fields
from .commands import Child
from .interpreter import Interpreter
from .jobs import GuestJobs
from .loop import Loop
from .protocol import MAX_CONTEXTS, MAX_PICTURE_BYTES, RefusedError

# Those of the latest cells, for a host that has yet to fetch them.
_MAX_KEPT_PICTURE_BYTES = 3 * MAX_PICTURE_BYTES
_MAX_CELLS_WITH_PICTURES = 64

_Key = tuple[str, str, str]


class Context:
    def __init__(self, key: _Key, cwd: str) -> None:
        self.cwd = cwd
        self.listing = dict(zip(("user", "language", "context", "cwd"), (*key, cwd), strict=True))
        self.interpreter: Interpreter | None = None

    @property
    def is_lost(self) -> bool:
        return self.interpreter is not None and not self.interpreter.is_alive


def _key(fields: Fields) -> _Key:
    return fields["user"], fields["language"], fields["context"]


class Contexts:
    def __init__(self, loop: Loop, cgroups: JobCgroups, changes: Changes, jobs: GuestJobs) -> None:
        self._loop = loop
        self._cgroups = cgroups
        self._changes = changes
        self._jobs = jobs
        self._contexts: dict[_Key, Context] = {}
        self._pictures: dict[str, list[bytes]] = {}

    def listed(self) -> list[Fields]:
        return [context.listing for context in self._contexts.values()]

    def idle_tasks(self) -> int:
        return sum(c.interpreter.idle_tasks for c in self._contexts.values() if c.interpreter)

    def create(self, fields: Fields, cwd: str) -> Context:
        """Unless it exists. One that has lost its interpreter gives way to a new one."""
        if (key := _key(fields)) not in self._contexts:
            if len(self._contexts) >= MAX_CONTEXTS:
                lost = [other for other, context in self._contexts.items() if context.is_lost]
                if not lost:
                    raise RefusedError("too_many_contexts")
                del self._contexts[lost[0]]
            self._contexts[key] = Context(key, cwd)
        return self._contexts[key]

    def end(self, fields: Fields) -> None:
        if (context := self._contexts.get(_key(fields))) is None:
            raise RefusedError("unknown_context")
        if context.interpreter is not None:
            context.interpreter.kill()
            context.interpreter = None
        if fields["remove"]:
            del self._contexts[_key(fields)]

    def start_cell(
        self,
        fields: Fields,
        code: str,
        cwd: str,
        spawn: Callable[[str, Cgroup, str, Mapping[int, int]], Child],
    ) -> GuestCell:
        """`cwd` is for a context that is new. `spawn` is as for an interpreter, after a cwd."""
        is_new = _key(fields) not in self._contexts
        context = self.create(fields, cwd)

        def make() -> GuestCell:
            earlier = interpreter = context.interpreter
            if interpreter is None or not interpreter.is_alive:
                start = partial(spawn, context.cwd)
                interpreter = Interpreter(self._loop, self._cgroups, fields["language"], start)
                context.interpreter = interpreter
                self._jobs.on_exit[interpreter.pid] = interpreter.on_exit
            was_lost = earlier is not None and earlier.ended_unseen
            parts = self._loop, self._cgroups, self._changes, interpreter
            cell = GuestCell(*parts, fields, code, context_was_lost=was_lost)
            interpreter.add(cell)
            return cell

        try:
            cell = self._jobs.add(fields["job"], make)
        except BaseException:
            if is_new and context.interpreter is None:
                del self._contexts[_key(fields)]
            raise
        cell.listeners.append(lambda: self._keep_pictures(fields["job"], cell))
        return cell

    def _keep_pictures(self, job: str, cell: GuestCell) -> None:
        if cell.end is None or not cell.pictures:
            return
        self._pictures[job], cell.pictures = cell.pictures, []
        kept = self._pictures.values()
        while (
            len(kept) > _MAX_CELLS_WITH_PICTURES
            or sum(len(picture) for each in kept for picture in each) > _MAX_KEPT_PICTURE_BYTES
        ):
            del self._pictures[next(iter(self._pictures))]

    def picture(self, job: str, index: int) -> bytes:
        if job not in self._pictures:
            raise RefusedError("unknown_job")
        return self._pictures[job][index]
