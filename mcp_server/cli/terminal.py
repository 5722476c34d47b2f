"""Asking the person at the terminal."""

import sys
import termios

from sandbox_core.errors import FirecellError


def has_terminal() -> bool:
    # Not /dev/tty, which an agent's shell may share with the person who started the agent.
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def confirm(question: str) -> bool:
    """Needs a terminal. Anything but a yes is a no."""
    # What was typed or pasted before the question is no answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def confirm_removal(question: str) -> None:
    if not has_terminal():
        raise FirecellError("invalid_argument", "There is no terminal to ask on. Add --yes.")
    if not confirm(question):
        raise FirecellError("invalid_argument", "Nothing was changed. To go ahead, answer y.")
