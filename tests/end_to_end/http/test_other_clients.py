"""Clients that others wrote: MCP's conformance suite, its TypeScript client, and schemathesis."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import KERNEL
from tests.support.hosted import serve, set_policy

pytestmark = pytest.mark.slow

NODE = Path(__file__).with_name("node")
EXAMPLE = Path(__file__).parents[3] / "agents_examples" / "hosted_client"
# The other scenarios need tools made for the suite, or pass against any server.
BOTH = (
    *("tools-list", "resources-list", "prompts-list"),
    *("dns-rebinding-protection", "server-sse-multiple-streams"),
)
SCENARIOS = {
    "2025-11-25": (*BOTH, "server-initialize", "server-session-lifecycle", "ping"),
    "2026-07-28": (
        *BOTH,
        *("caching", "http-header-validation", "sep-2164-resource-not-found", "server-stateless"),
    ),
}
# These two call the suite's own `test_missing_capability`.
NEED_A_FIXTURE_TOOL = {
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
}


def run(*command, cwd, **variables):
    environment = {**os.environ, "no_proxy": "*", "NO_PROXY": "*", **variables}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280
    )


@pytest.fixture(scope="module")
def node():
    if not (NODE / "node_modules").is_dir() or not shutil.which("node"):
        pytest.skip("`scripts/test --all` installs Node.js 22 and these packages")
    return "node"


@pytest.fixture(scope="module")
def without_auth(served):
    """The suite cannot send a token."""
    with serve(served.sandbox, "--no-auth") as server:
        yield server


@pytest.mark.parametrize(
    ("revision", "scenario"), [(key, each) for key in SCENARIOS for each in SCENARIOS[key]]
)
def test_conformance(node, without_auth, tmp_path, revision, scenario):
    done = run(
        *(
            node,
            NODE / "node_modules/.bin/conformance",
            "server",
            "--url",
            f"{without_auth.url}/mcp",
        ),
        *("--scenario", scenario, "--spec-version", revision, "-o", tmp_path),
        cwd=tmp_path,
    )
    print(done.stdout, done.stderr)
    (report,) = tmp_path.glob("*/checks.json")
    checks = json.loads(report.read_text())
    assert any(check["status"] == "SUCCESS" for check in checks)
    short = {check["id"] for check in checks if check["status"] in ("FAILURE", "WARNING")}
    assert short == (NEED_A_FIXTURE_TOOL if scenario == "server-stateless" else set())


@pytest.mark.parametrize(("flag", "revision"), [("--handshake", "2025-11-25"), ("", "2026-07-28")])
def test_the_typescript_example_runs_the_main_job(node, served, acme, tmp_path, flag, revision):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["node_modules"])
    wanted, pinned = (json.loads((each / "package.json").read_text()) for each in (EXAMPLE, NODE))
    assert wanted["dependencies"].items() <= pinned["dependencies"].items()
    (tmp_path / "node_modules").symlink_to(NODE / "node_modules")
    command = [node, "--experimental-strip-types", "main.ts", f"{served.url}/mcp", flag]
    done = run(*command, cwd=tmp_path, FIRECELL_TOKEN=acme.token)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"By protocol {revision}, ")
    assert KERNEL in done.stdout
    assert acme.names() == set()


def test_schemathesis_finds_no_server_error(served, acme, tmp_path):
    pytest.importorskip("schemathesis")
    # Each further size would cost a boot. A machine that exists takes the calls to their depth.
    limits = (
        "machines = 3\nmax_saved_states = 3\nmax_vcpus = 1\nmax_memory_mib = 256\nmax_disk_gib = 1"
    )
    set_policy(served.sandbox, "acme", limits, "[egress]\nallow = []\n[ingress]\nallow = true")
    machine = acme.create("target")
    job = acme.ok("POST", f"{machine}/exec", command="echo text > file")["job"]
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.machine" = "target"\n"path.job" = "{job}"\n'
        '[[operations]]\ninclude-operation-id = ["destroy_machine", "extend_machine"]\n'
        'parameters = { "path.machine" = "another" }\n'
    )
    logged_before = len(served.log)
    done = run(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/v1/openapi.json"),
        *("-H", f"Authorization: Bearer {acme.token}", "--seed=1", "--max-examples=20"),
        "--checks=not_a_server_error,response_schema_conformance,content_type_conformance",
        *("--phases=coverage,fuzzing", "--request-timeout=60", "--suppress-health-check=all"),
        cwd=tmp_path,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    requests = [json.loads(line) for line in served.log[logged_before:] if '"status"' in line]
    assert max(each["status"] for each in requests) < 500
    assert len({(each["method"], each["route"]) for each in requests if each["status"] < 300}) >= 15
