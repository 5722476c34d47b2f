"""Tuning glibc's allocator, for a process through which copies pass. See mallopt(3).

By default it gives each large buffer back to the kernel, and the page faults of the next one then
take a third of a large copy's time.
"""

import ctypes
import platform

_TRIM_BYTES = 16 * 1024 * 1024
_MMAP_BYTES = 4 * 1024 * 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

VARIABLES = (f"MALLOC_TRIM_THRESHOLD_={_TRIM_BYTES}", f"MALLOC_MMAP_THRESHOLD_={_MMAP_BYTES}")
"""The same, for a process that has yet to start."""


def keep_freed_buffers() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
