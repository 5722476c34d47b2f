"""The interface of one step in the pipeline."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable

from policies.output._report import Counts, Report


class Stage(ABC):
    """A streaming rewrite of text. Every stage keeps these rules:

    - Its output and its counts do not depend on how the input was split into chunks.
    - Its time is linear, and what it holds back has a named limit.
    - It changes nothing in the pipeline's own output.
    - It holds nothing back and remembers nothing past a newline. Paging cleans each line by
      itself, which is what lets it start at any line of a large stream.
    """

    def __init__(self, counts: Counts) -> None:
        self._counts = counts

    @staticmethod
    @abstractmethod
    def leaves_alone(text: str) -> bool:
        """A quick test, true only if this stage would neither change nor report `text`.

        `text` is taken as a whole stream. When every stage says so, the pipeline is skipped.
        """

    @abstractmethod
    def feed(self, text: str, *, final: bool) -> str:
        """Return the output that `text` settles; with `final`, all that is left."""


class Pipeline:
    """Stages in order, with one report between them."""

    def __init__(self, stages: Iterable[Callable[[Counts], Stage]]) -> None:
        self._counts: Counts = defaultdict(int)
        self._stages = [stage(self._counts) for stage in stages]

    def feed(self, text: str, *, final: bool) -> str:
        for stage in self._stages:
            text = stage.feed(text, final=final)
        return text

    @property
    def report(self) -> Report:
        return Report(self._counts)
