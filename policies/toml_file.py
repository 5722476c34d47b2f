"""Parse a TOML file into a pydantic model, or say where it is wrong and how to fix it.

Messages name keys but never quote text values: a file may hold a secret, and the message may be
shown to an agent.
"""

import difflib
import functools
import json
import re
import secrets
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import tomlkit
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from tomlkit import items
from tomlkit.exceptions import TOMLKitError

M = TypeVar("M", bound=BaseModel)
Table = dict[str, Any]
Key = tuple[str | int, ...]

_BARE_KEY = r"[A-Za-z0-9_-]+"
# Before Python 3.14, tomllib gives the position of an error only as part of its message.
_POSITION = re.compile(r" \(at line (\d+), column (\d+)\)$")

_TOO_COMPLEX = ("holds a value too long or too deeply nested", "Simplify it")
_EXPECTED_TYPES = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text in quotes",
    "path_type": "a path in quotes",
    "list_type": "a list in square brackets",
    "tuple_type": "a list in square brackets",
    "dict_type": "a table",
    "model_type": "a table",
}
_FOUND_TYPES = {
    bool: "true or false",
    int: "a number",
    float: "a decimal number",
    str: "text",
    list: "a list",
    dict: "a table",
}


class BadFileError(Exception):
    """A file cannot be used. Reads as `FILE, line N: KEY: cause. Remedy.`"""

    def __init__(
        self, path: Path, cause: str, remedy: str, *, line: int | None = None, key: Key = ()
    ) -> None:
        self.path = path
        self.line = line
        self.key = _spell(key)
        place = str(path) if line is None else f"{path}, line {line}"
        super().__init__(": ".join(filter(None, [place, self.key, f"{cause}. {remedy}."])))


@dataclass(frozen=True)
class TomlFile:
    """A parsed file, which keeps its text so that a bad value can be traced to its line."""

    path: Path
    text: str
    table: Table

    def validate(self, model: type[M], table: Table | None = None) -> M:
        """Build `model` from this file, or from a `table` derived from it.

        Raises BadFileError for one of the mistakes in it.
        """
        # Strict validation of Python objects would refuse a list for a tuple, and a string for a
        # path or an enum. Strict JSON takes those, and still refuses "4" for 4 and 1 for true.
        try:
            as_json = json.dumps(self.table if table is None else table, default=str)
        except (ValueError, RecursionError) as error:
            raise BadFileError(self.path, *_TOO_COMPLEX) from error
        try:
            return model.model_validate_json(as_json, strict=True)
        except ValidationError as error:
            mistakes = error.errors()
        # A misspelt key also counts as a missing one, and the misspelling is the better clue.
        first = min(mistakes, key=lambda mistake: mistake["type"] == "missing")
        key = tuple(part for part in first["loc"] if part != "[key]")
        # Raised outside the handler, since pydantic's error quotes values into a traceback.
        raise self.mistake(key, *_explain(first, model))

    def mistake(self, key: Key, cause: str, remedy: str) -> BadFileError:
        return BadFileError(self.path, cause, remedy, line=_line_of(self.text, key), key=key)


def parse(path: Path, content: bytes) -> TomlFile:
    """Parse `content`, which was read from `path`. Raises BadFileError."""
    if content.endswith(bytes(4)):  # As a file does whose last blocks never reached the disk.
        raise BadFileError(path, "ends in NUL bytes", "Write the file again")
    try:
        # TOML demands plain UTF-8, but Notepad and PowerShell write byte order marks and UTF-16.
        text = content.decode(json.detect_encoding(content))
        # With a last line end, so that a mistake in the last line has a position.
        return TomlFile(path, text, tomllib.loads(text + "\n"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFileError(path, "not valid UTF-8", "Save the file as UTF-8", line=line) from None
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(path, text, str(error)) from error
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, *_TOO_COMPLEX) from error


def _syntax_error(path: Path, text: str, message: str) -> BadFileError:
    cause = f"not valid TOML ({_POSITION.sub('', message)})"
    if (position := _POSITION.search(message)) is None:
        return BadFileError(path, cause, "Finish the last value, or close what is left open")
    line, column = map(int, position.groups())
    written = text.split("\n")[line - 1].removesuffix("\r")
    character = written[column - 1 : column]
    if character == "\r" or "'\\r'" in message:
        cause, remedy = "a line ends in a bare CR", "Save the file with LF or CRLF line endings"
    elif character == "`":
        cause, remedy = "unexpected backtick", "Remove the Markdown fence, or use plain quotes"
    elif not character.isascii():
        # Curly quotes and no-break spaces, pasted from a document, look right in an editor.
        name = unicodedata.name(character, f"U+{ord(character):04X}")
        cause, remedy = f"unexpected {name}", "Retype it with plain ASCII quotes and spaces"
    elif message.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        remedy = "Give each key and each [table] only once"
    elif message.startswith("Unclosed"):
        remedy = "Add the comma or closing bracket that is missing on this line or above"
    else:
        remedy = (
            "Write key = value, with text in quotes, numbers without units or commas, "
            "true and false in lower case, and comments after #"
        )
    head = re.match(r"[ \t]*([\w.-]+)[ \t]*=", written)
    key = tuple(head[1].split(".")) if head else ()
    return BadFileError(path, cause, remedy, line=line, key=key)


@functools.lru_cache(maxsize=8)  # A bad policy is looked at again on every call.
def _line_of(text: str, key: Key) -> int | None:
    """The line that sets `key` or, failing that, the nearest table around it.

    No parser keeps positions. So tomlkit marks the place, and writes the file out again.
    """
    parent: Any
    step: Any
    mark, parent, step = secrets.token_hex(), None, None
    try:
        item: Any = (document := tomlkit.parse(text))
        for part in key:
            try:
                parent, step, item = item, part, item[part]
            except (LookupError, TypeError):
                break
        if parent is None:
            return None
        # A table without a heading of its own begins where its first member does.
        while not _has_heading(item) and isinstance(item, dict | items.AoT) and item:
            parent, step = item, next(iter(item)) if isinstance(item, dict) else 0
            item = parent[step]
        if _has_heading(item):
            item.comment(mark)
        else:
            parent[step] = mark
        before, found, _ = document.as_string().partition(mark)
    except (TOMLKitError, LookupError, TypeError, ValueError, RecursionError):
        return None
    return before.count("\n") + 1 if found else None


def _has_heading(item: object) -> bool:
    return isinstance(item, items.Table) and not item.is_super_table()


def _spell(key: Key) -> str:
    spelt = ""
    for part in key:
        if isinstance(part, int):
            spelt += f"[{part}]"
        else:
            # Quoting also escapes terminal controls and shows look-alike letters for what they are.
            spelt += "." + (part if re.fullmatch(_BARE_KEY, part) else json.dumps(part))
    return spelt.removeprefix(".")


def _explain(mistake: ErrorDetails, model: type[BaseModel]) -> tuple[str, str]:
    """Return the cause and the remedy, in TOML's words rather than Python's."""
    kind = mistake["type"]
    if kind == "extra_forbidden":
        return "unknown key", suggest_key(mistake["loc"], model)
    if kind == "missing":
        return "missing", "Add this key"
    if kind == "json_invalid":
        return _TOO_COMPLEX
    if kind in _EXPECTED_TYPES:
        found = _FOUND_TYPES.get(type(mistake["input"]), "this")
        unquoted = found == "text" and kind in ("bool_type", "int_type", "float_type")
        remedy = f"Write {_EXPECTED_TYPES[kind]}" + (", without quotes" if unquoted else "")
        if isinstance(mistake["input"], dict) and kind in ("list_type", "tuple_type"):
            remedy += ", or for a list of tables put each heading in [[double brackets]]"
        return f"cannot be {found}", remedy
    cause = mistake["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return cause, mistake.get("ctx", {}).get("remedy", "Change the value")


def suggest_key(key: Key, model: type[BaseModel], *, may_move: bool = True) -> str:
    """The remedy for a key that `model` does not have."""
    name = str(key[-1]).lower().replace("-", "_")
    known = list(dict.fromkeys(_known_keys(model)))
    # Indexes, and names that the user chose, are steps of a key that no model declares.
    table: Key = ()
    for part in key[:-1]:
        if (*table, part) in known:
            table += (part,)
    siblings = [str(other[-1]) for other in known if other[:-1] == table]
    # A table whose name the user chooses has no heading to point to.
    homes = [other[:-1] for other in _known_keys(model, in_named=False) if other[-1] == name]
    if may_move and homes and name not in siblings:
        return f"Move it under [{_spell(homes[0])}]" if homes[0] else "Move it above every [table]"
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"Did you mean {close[0]}? If not, remove it"
    return f"Remove it, or use one of: {', '.join(sorted(siblings))}"


def _known_keys(annotation: Any, *, in_named: bool = True) -> Iterator[Key]:
    if in_named or get_origin(annotation) is not dict:
        for argument in get_args(annotation):
            yield from _known_keys(argument, in_named=in_named)
    for name, field in getattr(annotation, "model_fields", {}).items():
        yield (name,)
        for inner in _known_keys(field.annotation, in_named=in_named):
            yield (name, *inner)
