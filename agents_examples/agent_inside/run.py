"""Run an agent of your own inside a machine. Its API key is lent for that one command.

The agent has a placeholder where it expects the key, so no command that it runs can leak the key.
For Claude Code, Codex and Gemini CLI, `firecell run` is the easy way, and does all this for you.
"""

import os
import sys
from pathlib import Path

from sandbox_core import Firecell, FirecellError


def main(task: str) -> None:
    model = os.environ.get("ANTHROPIC_MODEL", "claude-sonnet-5-6")
    with Firecell().create(egress=["api.anthropic.com"]) as machine:
        machine.write("/tmp/agent.py", Path(__file__).with_name("agent.py").read_bytes())  # noqa: S108
        result = machine.exec(
            "python3 /tmp/agent.py", stdin=task, env={"MODEL": model}, credentials=["anthropic"]
        )
    print(result.stdout, end="")
    if not result.ok:
        sys.exit(f"The agent failed: {result.stderr}")
    print("Credentials used:", *result.effects["credentials_used"])
    print("Files added:", *result.effects["files"]["added"])


if __name__ == "__main__":
    try:
        main(" ".join(sys.argv[1:]) or "Write fizzbuzz.py, and run it.")
    except FirecellError as error:
        sys.exit(
            f"{error}\nThe policy that this needs is {Path(__file__).with_name('policy.toml')}."
        )
