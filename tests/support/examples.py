"""Running the programs of agents_examples/ as a user would."""

import subprocess
import sys
from pathlib import Path

from tests.support.clock import scaled

EXAMPLES = Path(__file__).parents[2] / "agents_examples"


def run_example(sandbox, name, *arguments, **variables):
    """Its output. It must succeed, and leave no machine or snapshot."""
    tables = "SELECT bundle FROM machines UNION SELECT bundle FROM saved_states"
    sandbox.cli("daemon", "start")
    before = sandbox.query(tables)
    inherited = {k: v for k, v in sandbox.environment.items() if not k.startswith("ANTHROPIC_")}
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments],
        env=inherited | {"no_proxy": "*", "NO_PROXY": "*"} | variables,
        capture_output=True,
        text=True,
        timeout=scaled(240),
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert sandbox.query(tables) == before
    return done.stdout
