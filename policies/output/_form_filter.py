"""Rules out many forms of secrets in one pass over the data, instead of one pass for each.

A token of 1,000 characters has about a hundred forms. Python's own regular expressions would try
them one by one, so this uses Rust's, which pydantic brings, and which runs them as one automaton.
"""

from collections.abc import Iterable

from pydantic_core import SchemaValidator, core_schema

# Up to this many forms, a pass of `bytes.find` for each is faster than the automaton.
_FEW_FORMS = 24
# Building an automaton costs about as much as searching this much without one.
_BUILD_AFTER_BYTES = 1024 * 1024
# These two bound the size of one automaton, and the time to build it.
_MAX_GROUP_FORMS = 256
_MAX_ENDING_BYTES = 64
# pydantic takes only text. Bytes that this makes alike can add a candidate, and never lose one.
_TO_ASCII = bytes(range(128)) * 2


class FormFilter:
    def __init__(self, forms: Iterable[bytes]) -> None:
        self._groups: list[tuple[SchemaValidator, list[bytes]]] = []
        self._rest = list(forms)
        self._seen_bytes = 0

    def candidates(self, data: bytes) -> list[bytes]:
        """Each form that is in `data`, and maybe others, in the order in which they were given."""
        if self._seen_bytes >= _BUILD_AFTER_BYTES and len(self._rest) > _FEW_FORMS:
            # One in each call, so that no call takes long.
            group, self._rest = self._rest[:_MAX_GROUP_FORMS], self._rest[_MAX_GROUP_FORMS:]
            self._groups.append((_automaton(group), group))
        self._seen_bytes += len(data)
        if not self._groups:
            return self._rest
        text = (data if data.isascii() else data.translate(_TO_ASCII)).decode("ascii")
        found = (group for automaton, group in self._groups if automaton.isinstance_python(text))
        return [form for group in (*found, self._rest) for form in group]


def _automaton(forms: list[bytes]) -> SchemaValidator:
    """It accepts a text that holds the ending of any form. How a token begins is often public."""
    endings = {form[-_MAX_ENDING_BYTES:].translate(_TO_ASCII) for form in forms}
    choices = "|".join("\\x" + ending.hex(" ").replace(" ", "\\x") for ending in endings)
    # Without the anchor, Rust would skip ahead to what begins like a form. That is faster, but its
    # time then tells whoever chooses the text how much of a guess is right.
    pattern = f"(?s)^.*?(?:{choices})"
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
