"""Facts about the host's processor. The first call of each blocks."""

import ctypes
import functools
import mmap
import re
import time
from collections.abc import Callable
from pathlib import Path

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")
_MEASURE_S = 0.05
_TRIES = 20


@functools.cache
def cpu_model() -> str:
    text = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace").partition("\n\n")[0]
    return " ".join(re.findall(r"^(?:vendor_id|cpu family|model|stepping)\s*: (.*)$", text, re.M))


@functools.cache
def tsc_khz() -> int:
    """The rate of the time-stamp counter, which an emulated guest reads directly.

    Linux does not publish it (/proc/cpuinfo has the cores' current speed), so it is measured.
    """
    protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, protection) as page:
        page.write(_READ_TSC)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        read_tsc = ctypes.PYFUNCTYPE(ctypes.c_uint64)(address)
        start_ns, start_ticks = _sample(read_tsc)
        time.sleep(_MEASURE_S)
        end_ns, end_ticks = _sample(read_tsc)
    return round((end_ticks - start_ticks) * 1e6 / (end_ns - start_ns))


def _sample(read_tsc: Callable[[], int]) -> tuple[int, int]:
    """The clock and the counter at one moment: of several tries, the least interrupted."""
    tries = [(time.monotonic_ns(), read_tsc(), time.monotonic_ns()) for _ in range(_TRIES)]
    before_ns, ticks, after_ns = min(tries, key=lambda each: each[2] - each[0])
    return (before_ns + after_ns) // 2, ticks
