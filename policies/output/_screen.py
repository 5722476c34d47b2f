"""What a full-screen program has left on its terminal, for a person to read.

Unlike `_terminal`, this lets later output wipe out what came before, so it is never for a model.
The terminal's size is not known, and may have changed many times. So lines never wrap, and the
height is that of the lowest row that the program names. A library would need both numbers.
"""

import re
import unicodedata
from collections import deque

from policies.output._sequences import SEQUENCE

MAX_ROWS = 300
MAX_COLUMNS = 1000
MAX_SCROLLED_LINES = 1000
_MIN_ROWS = 24
_TAB_COLUMNS = 8
# Stands in the second column of a wide character.
_FILLER = "\0"

_CONTROL = re.compile(rf"({SEQUENCE.pattern}|[\x00-\x1f\x7f])")
_CSI = re.compile(r"\x1b\[([0-9]{0,9})(?:;([0-9]{0,9}))?([@-~])")
_NAMED_ROW = re.compile(r"\x1b\[(?:([0-9]{1,3})(?:;[0-9]*)?[Hfd]|[0-9]*;([0-9]{1,3})r)")
_OTHER_SCREEN = re.compile(r"\x1b\[\?(?:47|1047|1049)h|\x1bc")


def last_screen(data: bytes) -> str:
    """With the lines that have scrolled off it. The text is still to be sanitized."""
    text = data.decode(errors="replace")
    named = (int(row or bottom) for row, bottom in _NAMED_ROW.findall(text))
    lowest = max((row for row in named if 1 < row <= MAX_ROWS), default=MAX_ROWS)
    screen = _Screen(max(lowest, _MIN_ROWS))
    # Splitting on a group gives text, control, text, ..., text.
    for index, part in enumerate(_CONTROL.split(text)):
        if index % 2:
            screen.obey(part)
        elif part:
            screen.write(part)
    lines = (line.replace(_FILLER, "").rstrip() for line in (*screen.scrolled, *screen.rows))
    return "\n".join(lines).strip("\n")


def _in_columns(character: str) -> str:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return ""
    return character + _FILLER * (unicodedata.east_asian_width(character) in ("W", "F"))


class _Screen:
    def __init__(self, height: int) -> None:
        self.rows = [""] * height
        self.scrolled = deque[str](maxlen=MAX_SCROLLED_LINES)
        self._row = self._column = 0
        self._saved = 0, 0
        # The rows that scroll, from the first to the one after the last.
        self._top, self._end = 0, height

    def write(self, text: str) -> None:
        text = text if text.isascii() else "".join(map(_in_columns, text))
        self._splice(self._column, self._column + len(text), text)
        self._move(self._row, self._column + len(text))

    def obey(self, control: str) -> None:
        row, column = self._row, self._column
        match control:
            case "\r":
                self._column = 0
            case "\b":
                self._move(row, column - 1)
            case "\t":
                self._move(row, column + _TAB_COLUMNS - column % _TAB_COLUMNS)
            case "\n" | "\x1bD" if row == self._end - 1:
                self._scroll_up(self._top, 1)
            case "\n" | "\x1bD":
                self._move(row + 1, column)
            case "\x1bM" if row == self._top:
                self._scroll_down(self._top, 1)
            case "\x1bM":
                self._move(row - 1, column)
            case "\x1b7" | "\x1b[s":
                self._saved = row, column
            case "\x1b8" | "\x1b[u":
                self._move(*self._saved)
            case _ if _OTHER_SCREEN.fullmatch(control):
                self._erase(0, len(self.rows))
                self._move(0, 0)
            case _ if csi := _CSI.fullmatch(control):
                first, second = (min(int(each or 0), MAX_COLUMNS) for each in csi.group(1, 2))
                self._obey_move(csi[3], first or 1, second)
                self._obey_edit(csi[3], first)

    def _obey_move(self, final: str, count: int, second: int) -> None:
        row, column, height = self._row, self._column, len(self.rows)
        match final:
            case "A" | "F":
                self._move(row - count, column if final == "A" else 0)
            case "B" | "E":
                self._move(row + count, column if final == "B" else 0)
            case "C" | "D":
                self._move(row, column + (count if final == "C" else -count))
            case "G":
                self._move(row, count - 1)
            case "d":
                self._move(count - 1, column)
            case "H" | "f":
                self._move(count - 1, second - 1)
            case "r" if count < (end := min(second or height, height)):
                self._top, self._end = count - 1, end
                self._move(0, 0)

    def _obey_edit(self, final: str, parameter: int) -> None:
        row, column, count = self._row, self._column, parameter or 1
        match final, parameter:
            case "K" | "J", 0:
                self._splice(column, MAX_COLUMNS, "")
                self._erase(row + 1, len(self.rows) if final == "J" else row + 1)
            case "K" | "J", 1:
                self._splice(0, column + 1, " " * (column + 1))
                self._erase(0 if final == "J" else row, row)
            case "K", 2:
                self._erase(row, row + 1)
            case "J", 2:
                self._erase(0, len(self.rows))
            case "J", 3:
                self.scrolled.clear()
            case "X", _:
                self._splice(column, column + count, " " * count)
            case "P", _:
                self._splice(column, column + count, "")
            case "@", _:
                self._splice(column, column, " " * count)
            case "S" | "M", _:
                self._scroll_up(self._top if final == "S" else row, count)
            case "T" | "L", _:
                self._scroll_down(self._top if final == "T" else row, count)

    def _move(self, row: int, column: int) -> None:
        self._row = max(0, min(row, len(self.rows) - 1))
        self._column = max(0, min(column, MAX_COLUMNS))

    def _splice(self, start: int, end: int, text: str) -> None:
        line = self.rows[self._row]
        self.rows[self._row] = (line[:start].ljust(start) + text + line[end:])[:MAX_COLUMNS]

    def _erase(self, start: int, end: int) -> None:
        self.rows[start:end] = [""] * (end - start)

    def _scroll_up(self, top: int, count: int) -> None:
        rows = self.rows[top : self._end]
        if top == 0:
            self.scrolled += rows[:count]
        self.rows[top : self._end] = rows[count:] + [""] * min(count, len(rows))

    def _scroll_down(self, top: int, count: int) -> None:
        rows = self.rows[top : self._end]
        self.rows[top : self._end] = [""] * min(count, len(rows)) + rows[:-count]
