"""A very small coding agent, which `run.py` runs in the machine. It knows nothing of firecell."""

import json
import os
import subprocess
import sys
from typing import Any
from urllib.request import Request, urlopen

MAX_TURNS = 20
MAX_OUTPUT_CHARS = 10_000
TIMEOUT_S = 120
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
BASH = {"name": "bash", "description": "Run a command.", "input_schema": SCHEMA}


def ask(messages: list[dict[str, Any]]) -> Any:
    body = {"model": os.environ["MODEL"], "max_tokens": 4096, "tools": [BASH], "messages": messages}
    headers = {
        "x-api-key": os.environ["ANTHROPIC_API_KEY"],
        "anthropic-version": "2023-06-01",
        "content-type": "application/json",
    }
    request = Request("https://api.anthropic.com/v1/messages", json.dumps(body).encode(), headers)
    with urlopen(request, timeout=TIMEOUT_S) as response:  # noqa: S310
        return json.load(response)["content"]


def run(call: dict[str, Any]) -> dict[str, str]:
    command = ["timeout", str(TIMEOUT_S), "bash", "-c", call["input"]["command"]]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    output = f"{done.stdout}{done.stderr}[exit {done.returncode}]"[-MAX_OUTPUT_CHARS:]
    return {"type": "tool_result", "tool_use_id": call["id"], "content": output}


def main() -> None:
    messages: list[dict[str, Any]] = [{"role": "user", "content": sys.stdin.read()}]
    for _ in range(MAX_TURNS):
        content = ask(messages)
        calls = [block for block in content if block["type"] == "tool_use"]
        if not calls:
            print(*(block["text"] for block in content if block["type"] == "text"))
            return
        messages.append({"role": "assistant", "content": content})
        messages.append({"role": "user", "content": [run(call) for call in calls]})
    sys.exit(f"Not finished after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main()
