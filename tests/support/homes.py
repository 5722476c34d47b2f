"""A home of a test's own, which is checked for leaks when the test is done with it."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import psutil

from sandbox_core.engines import cgroups
from sandbox_core.engines.bundle import Bundle
from sandbox_core.home import Home
from sandbox_core.rpc import control
from tests.support import engines, processes
from tests.support.clock import scaled

FIRECELL = [sys.executable, "-P", "-m", "mcp_server"]
BACKEND_SETTINGS = "FIRECELL_TEST_CONFIG"


class Sandbox:
    """A `Home`, with what tests need to set it up and look into it."""

    def __init__(self, path):
        self.home = Home(path)
        self.path = path
        self.environment = {**os.environ, "FIRECELL_HOME": str(path)}
        self.command = FIRECELL
        self.home.create()
        self.configure()
        self.set_policy()

    def configure(self, pool_size=0, more="", mirror="http://mirror.test"):
        """No pool unless asked for, so that every VMM is one that the test made."""
        settings = os.environ.get(BACKEND_SETTINGS, "")
        if mirror is not None:  # Which spares each daemon asking pip, npm and Maven.
            settings += f'\npip_index = "{mirror}/simple/"\nnpm_registry = "{mirror}/npm/"'
            settings += f'\nmaven_repository = "{mirror}/maven/"\ncargo_index = "{mirror}/cargo/"'
        self.home.config.write_text(f"pool_size = {pool_size}\n{settings}\n{more}\n")

    def set_policy(self, limits="", more="", tenant="local"):
        # The ceiling is also the default size, and nested Firecracker is slow with large guests.
        small = "max_memory_mib = 256" if engines.BACKEND == "firecracker" else ""
        draft = self.path / "policy.draft"
        draft.write_text(f'extends = "standard"\n[limits]\n{limits}\n{small}\n{more}\n# end\n')
        self.home.policy(tenant).parent.mkdir(exist_ok=True)
        draft.replace(self.home.policy(tenant))

    def cli(self, *arguments, check=True, **options):
        done = subprocess.run(
            [*self.command, *arguments],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=scaled(240),
            **options,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def print_log(self):
        """pytest shows it only for a test that has failed."""
        if self.home.log.exists():
            print(self.home.log.read_text()[-8000:])

    def status(self):
        return json.loads(self.cli("daemon", "status", "--json", check=False).stdout)

    def daemon(self):
        found = control.find_daemon(self.home)
        if found is None:
            return None
        found.close()
        return psutil.Process(found.pid)

    def kill_daemon(self):
        if (daemon := self.daemon()) is not None:
            daemon.send_signal(signal.SIGKILL)
            daemon.wait(scaled(30))

    def vmms(self):
        return processes.vmms(self.path)

    def query(self, sql, *arguments):
        with closing(sqlite3.connect(self.home.store)) as db, db:
            return db.execute(sql, arguments).fetchall()

    def bundle(self, machine):
        ((name,),) = self.query("SELECT bundle FROM machines WHERE name = ?", machine)
        return self.home.bundles / name

    def vmm(self, machine):
        (vmm,) = processes.vmms(self.bundle(machine))
        return vmm

    def kernel(self, machine):
        """The process in which its kernel runs. To stop that is to stop the guest."""
        vmm = self.vmm(machine)
        return next((x for x in vmm.children() if x.cmdline()[:1] == ["runsc-sandbox"]), vmm)

    def cgroups(self):
        return [path for each in self.home.bundles.glob("*") for path in cgroups.of(Bundle(each))]

    def stray_bundles(self):
        """Bundles that nothing in the store accounts for. The pool's are among them."""
        tables = ("machines", "templates", "saved_states")
        known = self.query(" UNION ".join(f"SELECT bundle FROM {table}" for table in tables))
        return {path.name for path in self.home.bundles.glob("*")} - {name for (name,) in known}


@contextmanager
def open_home(depth="", within=None):
    within = within or os.environ.get("TMPDIR", "/var/tmp")
    parent = Path(tempfile.mkdtemp(prefix="firecell-test-", dir=within))
    sandbox = Sandbox(parent / depth / parent.name)
    try:
        yield sandbox
    finally:
        try:
            _shut_down(sandbox)
        finally:
            sandbox.print_log()
            shutil.rmtree(parent)


def _shut_down(sandbox):
    if (daemon := sandbox.daemon()) is not None:
        daemon.terminate()
        processes.assert_gone([daemon], timeout_s=120)
    try:
        processes.assert_gone(sandbox.vmms())
    finally:
        cgroups.remove(left := [path for path in sandbox.cgroups() if path.exists()])
    assert not left, "cgroups were left behind"


def pretend_an_upgrade(bundle):
    """As a state that an earlier VMM wrote, in a format that this one does not read."""
    manifest = json.loads((bundle / "manifest.json").read_text()) | {"vmm_version": "0.1"}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    (bundle / engines.STATE).unlink()
    (bundle / engines.STATE).write_bytes(b"an older format" * 100)
    (bundle / engines.STATE).chmod(0o444)


async def until(condition, timeout_s=30):
    """For what has no event to wait on, such as another process's clean-up."""
    with anyio.fail_after(timeout_s):
        while not (result := condition()):  # noqa: ASYNC110
            await anyio.sleep(0.02)
    return result
