"""Reading by offset from the start and the end of a stream. The host uses this too."""

from typing import Protocol


class Kept(Protocol):
    @property
    def head(self) -> bytes | bytearray: ...

    @property
    def tail(self) -> bytes | bytearray: ...

    @property
    def size_bytes(self) -> int: ...


def is_in_the_gap(kept: Kept, offset: int) -> bool:
    """Whether any byte from `offset` on has been dropped."""
    return max(offset, len(kept.head)) < kept.size_bytes - len(kept.tail)


def read_from(kept: Kept, offset: int, most_bytes: int) -> tuple[int, bytes]:
    """The first bytes that are kept from `offset` on, up to any gap, and where they start."""
    tail_start = kept.size_bytes - len(kept.tail)
    if offset >= len(kept.head):
        start = max(offset, tail_start)
        return start, bytes(kept.tail[start - tail_start : start - tail_start + most_bytes])
    data = kept.head[offset : offset + most_bytes]
    if tail_start == len(kept.head):
        data += kept.tail[: most_bytes - len(data)]
    return offset, bytes(data)
