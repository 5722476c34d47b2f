"""All that depends on the processor's architecture. The first call of each function blocks."""

import ctypes
import functools
import mmap
import re
import struct
import time
from collections.abc import Callable
from pathlib import Path

LABEL = "x86-64"
# As `uname -m` and Firecracker's releases name it, and as Debian and OCI do.
MACHINE = "x86_64"
DEBIAN = OCI = "amd64"

LOADER = "ld-linux-x86-64.so.2"
CONSOLE = "ttyS0"
SYS_OPENAT = 257
SYS_FALLOCATE = 285
FIRECRACKER_KERNEL_ARGUMENTS = "reboot=k i8042.noaux i8042.nomux i8042.dumbkbd"

QEMU_PROGRAM = f"qemu-system-{MACHINE}"
QEMU_APT_PACKAGE = "qemu-system-x86"
QEMU_DNF_PACKAGE = "qemu-system-x86-core"
QEMU_MACHINE = (
    *("-machine", "microvm,acpi=on,rtc=on,memory-backend=ram,suppress-vmdesc=on"),
    # The default firmware puts ACPI tables where the initramfs may then overwrite them.
    *("-bios", "qboot.rom"),
)
# Without erms and fsrm a guest copies memory by words, where QEMU would emulate it byte by byte.
# Five-level paging only lengthens each miss, and nesting only widens what a guest can attack.
QEMU_CPU = "max,erms=off,fsrm=off,la57=off,svm=off"
# QEMU 7.2 can leave an operand in the flags after cmpxchg16b, and an interrupt just then is a
# double fault. The kernel's allocator runs that instruction all the time, and can do without it.
# Programs still see it, since many are built to need it.
QEMU_KERNEL_ARGUMENTS = "clearcpuid=cx16 reboot=t"

_INSTRUCTION_FLAGS = (
    *("adx", "aes", "amx", "avx", "bmi", "f16c", "fma", "fsgsbase", "gfni", "hle", "movdir", "pku"),
    *("rdpid", "rdrand", "rdseed", "rtm", "sha", "vaes", "vpclmul", "waitpkg", "xsave"),
)

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")
_MEASURE_S = 0.05
_TRIES = 20


@functools.cache
def _first_processor() -> str:
    return Path("/proc/cpuinfo").read_text("utf-8", "replace").partition("\n\n")[0]


def cpu_model() -> str:
    fields = r"^(?:vendor_id|cpu family|model|stepping)\s*: (.*)$"
    return " ".join(re.findall(fields, _first_processor(), re.M))


def cpu_features() -> tuple[str, ...]:
    """The instructions that firmware, microcode or a hypervisor may turn off within one model."""
    flags = " ".join(re.findall(r"^flags\s*: (.*)$", _first_processor(), re.M)).split()
    return tuple(sorted(flag for flag in flags if flag.startswith(_INSTRUCTION_FLAGS)))


def virtualization_obstacle(cpuinfo: str) -> str | None:
    if re.search(r"^flags\s*:.*\b(vmx|svm)\b", cpuinfo, re.MULTILINE):
        return None
    return (
        "The processor offers no hardware virtualization (no vmx or svm flag). Turn on VT-x "
        "or AMD-V in the firmware or, if this host is a VM, nested virtualization."
    )


def kernel_payload(bzimage: bytes) -> bytes:
    """The compressed ELF within it: https://docs.kernel.org/arch/x86/boot.html"""
    setup_bytes = (bzimage[0x1F1] + 1) * 512
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    return bzimage[setup_bytes + offset :][:length]


def emulated_clock_arguments() -> str:
    """An emulated guest on a busy host fails to measure its clock, and hangs or drifts."""
    return f"tsc_early_khz={_tsc_khz()} tsc=reliable no_timer_check"


@functools.cache
def _tsc_khz() -> int:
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
