"""Read a TOML file into a pydantic model, or say where it is wrong and how to fix it.

Messages name keys but never quote text values: a file may hold a secret, and the message may be
shown to an agent.
"""

import codecs
import difflib
import json
import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

# Room for thousands of host names, yet small enough to read on every tool call.
MAX_FILE_BYTES = 256 * 1024

M = TypeVar("M", bound=BaseModel)
Table = dict[str, Any]
Key = tuple[str | int, ...]

_BARE_KEY = r"[A-Za-z0-9_-]+"
_STRING = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_LONG_STRING = r'"""(?:[^\\]|\\[\s\S])*?"{3,5}' + r"|'''[\s\S]*?'{3,5}"
_KEY_PART = rf"[ \t]*(?:{_BARE_KEY}|{_STRING})[ \t]*"
_STATEMENT_HEAD = re.compile(rf"[ \t]*(?P<brackets>\[*)(?P<key>{_KEY_PART}(?:\.{_KEY_PART})*)[=\]]")
# Strings and comments are matched only so that the brackets and newlines inside them are not.
_TOKEN = re.compile(rf"{_LONG_STRING}|{_STRING}|#.*|[\[\]{{}}\n]")
_LIST_TOKEN = re.compile(rf"{_TOKEN.pattern}|\S")
# Before Python 3.14, tomllib gives the position of an error only as part of its message.
_POSITION = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)$")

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

        Raises BadFileError for the mistake that comes first in the file.
        """
        # Strict validation of Python objects would refuse a list for a tuple, and a string for a
        # path or an enum. Strict JSON takes those, and still refuses "4" for 4 and 1 for true.
        try:
            as_json = json.dumps(self.table if table is None else table, default=str)
        except (ValueError, RecursionError) as error:
            raise _too_complex(self.path) from error
        try:
            return model.model_validate_json(as_json, strict=True)
        except ValidationError as error:
            mistakes = error.errors()
        lines = {key: line for line, key in reversed(list(_keys_by_line(self.text)))}
        # A misspelt key also counts as a missing one, and the misspelling is the better clue.
        first = min(mistakes, key=lambda m: (m["type"] == "missing", _line(lines, m["loc"]) or 0))
        key = tuple(part for part in first["loc"] if part != "[key]")
        # Raised outside the handler, since pydantic's error quotes values into a traceback.
        raise BadFileError(self.path, *_explain(first, model), line=_line(lines, key), key=key)


def load_model(path: Path, model: type[M]) -> M:
    """Read `path` into `model`. Raises BadFileError, also when there is no such file."""
    return load(path).validate(model)


def load(path: Path) -> TomlFile:
    """Read and parse `path`. Raises BadFileError, also when there is no such file."""
    content = read_if_present(path)
    if content is None:
        raise BadFileError(path, "no such file", "Check the path, or create the file")
    return parse(path, content)


def read_if_present(path: Path) -> bytes | None:
    """Return the file's bytes, or None only if it is really absent. Raises BadFileError."""
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise BadFileError(path, "not a regular file", "Put a TOML file in its place")
            with open(descriptor, "rb", closefd=False) as file:
                content = file.read(MAX_FILE_BYTES + 1)
        finally:
            os.close(descriptor)
    except FileNotFoundError as error:
        for step in (path, *path.parents):
            if os.path.exists(step):
                break
            if os.path.islink(step):
                cause = f"the symbolic link {step} leads nowhere"
                raise BadFileError(path, cause, "Restore its target, or remove it") from error
        return None
    except OSError as error:
        remedy = "Check the path, and that the user who runs firecell may read it"
        raise BadFileError(path, f"cannot be read ({error.strerror})", remedy) from error
    if len(content) > MAX_FILE_BYTES:
        cause = f"larger than {MAX_FILE_BYTES // 1024} KiB"
        raise BadFileError(path, cause, "Check that it is the right file, or shorten it")
    return content


def parse(path: Path, content: bytes) -> TomlFile:
    """Parse `content`, which was read from `path`. Raises BadFileError."""
    text = _decode(path, content).replace("\r\n", "\n").removesuffix("\n") + "\n"
    try:
        return TomlFile(path, text, tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(path, text, str(error)) from error
    except (ValueError, RecursionError) as error:
        raise _too_complex(path) from error


def _decode(path: Path, content: bytes) -> str:
    # TOML demands plain UTF-8, but Notepad and PowerShell write byte order marks and UTF-16.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8"
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, errors="replace").count("\n") + 1
        cause = f"not valid {encoding.upper()}"
        raise BadFileError(path, cause, "Save the file as UTF-8", line=line) from None


def _too_complex(path: Path) -> BadFileError:
    return BadFileError(path, "holds a value too long or too deeply nested", "Simplify it")


def _syntax_error(path: Path, text: str, message: str) -> BadFileError:
    position = _POSITION.search(message)
    if position is None or position[1] is None:
        # The parser ran off the end, so the useful line is the one that left something open.
        line = _first_unparsable_line(text)
        character = ""
        remedy = "Close the quote or bracket that opens here"
    else:
        line = int(position[1])
        column = int(position[2]) - 1
        character = text.split("\n")[line - 1][column : column + 1]
        remedy = _syntax_remedy(message)
    cause = f"not valid TOML ({_POSITION.sub('', message)})"
    if "\0" in text:
        cause, remedy = "holds NUL bytes", "Save the file as UTF-8 text"
    elif character == "\r" or "'\\r'" in message:
        cause, remedy = "a line ends in a bare CR", "Save the file with LF or CRLF line endings"
    elif character == "`":
        cause, remedy = "unexpected backtick", "Remove the Markdown fence, or use plain quotes"
    elif not character.isascii():
        # Curly quotes and no-break spaces, pasted from a document, look right in an editor.
        name = unicodedata.name(character, f"U+{ord(character):04X}")
        cause, remedy = f"unexpected {name}", "Retype it with plain ASCII quotes and spaces"
    keys = (key for start, key in reversed(list(_keys_by_line(text))) if start <= line)
    key = next(keys, ())
    return BadFileError(path, cause, remedy, line=line, key=key)


def _syntax_remedy(message: str) -> str:
    if message.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return "Give each key and each [table] only once"
    if message.startswith("Unclosed"):
        return "Add the comma or closing bracket that is missing on this line or above"
    return (
        "Write key = value, with text in quotes, numbers without units or commas, "
        "true and false in lower case, and comments after #"
    )


def _first_unparsable_line(text: str) -> int:
    for line, statement in _statements(text):
        try:
            tomllib.loads(statement)
        except tomllib.TOMLDecodeError:
            return line
    return text.count("\n")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Cut `text` at each newline outside a value, and number the pieces by their first line.

    tomllib keeps no positions. This scan serves messages only, and never decides a value.
    """
    line, start, depth = 1, 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and depth <= 0:
            statement = text[start : token.end()]
            yield line, statement
            line, start = line + statement.count("\n"), token.end()
    yield line, text[start:]


def _keys_by_line(text: str) -> Iterator[tuple[int, Key]]:
    """Yield each statement's line and full key, which is empty if it has none."""
    table: Key = ()
    last_index: dict[Key, int] = {}
    for line, statement in _statements(text):
        head = _STATEMENT_HEAD.match(statement)
        parts = _split_key(head["key"]) if head else ()
        if head is None or not parts:
            yield line, ()
        elif not head["brackets"]:
            yield line, (*table, *parts)
            for index, offset in enumerate(_item_offsets(statement[head.end() :])):
                yield line + offset, (*table, *parts, index)
        else:
            table = ()
            for part in parts[:-1]:
                table += (part,)
                if table in last_index:
                    table += (last_index[table],)
            table += (parts[-1],)
            if head["brackets"] == "[[":
                last_index[table] = last_index.get(table, -1) + 1
                table += (last_index[table],)
            yield line, table


def _item_offsets(value: str) -> Iterator[int]:
    """For each item of a list, how many lines below its key it starts."""
    if not value.lstrip().startswith("["):
        return
    offset, depth, item_is_due = 0, 0, False
    for token in _LIST_TOKEN.findall(value):
        if item_is_due and token[0] not in "#\n]":
            yield offset
            item_is_due = False
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        item_is_due |= depth == 1 and token in ("[", ",")
        offset += token.count("\n")


def _split_key(dotted: str) -> tuple[str, ...]:
    try:
        nested = tomllib.loads(f"{dotted} = false")
    except tomllib.TOMLDecodeError:
        return ()
    parts = []
    while nested:
        part, nested = nested.popitem()
        parts.append(part)
    return tuple(parts)


def _line(lines: dict[Key, int], key: Key) -> int | None:
    """Return the first line that sets `key` or, failing that, the nearest table around it."""
    if key in lines:
        return lines[key]
    for length in range(len(key), 0, -1):
        found = [line for other, line in lines.items() if other[:length] == key[:length]]
        if found:
            return min(found)
    return None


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
        return "holds a value too long or too deeply nested", "Simplify it"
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
