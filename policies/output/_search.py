"""Finds every occurrence of a text, overlapping ones included, in linear time."""

from collections.abc import Iterator


def occurrences(text: str, wanted: str) -> Iterator[int]:
    """Calling `find` again after each would compare all of `wanted` at every step of `aaaa...`."""
    start = text.find(wanted)
    while start >= 0:
        yield start
        previous, start = start, text.find(wanted, start + 1)
        period = start - previous
        if 0 < period <= len(wanted) // 2:
            # `wanted` repeats itself, so one more period of text is one more occurrence.
            unit = wanted[-period:]
            while text.startswith(unit, start + len(wanted)):
                yield start
                start += period
