"""Gitignore patterns, matched within a budget.

pathspec turns each pattern into a regular expression, and `*a*a*a*a*a*a*a*b` into one that
backtracks for hours. The guest writes some of these patterns, so they run on the `regex` engine,
which takes a timeout.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import regex
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from sandbox_core.errors import FirecellError, limit_reached
from sandbox_core.workspace.paths import Parts, joined

MAX_IGNORE_FILE_BYTES = 128 * 1024
MAX_TOTAL_PATTERN_CHARS = 1024 * 1024
MAX_MATCH_S = 1
MAX_TOTAL_MATCH_S = 60

_POSIX_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "a-fA-F0-9",
}


def too_costly() -> FirecellError:
    return limit_reached(
        "The patterns in a .gitignore, `include` or `exclude` are too large or too slow to match, "
        "so nothing was copied. Simplify them, or copy out without `changed_only`."
    )


class Budget:
    """What all the patterns of one copy may cost."""

    def __init__(self) -> None:
        self._chars = 0
        self._spent_s = 0.0

    def count(self, pattern: str) -> None:
        self._chars += len(pattern) + 1
        if self._chars > MAX_TOTAL_PATTERN_CHARS:
            raise too_costly()

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except TimeoutError:
            raise too_costly() from None
        self._spent_s += time.monotonic() - started
        if self._spent_s > MAX_TOTAL_MATCH_S:
            raise too_costly()


class _Rule(NamedTuple):
    negated: bool
    anchored: bool
    expression: str


class Patterns:
    """The lines of one file. They match an entry itself; what is below it is up to the walk."""

    def __init__(self, lines: Iterable[str], budget: Budget) -> None:
        self._budget = budget
        self._runs: list[tuple[bool, bool, regex.Pattern[str]]] = []
        rules = []
        with budget.spending():
            for line in lines:
                budget.count(line)
                if rule := _translate(line):
                    rules.append(rule)
            # The last match wins, so neighbours with one effect can be a single expression.
            for negated, neighbours in groupby(reversed(rules), lambda rule: rule.negated):
                run = list(neighbours)
                for anchored in (False, True):
                    if options := [rule.expression for rule in run if rule.anchored == anchored]:
                        self._runs.append((negated, anchored, _compile("|".join(options))))

    def match(self, path: Parts, is_directory: bool) -> bool | None:
        """False if a negation has the last word, and None if no pattern has any."""
        if not self._runs:
            return None
        slash = "/" if is_directory else ""
        name, whole = path[-1] + slash, joined(path) + slash
        for negated, anchored, expression in self._runs:
            with self._budget.spending():
                subject = whole if anchored else name
                if expression.fullmatch(subject, timeout=MAX_MATCH_S, concurrent=True):
                    return not negated
        return None


def _compile(expression: str) -> regex.Pattern[str]:
    return regex.compile(expression, regex.DOTALL | regex.VERSION0, cache_pattern=False)


def _translate(line: str) -> _Rule | None:
    """Like git, pass over a pattern that is not valid."""
    if not line.endswith("\\ "):
        line = line.rstrip()
    negated = line.startswith("!")
    glob = line.removeprefix("!").removesuffix("/")
    for name, members in _POSIX_CLASSES.items():
        glob = glob.replace(name, members)
    # pathspec and `regex` disagree on where a set with any other class in it ends, which would
    # let the rest of the pattern through as a raw expression.
    if line.startswith("#") or not glob.strip("/") or "[:" in glob:
        return None
    *parents, last = glob.removeprefix("/").split("/")
    # For these two endings pathspec gives an expression that matches only a part of the path.
    last = {"*": "?*", "**": "**/?*"}.get(last, last)
    pattern = "/".join(["", *parents, last]) + ("/" if line.endswith("/") else "")
    try:
        expression, _ = GitIgnoreSpecPattern.pattern_to_regex(pattern)
        if expression is None:
            return None
        if "[" in glob:
            _compile(expression)
    except (ValueError, regex.error):
        return None
    return _Rule(negated, "/" in glob, expression)
