"""Choosing where cgroups go, on hosts that are described by a few files."""

import pytest

from sandbox_core.engines import cgroups
from sandbox_core.install.doctor import check_limits

V2 = "30 20 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
SERVICE = "sys/fs/cgroup/firecell.slice/daemon.service"
UNIT = {
    "proc/self/mountinfo": V2.format("/"),
    "proc/self/cgroup": "0::/firecell.slice/daemon.service\n",
    "sys/fs/cgroup/firecell.slice/cgroup.subtree_control": "cpuset cpu io memory pids\n",
    f"{SERVICE}/cgroup.type": "domain\n",
    f"{SERVICE}/memory.max": "max\n",
    f"{SERVICE}/io.max": "",
    f"{SERVICE}/cpu.max": "max 100000\n",
}


def find(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return cgroups.find(root, 500, root=root)


def test_on_v2_they_go_beside_the_daemons(tmp_path):
    found = find(tmp_path, UNIT)
    assert [place.path for place in found.places] == [(tmp_path / SERVICE).parent]
    check = check_limits(found)
    assert (check.detail, check.fix) == ("cpu, memory, pids of each machine, by cgroup v2", None)


@pytest.mark.parametrize(
    "change",
    [
        {f"{SERVICE}/memory.max": "1073741824\n"},
        {f"{SERVICE}/cpu.max": "50000 100000\n"},
        {f"{SERVICE}/cpuset.cpus": "0-3\n"},
        {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cgroup.type": "domain\n"},
        {"proc/self/cgroup": "0::/../outside\n"},
        {"proc/self/mountinfo": ""},
    ],
    ids=[
        "memory limit",
        "cpu limit",
        "cpu set",
        "container",
        "outside its namespace",
        "not mounted",
    ],
)
def test_they_never_escape_what_binds_the_daemon_and_doctor_says_so(tmp_path, change):
    check = check_limits(find(tmp_path, UNIT | change))
    assert (check.ok, "neither" in check.detail, "Delegate" in check.fix) == (True, True, True)


def test_on_v1_they_go_within_the_daemons(tmp_path):
    mount = "31 20 0:27 /docker/a /sys/fs/cgroup/{0} rw - cgroup cgroup rw,{0}\n"
    files = {
        "proc/self/mountinfo": mount.format("cpu,cpuacct") + mount.format("memory"),
        "proc/self/cgroup": "3:pids:/\n2:cpu,cpuacct:/docker/a\n1:memory:/docker/a/b\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/memory/b/tasks": "",
    }
    found = find(tmp_path, files)
    paths = [str(place.path.relative_to(tmp_path / "sys/fs/cgroup")) for place in found.places]
    assert paths == ["cpu,cpuacct", "memory/b"]
    assert "cannot limit a machine's pids." in check_limits(found).fix
