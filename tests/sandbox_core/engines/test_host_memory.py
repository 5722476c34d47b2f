"""How much memory guests can have, on hosts that are described by a few files."""

import pytest

from sandbox_core.engines.host_memory import HostMemory

MIB = 2**20
MEMINFO = f"MemTotal: {64_000 * 1024} kB\nMemFree: 1 kB\nMemAvailable: {50_000 * 1024} kB\n"


def v2(limit):
    return {
        "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "proc/self/cgroup": "0::/slice/daemon\n",
        "sys/fs/cgroup/slice/daemon/memory.max": "max\n",
        "sys/fs/cgroup/slice/memory.max": f"{limit}\n",
        "sys/fs/cgroup/slice/memory.current": f"{1900 * MIB}\n",
        "sys/fs/cgroup/slice/memory.stat": f"inactive_file {300 * MIB}\nactive_file {60 * MIB}\n"
        f"slab_reclaimable {40 * MIB}\n",
    }


def v1(limit):
    cached = f"active_file 0\ntotal_inactive_file {300 * MIB}\ntotal_active_file {100 * MIB}\n"
    return {
        "proc/self/mountinfo": "30 20 0:26 /box /sys/fs/cgroup/memory rw - cgroup x rw,memory\n",
        "proc/self/cgroup": "1:memory:/box\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{limit}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{1900 * MIB}\n",
        "sys/fs/cgroup/memory/memory.stat": cached,
    }


@pytest.mark.parametrize(
    ("files", "expected_mib"),
    [
        ({}, (64_000, 50_000)),
        (v2("max"), (64_000, 50_000)),
        (v1(2**63 - 4096), (64_000, 50_000)),
        (v2(2000 * MIB), (2000, 500)),
        (v1(2000 * MIB), (2000, 500)),
    ],
    ids=["no cgroups", "v2 without a limit", "v1 without a limit", "v2", "v1"],
)
def test_an_enclosing_limit_counts_and_cached_files_do_not(tmp_path, files, expected_mib):
    for name, text in {"proc/meminfo": MEMINFO, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    memory = HostMemory(tmp_path)
    assert (memory.total_mib, memory.available_mib()) == expected_mib
