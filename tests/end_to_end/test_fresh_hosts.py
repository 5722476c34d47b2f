"""What a new user meets: no image yet, another way of installing, no root, a busy host."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.config import load_config
from sandbox_core.engines.bundle import Size
from sandbox_core.engines.engines import open_engines
from sandbox_core.home import cache_directory
from sandbox_core.images import runtime
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit
from sandbox_core.system import packages
from sandbox_core.system.locks import try_lock
from tests.support import processes, unprivileged
from tests.support.engines import BACKEND, KERNEL
from tests.support.homes import FIRECELL
from tests.support.mcp import connect

pytestmark = pytest.mark.anyio

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
async def test_a_create_reports_progress_until_the_image_is_there(home):
    cache = home.path.parent / "cache"
    cache.mkdir()
    home.environment["FIRECELL_CACHE"] = str(cache)
    kit = await ensure_kit(Cache(cache_directory()), None, ignore_progress)
    for pattern in ("gvisor-*", "converter-*", "erofs-*"):
        for entry in cache_directory().glob(pattern):
            (cache / entry.name).symlink_to(entry)
    messages = []

    async def finish_the_build(progress, total, message):
        messages.append(message)
        if "another process" in message and not any(cache.glob("runtime-*")):
            for entry in {path.parent for path in kit.files}:
                (cache / entry.name).symlink_to(entry)
            building.close()

    # We stand where a `firecell setup` would, halfway through its build.
    with ExitStack() as building:
        building.enter_context(try_lock(cache / f".{runtime.entry(None)}.lock"))
        async with connect(home) as tools:
            assert len((await tools.client.list_tools()).tools) >= 4
            assert await tools.names() == set()
            result = await tools.client.call_tool(
                "create_isolated_machine", {}, progress_callback=finish_the_build
            )
    assert not result.is_error, result.content
    assert any("Booting the first machine" in message for message in messages)


async def test_a_create_that_cannot_have_an_image_names_the_command_to_run(home):
    (home.path / "a-file").touch()
    home.environment["FIRECELL_CACHE"] = str(home.path / "a-file" / "cache")
    async with connect(home) as tools:
        error = await tools.error("create_isolated_machine")
    assert error.startswith("not_ready")
    assert "`firecell setup`" in error
    doctor = home.cli("doctor", check=False)
    assert doctor.returncode == 1
    assert "FAIL image" in doctor.stdout


def test_doctor_boots_and_restores_a_guest(home):
    report = json.loads(home.cli("doctor", "--json").stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["ok"], report["backend"]) == (True, BACKEND)
    assert "booted and restored" in checks["trial"]["detail"]
    assert "not a hardware boundary" in checks["boundary"]["detail"]


@pytest.mark.slow
async def test_twenty_boots_four_at_a_time(home):
    cache, config = Cache(cache_directory()), load_config(home.home)
    kit = await ensure_kit(cache, None, ignore_progress)
    booted = []

    async def boot_five(engine):
        for _ in range(5):
            guest = await engine.boot(kit, Size(vcpus=1, memory_mib=256, disk_gib=1))
            booted.append(guest.process.alive)
            await guest.destroy()

    async with (
        open_engines(home.home, cache, config) as engines,
        anyio.create_task_group() as tasks,
    ):
        engine = await engines.get(config.backend)
        for _ in range(4):
            tasks.start_soon(boot_five, engine)
    assert booted == [True] * 20


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_copy_runs_the_demo(home, kind):
    outside = home.path.parent
    source = outside / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", outside, source)
        (requirement,) = outside.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for step in (("init",), ("add", "."), (*identity, "commit", "-m", "All")):
            run("git", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", outside / "venv")
    run(outside / "venv/bin/pip", "install", "-c", CHECKOUT / "constraints.txt", requirement)
    shutil.rmtree(source)

    output = run(outside / "venv/bin/firecell", "demo", cwd=outside, env=home.environment)
    assert KERNEL in output
    assert re.search(r'firecell_[0-9a-f]{32}\n.*"status": 200, "you_sent": "\*+"', output)
    assert re.search(r"server saw: real-[0-9a-f]+\n.*accepts: 0\n", output)
    assert "its placeholder is dead" in output
    assert ("2 + 2 = 4" in output, 'written: ["add.py"]' in output) == (True, True)
    assert len(output.splitlines()) <= 70  # Two screens.
    assert processes.vmms(home.path) == []


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_an_ordinary_user_builds_the_image_from_nothing(home):
    if os.geteuid() == 0:
        # What `setup` would install through sudo, which this user does not have.
        mapper = packages.Requirement("newuidmap", "maps ids", apt="uidmap", dnf="shadow-utils")
        packages.install(packages.unmet([mapper]), print, home.home.setup_log)
        shutil.rmtree(home.path)
        os.chown(home.path.parent, unprivileged.UID, unprivileged.UID)
    # As one that the host has installed. Getting it has tests of its own.
    for entry in cache_directory().glob("gvisor-*"):
        shutil.copytree(entry, home.path.parent / "gvisor", dirs_exist_ok=True)
    home.environment["PATH"] += f":{home.path.parent / 'gvisor'}"
    environment = {**home.environment, "FIRECELL_CACHE": str(home.path.parent / "cache")}
    output = run(*unprivileged.command(*FIRECELL, "demo"), env=environment, cwd=CHECKOUT)
    assert KERNEL in output
    assert "| agent" in output
