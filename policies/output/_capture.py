"""What the host keeps of one output stream."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Capture:
    """The first and last bytes of a stream. What lay between them is gone for good."""

    # Out of the repr, so that logging a capture cannot put raw guest bytes in a log.
    head: bytes = field(repr=False)
    tail: bytes = field(repr=False)
    size_bytes: int

    def __post_init__(self) -> None:
        if self.dropped_bytes < 0:
            raise ValueError(
                f"a stream of {self.size_bytes} bytes cannot have a head of {len(self.head)} "
                f"and a tail of {len(self.tail)}"
            )

    @property
    def dropped_bytes(self) -> int:
        return self.size_bytes - len(self.head) - len(self.tail)
