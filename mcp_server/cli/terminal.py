"""Telling and asking the person at the terminal."""

import functools
import sys
import termios
from collections.abc import Mapping, Sequence

from sandbox_core.errors import invalid_argument


def tell(message: str) -> None:
    """On stderr, so that stdout holds only the result."""
    print(f"firecell: {message}", file=sys.stderr, flush=True)


_tell_unless_just_told = functools.lru_cache(maxsize=1)(tell)


async def tell_progress(message: str) -> None:
    _tell_unless_just_told(message)


def print_list(items: list[str], when_empty: str) -> None:
    if items:
        print(*items, sep="\n", flush=True)
    else:
        tell(when_empty)


def print_table(rows: Sequence[Mapping[str, object]], when_empty: str = "") -> None:
    """Each row has its cells by their headings."""
    if not rows:
        print(when_empty)
        return
    from rich.console import Console  # Slow to import, and most commands print no table.
    from rich.table import Column, Table

    table = Table(*(Column(each, overflow="fold") for each in rows[0]), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row.values()))
    # In a pipe each row stays on one line, so that a search finds all of it.
    width = None if sys.stdout.isatty() else sys.maxsize
    Console(markup=False, emoji=False, width=width).print(table)


def has_terminal() -> bool:
    # Not /dev/tty, which an agent's shell may share with the person who started the agent.
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def confirm(question: str) -> bool:
    """Needs a terminal. Anything but a yes is a no."""
    # What was typed or pasted before the question is no answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def confirm_removal(question: str, yes: bool) -> None:
    if yes:
        return
    if not has_terminal():
        raise invalid_argument("There is no terminal to ask on. Add --yes.")
    if not confirm(question):
        raise invalid_argument("Nothing was changed. To go ahead, answer y.")
