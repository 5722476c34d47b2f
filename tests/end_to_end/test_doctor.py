"""What `firecell doctor` finds out by running machines."""

import json

import pytest

from tests.support.engines import BACKEND
from tests.support.homes import until

pytestmark = pytest.mark.slow


def checks_of(home, *options, **more):
    report = json.loads(home.cli("doctor", "--json", *options, **more).stdout)
    return {check["name"]: check for check in report["checks"]}


def test_the_full_check_passes_each_step_and_leaves_nothing(home):
    checks = checks_of(home, "--full")
    for name in ("boot", "network", "fork", "save of a restored guest", "hibernate", "disk limit"):
        assert (checks[name]["ok"], checks[name]["detail"][-2:]) == (True, " s")
    assert list(home.path.glob("doctor-*")) == []
    assert not home.status()["running"]


@pytest.mark.engine(boundary="gvisor")
def test_a_step_that_fails_is_reported_with_its_cause(home):
    home.configure(more="max_awake_memory_mib = 256")
    checks = checks_of(home, "--full", check=False)
    assert [name for name, check in checks.items() if not check["ok"]] == ["fork"]
    assert "max_awake_memory_mib" in checks["fork"]["fix"]
    assert "Started, with pid" in checks["log"]["fix"]


@pytest.mark.anyio
@pytest.mark.engine(boundary="gvisor")
async def test_it_notices_a_daemon_that_is_still_on_another_engine(home):
    home.environment["FIRECELL_BACKEND"] = "qemu"
    home.cli("daemon", "start")
    await until(lambda: home.status()["backend"] == "qemu")
    home.environment["FIRECELL_BACKEND"] = BACKEND
    assert checks_of(home)["daemon"]["detail"] == "still starts machines on qemu"
    home.cli("daemon", "stop")
    home.cli("daemon", "start")
    await until(lambda: home.status()["backend"] == BACKEND)
    assert "daemon" not in checks_of(home)
