"""Tells binary output from text."""

import re

from policies.output._characters import decode

# Anything shorter is as brief escaped as summarised.
MIN_BINARY_BYTES = 64
# Random bytes score a little over one half. Latin-1 prose and `find -print0` stay far below this.
MIN_BINARY_SHARE = 0.3
SAMPLE_COUNT = 16
SAMPLE_BYTES = 256

# Invalid bytes, and the controls that terminal programs have no use for.
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\x7f\udc80-\udcff]")


def is_mostly_binary(data: bytes) -> bool:
    """Judge by samples spread evenly over `data`, so that the cost does not grow with it."""
    if len(data) < MIN_BINARY_BYTES:
        return False
    stride = max(len(data) // SAMPLE_COUNT, SAMPLE_BYTES)
    sample = b"".join(data[start : start + SAMPLE_BYTES] for start in range(0, len(data), stride))
    return len(_NOT_TEXT.findall(decode(sample))) >= MIN_BINARY_SHARE * len(sample)
