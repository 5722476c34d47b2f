"""Which paths have changed since each of several moments. No I/O.

A signature is a number that stands for a file's metadata, or None for no file. A directory's path
ends in a slash. Each change is stored once, under the latest mark before it.
"""

from .protocol import ORIGIN

Signatures = dict[str, int | None]


class _Segment:
    """The changes from one mark to the next."""

    def __init__(self) -> None:
        self.before: Signatures = {}
        self.after: Signatures = {}
        self.complete = True

    def extend(self, later: "_Segment") -> None:
        earlier = {path: self.before[path] for path in later.before.keys() & self.before.keys()}
        self.before.update(later.before)
        self.after.update(later.after)
        self.complete &= later.complete
        for path, signature in earlier.items():
            self.before[path] = signature
            self.drop_if_undone(path)

    def drop_if_undone(self, path: str) -> None:
        if self.before[path] == self.after[path]:
            del self.before[path], self.after[path]


class Journal:
    def __init__(self) -> None:
        self._latest = _Segment()
        self._segments = {ORIGIN: self._latest}
        # Rises with every change.
        self.revision = 0

    @property
    def marks(self) -> list[str]:
        return list(self._segments)

    def record(self, path: str, before: int | None, after: int | None) -> None:
        self.revision += 1
        self._latest.before.setdefault(path, before)
        self._latest.after[path] = after
        self._latest.drop_if_undone(path)

    def record_omission(self) -> None:
        self.revision += 1
        self._latest.complete = False

    def mark(self, name: str) -> None:
        if name not in self._segments:
            self._latest = self._segments[name] = _Segment()

    def unmark(self, name: str) -> None:
        if name != ORIGIN and name in self._segments:
            marks = self.marks
            earlier = self._segments[marks[marks.index(name) - 1]]
            segment = self._segments.pop(name)
            earlier.extend(segment)
            if segment is self._latest:
                self._latest = earlier

    def since(self, name: str) -> tuple[Signatures, Signatures, bool]:
        """Each changed path as it was and as it is, and whether those are all. Read only."""
        marks = self.marks
        total = self._segments[name]
        if total is not self._latest:
            total = _Segment()
            for mark in marks[marks.index(name) :]:
                total.extend(self._segments[mark])
        return total.before, total.after, total.complete
