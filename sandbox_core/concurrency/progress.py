"""How long work says what it is doing."""

from collections.abc import Awaitable, Callable

Progress = Callable[[str], Awaitable[None]]
"""Takes one short line, written by the host, about the step under way."""


async def ignore_progress(message: str) -> None:
    """The `Progress` of a caller who is not watching."""
