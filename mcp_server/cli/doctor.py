"""`firecell doctor`."""

import dataclasses
import json

from mcp_server.cli.setup import timed_progress
from sandbox_core.concurrency import clock
from sandbox_core.home import Home
from sandbox_core.install.doctor import diagnose


def run_doctor(home: Home, *, as_json: bool) -> bool:
    """Returns whether machines can run."""
    diagnosis = clock.run(diagnose, home, timed_progress())
    if as_json:
        print(json.dumps({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)}))
        return diagnosis.ok
    for check in diagnosis.checks:
        mark = "FAIL" if not check.ok else "note" if check.fix else "ok"
        print(f"{mark:<5}{check.name}: {check.detail}")
        if check.fix:
            print("     " + check.fix.replace("\n", "\n     "))
    return diagnosis.ok
