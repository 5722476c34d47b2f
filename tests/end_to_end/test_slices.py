"""Whoever starts the daemon of a home that runs under the shipped units, it stays in its slice."""

import os
from pathlib import Path

import pytest

UNITS = sorted((Path(__file__).parents[2] / "deploy").glob("*.service"))
# A stand-in, since the tests' host need not run systemd.
SYSTEMD_RUN = """#!/bin/sh
while [ "$1" != -- ]; do OPTIONS="$OPTIONS $1"; shift; done
shift
SYSTEMD_RUN_OPTIONS=$OPTIONS exec "$@"
"""


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_each_unit_that_can_start_the_daemon_is_in_the_slice(unit):
    wanted = {"Slice=firecell.slice", "Delegate=yes", "Environment=FIRECELL_SLICE=firecell.slice"}
    assert wanted <= set(unit.read_text().splitlines())


def test_a_command_starts_the_next_daemon_in_the_slice_or_not_at_all(home, tmp_path):
    (program := tmp_path / "systemd-run").write_text(SYSTEMD_RUN)
    program.chmod(0o755)
    home.environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    home.environment["FIRECELL_SLICE"] = "firecell.slice"
    home.cli("daemon", "start")
    assert "SYSTEMD_RUN_OPTIONS" not in home.daemon().environ()

    home.kill_daemon()
    del home.environment["FIRECELL_SLICE"]
    home.cli("machine", "list")
    options = home.daemon().environ()["SYSTEMD_RUN_OPTIONS"].split()
    assert {"--scope", "--slice=firecell.slice", "--property=Delegate=yes"} <= set(options)

    home.kill_daemon()
    program.write_text("#!/bin/sh\necho Failed to connect to bus >&2; exit 1")
    assert "systemctl restart firecell-daemon" in home.cli("machine", "list", check=False).stderr
    assert home.daemon() is None
