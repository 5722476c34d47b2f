"""The stage that acts on terminal controls and removes them.

Merely deleting them would leave every frame of a progress bar, and a REPL's prompt once for each
key pressed. Emulating a screen would let output wipe out an error that came before it. So this is
a terminal with a single row: edits within the current line take effect, and a line that has ended
is out of reach. A move to any other row starts a new line. Queries are never answered.
"""

import re

from policies.output._report import Counts, Kind
from policies.output._sequences import ESC, SEQUENCE, STRING_INTRODUCERS, settled_chars

# A longer line is passed on in pieces of this size, with no newline added. As on a terminal that
# wraps, a carriage return then reaches only the last piece.
MAX_ROW_CHARS = 4096
# The most blanks or copies that one sequence can make, so that a few bytes cannot become a flood.
MAX_FILL_CHARS = 80

_CONTROL = re.compile(rf"(\r\r*|\x08\x08*|{SEQUENCE.pattern})")
# Private and intermediate characters give a final character some other meaning.
_STANDARD_CSI = re.compile(r"\x1b\[(?P<first>[0-9]*)[0-9:;]*(?P<final>[@-~])")
# Save, restore, down, next line, up and reset, by the final character of a CSI that does the same.
_ESCAPES_AS_CSI = {"7": "s", "8": "u", "D": "B", "E": "E", "M": "A", "c": "H"}

_SGR_CONCEAL = "8"
_SGR_COLOURS = ("38", "48", "58")
_SGR_COLOUR_ARGUMENTS = {"5": 1, "2": 3}  # A palette index, or red, green and blue.


def has_controls(text: str) -> bool:
    return ESC in text or "\r" in text or "\b" in text


class _Row:
    """Text and a cursor. Each code point takes one column, whatever its width on a screen."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self.text = ""
        self.column = 0

    def take(self) -> str:
        """Give up the text, which nothing can change after this, and start an empty row."""
        text, self.text, self.column = self.text, "", 0
        return text

    def write(self, text: str) -> str:
        """Print `text`, which holds no newline. Return the pieces that it filled and left."""
        if self.column + len(text) <= MAX_ROW_CHARS:
            self._overwrite(text)
            return ""
        room = MAX_ROW_CHARS - self.column
        last_piece = len(text) - ((len(text) - room) % MAX_ROW_CHARS or MAX_ROW_CHARS)
        self.text = self.text.ljust(self.column)
        self._overwrite(text[:room])
        filled = self.take() + text[room:last_piece]
        self._overwrite(text[last_piece:])
        return filled

    def repeat(self, count: int) -> str:
        """Print the character before the cursor again. Returns as `write` does."""
        previous = self.text[max(self.column - 1, 0) : self.column]
        return self.write(previous * self._cap(count, MAX_FILL_CHARS))

    def move_to(self, column: int) -> None:
        limit = min(max(len(self.text) + MAX_FILL_CHARS, self.column), MAX_ROW_CHARS)
        self.column = self._cap(max(column, 0), limit)

    def insert_blanks(self, count: int) -> None:
        if self.column < len(self.text):
            count = self._cap(count, min(MAX_FILL_CHARS, MAX_ROW_CHARS - len(self.text)))
            self.text = self.text[: self.column] + " " * count + self.text[self.column :]

    def delete(self, count: int) -> None:
        """Remove characters at the cursor, and close the gap."""
        text = self.text[: self.column] + self.text[self.column + count :]
        self._counts[Kind.OVERWRITTEN_CHARS] += len(self.text) - len(text)
        self.text = text

    def erase(self, start: int, end: int = MAX_ROW_CHARS) -> None:
        """Blank the columns from `start` up to `end`."""
        erased = len(self.text[start:end])
        self._counts[Kind.OVERWRITTEN_CHARS] += erased
        rest = self.text[end:]
        self.text = self.text[:start] + (" " * erased + rest if rest else "")

    def _overwrite(self, text: str) -> None:
        if not text:
            return
        start, end = self.column, self.column + len(text)
        if start < len(self.text):
            self._counts[Kind.OVERWRITTEN_CHARS] += min(end, len(self.text)) - start
        self.text = self.text[:start].ljust(start) + text + self.text[end:]
        self.column = end

    def _cap(self, value: int, limit: int) -> int:
        if value <= limit:
            return value
        self._counts[Kind.CAPPED_SEQUENCES] += 1
        return limit


class Terminal:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._row = _Row(counts)
        self._saved_column: int | None = None
        self._unfinished_sequence = ""
        self._output: list[str] = []

    def feed(self, text: str, *, final: bool) -> str:
        text = self._unfinished_sequence + text
        settled = len(text) if final else settled_chars(text)
        text, self._unfinished_sequence = text[:settled], text[settled:]

        # Splitting on a group gives text, control, text, ..., text.
        parts = _CONTROL.split(text) if has_controls(text) else [text]
        self._print(parts[0])
        for control, following in zip(parts[1::2], parts[2::2], strict=True):
            self._obey(control)
            self._print(following)
        if final:
            self._output.append(self._row.take())

        output = "".join(self._output)
        self._output.clear()
        return output

    def _print(self, text: str) -> None:
        if "\n" in text:
            first, last = text.index("\n"), text.rindex("\n") + 1
            self._output += (self._row.write(text[:first]), self._row.take(), text[first:last])
            self._saved_column = None
            text = text[last:]
        if text:
            self._output.append(self._row.write(text))

    def _obey(self, control: str) -> None:
        if control[0] == "\r":
            self._counts[Kind.CARRIAGE_RETURNS] += len(control)
            self._row.column = 0
        elif control[0] == "\b":
            self._counts[Kind.BACKSPACES] += len(control)
            self._row.move_to(self._row.column - len(control))
        elif control[1] in STRING_INTRODUCERS:
            self._counts[Kind.CONTROL_STRINGS] += 1
        else:
            self._counts[Kind.ESCAPE_SEQUENCES] += 1
            if control[1] != "[":
                if final := _ESCAPES_AS_CSI.get(control[1:]):
                    self._obey_csi(final, 0)
            elif control[-1] == "m":
                self._counts[Kind.CONCEAL_SEQUENCES] += _conceals(control[2:-1])
            elif csi := _STANDARD_CSI.fullmatch(control):
                self._obey_csi(csi["final"], int(csi["first"] or 0))

    def _obey_csi(self, final: str, parameter: int) -> None:
        row, count = self._row, parameter or 1
        match final, parameter:
            case "K" | "J", 0:
                row.erase(row.column)
            case "K", 1:
                row.erase(0, row.column + 1)
            case "K", 2:
                row.erase(0)
            case "C" | "a", _:
                row.move_to(row.column + count)
            case "D", _:
                row.move_to(row.column - count)
            case "G" | "`", _:
                row.move_to(count - 1)
            case "X", _:
                row.erase(row.column, row.column + count)
            case "P", _:
                row.delete(count)
            case "@", _:
                row.insert_blanks(count)
            case "b", _:
                self._output.append(row.repeat(count))
            case "s", _:
                self._saved_column = row.column
            case "u", _ if self._saved_column is not None:
                row.move_to(self._saved_column)
            case "A" | "B" | "E" | "F" | "H" | "J" | "d" | "e" | "f" | "u", _:
                self._saved_column = None
                if text := row.take():
                    self._output += (text, "\n")


def _conceals(parameters: str) -> bool:
    """Whether these SGR parameters hide text. The 8 in `38;5;8` is only a colour."""
    if _SGR_CONCEAL not in parameters:
        return False
    codes = (code.lstrip("0") for code in parameters.split(";"))
    for code in codes:
        if code == _SGR_CONCEAL:
            return True
        if code in _SGR_COLOURS:
            for _ in range(_SGR_COLOUR_ARGUMENTS.get(next(codes, ""), 0)):
                next(codes, "")
    return False
