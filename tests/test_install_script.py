"""A copy of `scripts/install`, on a host whose Python, apt and sudo are stand-ins."""

import shutil
from pathlib import Path

import pytest

from tests.support.terminals import ASKING_SUDO, run_on_terminal

# It has no ensurepip, and the environment that it makes installs nothing.
PYTHON = """case "$*" in
  *ensurepip*) exit 1;;
  *venv*) /bin/mkdir -p .venv/bin && /bin/cp /bin/true .venv/bin/python;;
esac"""


@pytest.fixture
def install(tmp_path):
    for name in ("bin", "scripts"):
        (tmp_path / name).mkdir()
    script = shutil.copy(Path(__file__).parents[1] / "scripts/install", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    for name in ("bash", "cat", "cksum", "dirname", "env"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))

    def install(uid, apt):
        stand_ins = {"python3": PYTHON, "id": f"echo {uid}", "sudo": ASKING_SUDO, "apt-get": apt}
        for name, text in stand_ins.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        return run_on_terminal([script], "secret\n" * 2, env={"PATH": str(tmp_path / "bin")})

    return install


@pytest.mark.parametrize(("uid", "questions"), [(0, 0), (1000, 2)])
def test_apts_output_goes_to_a_log_and_sudo_can_still_ask(install, tmp_path, uid, questions):
    status, shown = install(uid, 'echo "apt $1 $DEBIAN_FRONTEND"; [ "$1" = install ]')
    assert status == 0
    assert "Installing the system package python3-venv" in shown
    assert shown.count("Password:") == questions
    assert "apt " not in shown
    log = (tmp_path / "install.log").read_text()
    assert log == "apt update noninteractive\napt install noninteractive\n"


def test_a_failure_names_the_log(install, tmp_path):
    status, shown = install(0, 'echo "E: no such package" >&2; exit 100')
    assert status == 1
    assert f"the output is in {tmp_path}/install.log" in shown
    assert "E: no such package" in (tmp_path / "install.log").read_text()
    assert not (tmp_path / ".venv").exists()
