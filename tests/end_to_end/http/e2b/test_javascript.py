"""Commands, files and code, through E2B's JavaScript SDKs."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.clock import scaled

pytestmark = pytest.mark.slow

NODE = Path(__file__).parents[1] / "node"


def test_the_javascript_sdks_work_inside_a_sandbox(box):
    if not (NODE / "node_modules/e2b").is_dir() or not shutil.which("node"):
        pytest.skip("`scripts/test --all` installs Node.js 22 and these packages")
    command = ["node", NODE / "e2b_inside.mjs", box.sandbox_id]
    done = subprocess.run(command, capture_output=True, text=True, timeout=scaled(120))
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
