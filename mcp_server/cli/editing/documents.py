"""Changing a config's text by as little as will give it new values, in any syntax. No I/O."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

Document = dict[str, Any]
Keys = tuple[str, ...]


class Syntax(Protocol):
    """Each function raises ValueError for text that it cannot take."""

    def load(self, text: str) -> Document: ...

    def comments(self, text: str) -> list[str]: ...

    def put(self, text: str, keys: Keys, value: Any) -> str:
        """All keys but the last lead to a table that is there."""

    def delete(self, text: str, keys: Keys) -> str: ...


def rewritten(syntax: Syntax, text: str, wanted: Document) -> str:
    """Raises ValueError unless the result reads back as `wanted`, with every comment."""
    result = text
    for keys, value in _changes(syntax.load(text), wanted):
        result = syntax.delete(result, keys) if value is ... else syntax.put(result, keys, value)
    if syntax.load(result) != wanted or not _keeps_comments(syntax, text, result):
        raise ValueError("the edit would change more than firecell's entry")
    return result


def only_adds(syntax: Syntax, before: str, after: str) -> bool:
    """Whether `after` still has every value and every comment of `before`."""
    try:
        has_values = _contains(syntax.load(after), syntax.load(before))
        return has_values and _keeps_comments(syntax, before, after)
    except ValueError:
        return False


def _changes(old: Document, new: Document, above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The value of a key to delete is `...`, since None is JSON's null."""
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from _changes(old[key], value, (*above, key))
        elif old.get(key, ...) != value:
            yield (*above, key), value
    yield from (((*above, key), ...) for key in old if key not in new)


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _contains(whole[key], part[key]) for key in part)
    return bool(whole == part)


def _keeps_comments(syntax: Syntax, before: str, after: str) -> bool:
    return Counter(syntax.comments(before)) <= Counter(syntax.comments(after))
