"""The one line of a terminal that output may still change."""

from policies.output._report import Counts, Kind

# A longer line is passed on in pieces of this size, with no newline added. As on a terminal that
# wraps, a carriage return then reaches only the last piece.
MAX_ROW_CHARS = 4096
# The most blanks or copies that one sequence can make, so that a few bytes cannot become a flood.
MAX_FILL_CHARS = 80


class Row:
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
