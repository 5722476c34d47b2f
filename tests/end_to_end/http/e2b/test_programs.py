"""E2B's control plane, from JavaScript, from an older SDK, and from the example."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.clock import scaled
from tests.support.examples import run_example

pytestmark = pytest.mark.slow

NODE = Path(__file__).parents[1] / "node"


def test_the_example(served, e2b_environment):
    assert run_example(served.sandbox, "e2b_program.py", **e2b_environment).splitlines() == [
        "max(numbers): fails",
        "sum(numbers[1:]): fails",
        "sum(numbers): passes",
        "The original has: check.py",
    ]


def test_the_sdk_for_javascript(e2b_environment):
    if not (NODE / "node_modules").is_dir() or not shutil.which("node"):
        pytest.skip("`scripts/test --all` installs Node.js 22 and these packages")
    done = subprocess.run(
        ["node", NODE / "e2b_control.mjs"],
        env=os.environ | e2b_environment,
        capture_output=True,
        text=True,
        timeout=scaled(240),
    )
    assert done.stdout == "done\n", done.stderr


def test_the_calls_of_release_2_31(served, acme, e2b_environment):
    """As `openai-agents` has it make them. It cannot be installed beside a later release."""
    client = served.rest()
    client.headers["X-API-KEY"] = e2b_environment["E2B_API_KEY"]
    made = client.post(
        "/sandboxes",
        json={
            "templateID": "base",
            "timeout": 300,
            "autoPause": True,
            "autoPauseMemory": True,
            "autoResume": {"enabled": True},
            "secure": True,
            "allow_internet_access": True,
            "network": {"allowPublicTraffic": True},
            "metadata": {},
            "envVars": {},
        },
    )
    assert made.status_code == 201
    assert {"templateID", "sandboxID", "clientID", "envdVersion"} <= made.json().keys()
    path = f"/sandboxes/{made.json()['sandboxID']}"
    assert acme.run(f"/v1/machines/{made.json()['sandboxID']}", "touch /workspace/a") == ""
    assert client.post(f"{path}/pause", json={"memory": True}).status_code == 204
    resumed, again = (client.post(f"{path}/connect", json={"timeout": 300}) for _ in range(2))
    assert (resumed.status_code, again.status_code) == (201, 200)
    assert resumed.json() == made.json()
    assert client.delete(path).status_code == 204
