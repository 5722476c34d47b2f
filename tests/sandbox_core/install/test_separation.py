"""Advice for a host that holds tenants who distrust each other."""

import pytest

from sandbox_core.install.separation import check_tenant_separation

SWAPS = "Filename\tType\tSize\tUsed\tPriority\n"


@pytest.mark.parametrize(
    ("name", "path", "safe", "unsafe"),
    [
        ("SMT", "sys/devices/system/cpu/smt/active", "0\n", "1\n"),
        ("KSM", "sys/kernel/mm/ksm/run", "0\n", "1\n"),
        ("swap", "proc/swaps", SWAPS, f"{SWAPS}/swapfile\tfile\t4096\t0\t-2\n"),
        (
            "processor",
            "sys/devices/system/cpu/vulnerabilities/mds",
            "Mitigation: Clear CPU buffers; SMT disabled\n",
            "Vulnerable: Clear CPU buffers attempted, no microcode\n",
        ),
    ],
)
def test_only_a_risk_that_is_present_is_named(tmp_path, name, path, safe, unsafe):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(safe)
    assert check_tenant_separation(tmp_path) == []
    (tmp_path / path).write_text(unsafe)
    (check,) = check_tenant_separation(tmp_path)
    assert (check.name, check.ok, bool(check.fix)) == (name, True, True)
