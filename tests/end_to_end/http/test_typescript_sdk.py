"""The TypeScript SDK as its user gets it: packed, installed in an empty project, type-checked."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.clock import scaled
from tests.support.examples import EXAMPLES
from tests.support.hosted import set_policy

pytestmark = pytest.mark.slow

SDK = Path(__file__).parents[3] / "sdk" / "typescript"
POLICY = """
[egress]
allow = ["api.example.com"]
[ingress]
allow = true
[credentials.example]
provider = "static"
from_file = "{secret}"
env = "EXAMPLE_TOKEN"
hosts = ["api.example.com"]
"""


def run(*command, cwd, **variables):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=scaled(240),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if not (SDK / "node_modules").is_dir() or not shutil.which("npm"):
        pytest.skip("`scripts/test --all` installs Node.js 22 and the SDK's tools")
    project = tmp_path_factory.mktemp("project")
    run("npm", "pack", "--ignore-scripts=false", "--pack-destination", project, cwd=SDK)
    for source in (*EXAMPLES.glob("typescript_sdk/*.*"), SDK / "test" / "sdk.test.ts"):
        shutil.copy(source, project)
    run("npm", "install", "--offline", "--no-audit", *project.glob("*.tgz"), cwd=project)
    tools = SDK / "node_modules"
    options = "--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"
    sources = "main.ts", "sdk.test.ts"
    run(tools / ".bin/tsc", *options, "--typeRoots", tools / "@types", *sources, cwd=project)
    return project


def test_the_example(project, served, acme):
    assert run("node", "main.js", served.url, cwd=project, FIRECELL_TOKEN=acme.token) == (
        "It would delete /home/agent/data/users.csv\n"
        "It exited with 1, and was undone\n"
        "In the fork: no_such_file\n"
        "ADA\nGRACE\n"
    )
    assert acme.names() == set()


def test_its_own_tests(project, served, acme, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the-real-secret")
    secret.chmod(0o600)
    set_policy(served.sandbox, "acme", more=POLICY.format(secret=secret))
    variables = {"FIRECELL_URL": served.url, "FIRECELL_TOKEN": acme.token}
    output = run("node", "--test-reporter=tap", "sdk.test.js", cwd=project, **variables)
    written = (SDK / "test" / "sdk.test.ts").read_text().count("\ntest(")
    assert f"# pass {written}\n" in output
    assert acme.names() == set()
