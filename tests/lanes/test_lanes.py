"""The tests marked `lane`, run again on each other VMM and in each other jail."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from sandbox_core.concurrency.clock import loop_options
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.engines.vmm.firecracker_release import fetch_release
from sandbox_core.errors import FirecellError
from sandbox_core.home import cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.system.probes import kvm_obstacle
from tests.lanes import firecracker_binaries, outer_machine
from tests.support import unprivileged
from tests.support.homes import BACKEND_SETTINGS, open_home

LANE_TIMEOUT_S = 3600

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(LANE_TIMEOUT_S + 900)]


def pytest_command(python, marker="lane"):
    """Only the files with such tests are named: a nested machine is slow to collect the rest."""
    paths = [
        str(path.relative_to(outer_machine.CHECKOUT))
        for path in sorted((outer_machine.CHECKOUT / "tests").rglob("test_*.py"))
        if re.search(rf"pytest\.mark\.{marker.partition('(')[0]}\b", path.read_text())
    ]
    options = [
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
        "--timeout=0",
        "--durations=0",
    ]
    more = shlex.split(os.environ.get("FIRECELL_TEST_LANE_OPTIONS", ""))
    return [python, "-m", "pytest", "-m", marker, "-v", "--tb=short", *options, *more, *paths]


def firecracker_settings(directory):
    settings = f"firecracker_directory = '{directory}'\nunsafe_allow_old_firecracker = true"
    return {"FIRECELL_BACKEND": "firecracker", BACKEND_SETTINGS: settings, "CI": "true"}


def run_here(command, environment):
    done = subprocess.run(
        command,
        env={**os.environ, **environment},
        cwd=outer_machine.CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=LANE_TIMEOUT_S,
    )
    print(done.stdout)
    return done.returncode, done.stdout


def assert_passed(code, output):
    assert code == 0
    assert re.search(r"\b[1-9]\d* passed", output)


@pytest.fixture(scope="module")
def anyio_backend():
    """An outer machine that emulates busy guests can be slow to answer."""
    return "asyncio", loop_options(4)


@pytest.fixture(scope="module")
async def run_on_firecracker():
    """Directly where KVM works, and otherwise in one outer machine for both jails."""
    cache = Cache(cache_directory())

    async def directly(as_root, _):
        if as_root and os.geteuid() != 0:
            pytest.skip("the jailer needs root")
        command = pytest_command(sys.executable)
        settings = firecracker_settings(firecracker_binaries.trusted(cache))
        return run_here(command if as_root else unprivileged.command(*command), settings)

    async def nested(as_root, marker):
        python = outer_machine.PYTHON
        wrapper = [] if as_root else [python, "-m", "tests.support.unprivileged"]
        marker += "" if as_root else "(both_jails=True)"
        command = f"cd /mnt/checkout && {shlex.join([*wrapper, *pytest_command(python, marker)])}"
        settings = outer_machine.ENVIRONMENT | firecracker_settings(outer_machine.FIRECRACKER)
        return await outer.run(command, settings, LANE_TIMEOUT_S)

    if kvm_obstacle() is None and firecracker_binaries.trusted(cache) is None:
        with suppress(FirecellError):
            await fetch_release(cache, ignore_progress)
    if kvm_obstacle() is None and firecracker_binaries.trusted(cache) is not None:
        yield directly
    else:
        with open_home() as sandbox:
            async with outer_machine.outer_machine(sandbox.home, cache) as outer:
                yield nested


either_jail = pytest.mark.parametrize("as_root", [True, False], ids=["jailer", "namespaces"])


@either_jail
async def test_on_firecracker(run_on_firecracker, as_root):
    """Under emulation each test takes about a minute, so only KVM gets the whole lane."""
    assert_passed(*await run_on_firecracker(as_root, "nested"))


@pytest.mark.soak
@either_jail
async def test_the_whole_lane_runs_on_firecracker(run_on_firecracker, as_root):
    assert_passed(*await run_on_firecracker(as_root, "lane"))


@pytest.mark.parametrize("backend", [pytest.param("qemu", marks=pytest.mark.soak), "gvisor"])
def test_without_root(backend):
    command = unprivileged.command(*pytest_command(sys.executable))
    assert_passed(*run_here(command, {"FIRECELL_BACKEND": backend}))
