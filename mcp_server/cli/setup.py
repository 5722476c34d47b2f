"""`firecell setup` and `firecell doctor`."""

import dataclasses
import json
import shlex
import sys
import time
from functools import partial
from pathlib import Path

from mcp_server.cli.full_check import check_in_full
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.home import Home
from sandbox_core.install import setup
from sandbox_core.install.doctor import diagnose

_WITHOUT_KVM = {
    "gvisor": "Machines will run on gVisor, which is quick but lacks KVM's hardware boundary.",
    "emulated": "Machines will be emulated by QEMU: slower than on KVM, and without its hardware "
    "boundary.",
}


def _timed_progress() -> Progress:
    started = time.monotonic()

    async def show(message: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {message}", file=sys.stderr, flush=True)

    return show


def run_setup(home: Home, *, image: str = "base") -> None:
    set_up = partial(setup.set_up, image=image)
    choice = clock.run(set_up, home, _timed_progress())
    if choice.boundary in _WITHOUT_KVM:
        print(f"Ready. {_WITHOUT_KVM[choice.boundary]}\nWhy: {choice.reason}", flush=True)
    else:
        print(f"Ready. {choice.reason} Machines will run on {choice.engine.title()}.", flush=True)


def print_next_steps() -> None:
    script = Path(sys.argv[0])
    command = [str(script.absolute())] if script.name == "firecell" else ["firecell"]
    print("\nTo use it from Claude Code (--help lists other clients):")
    print(f"  {shlex.join(command)} install claude-code")


def run_doctor(home: Home, *, as_json: bool, in_full: bool) -> bool:
    """Returns whether machines can run."""
    progress = _timed_progress()
    diagnosis = clock.run(diagnose, home, progress)
    if in_full and diagnosis.backend is not None:
        diagnosis.checks += check_in_full(home, diagnosis.backend, progress)
    if as_json:
        print(json.dumps({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)}))
        return diagnosis.ok
    for check in diagnosis.checks:
        mark = "FAIL" if not check.ok else "note" if check.fix else "ok"
        print(f"{mark:<5}{check.name}: {check.detail}")
        if check.fix:
            print("     " + check.fix.replace("\n", "\n     "))
    return diagnosis.ok
