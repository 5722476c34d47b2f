"""Real work on the host, in bare gVisor and through MCP, with one image's programs in all three.

"The host" is that image, unpacked, under bubblewrap: its programs run on the host's kernel.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
from anyio import to_thread

from benchmarks import projects
from benchmarks.bare_gvisor import ENVIRONMENT, HOME
from benchmarks.measuring import Measure, Rig, compare, timed
from policies.names import LOCAL_TENANT
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.config import load_config
from sandbox_core.guest.agent.protocol import USER_IDS
from sandbox_core.home import Home, cache_directory
from sandbox_core.images import base, custom
from sandbox_core.images.cache import Cache, entry_name

_IMAGE = "benchmark"
_PACKAGES = ("gcc", "libc6-dev", "make", "python3-pytest")
_MAX_RUNS = 10
_SETTLE_S = 0.3
_UNPACK = "rm -rf project scratch && mkdir project scratch && tar -xf project.tar -C project"
# Otherwise bare gVisor alone would keep temporary files in memory.
_ENTER = f"export TMPDIR={HOME}/scratch && cd {HOME}/project"

Shell = Callable[[str], Awaitable[str]]


async def library(rig: Rig) -> None:
    await _compare(rig, projects.library())


async def compile_c(rig: Rig) -> None:
    await _compare(rig, projects.c_project())


async def commit(rig: Rig) -> None:
    await _compare(rig, projects.many_files())


async def _ensure_image(home: Home) -> Path:
    """Give `home` the image, and return its disk in the cache, where it stays for the next time."""
    disk = custom.disk(home, LOCAL_TENANT, _IMAGE)

    async def build(directory: Path) -> None:
        print(f"\nBuilding an image with {', '.join(_PACKAGES)}, once.", flush=True)
        firecell = (sys.executable, "-P", "-m", "mcp_server")
        await anyio.run_process(
            [*firecell, "image", "build", _IMAGE, *(f"--package={name}" for name in _PACKAGES)],
            env={**os.environ, "FIRECELL_HOME": str(home.path)},
            stderr=None,
        )
        await to_thread.run_sync(shutil.copyfile, disk, directory / base.DISK)

    name = entry_name(_IMAGE, base.entry(load_config(home).debian_mirror), *_PACKAGES)
    cached = await Cache(cache_directory()).ensure(name, build, ignore_progress) / base.DISK
    if not disk.exists():
        disk.parent.mkdir(parents=True, exist_ok=True)
        await to_thread.run_sync(shutil.copy, cached, disk)
    return cached


async def _run_on_host(root: Path, home: Path, command: str) -> str:
    user = str(USER_IDS["agent"])
    argv: list[str | Path] = [
        *("bwrap", "--die-with-parent", "--unshare-all", "--uid", user, "--gid", user),
        *("--ro-bind", root, "/", "--dev", "/dev", "--proc", "/proc"),
        *("--bind", home, HOME, "--chdir", HOME, "bash", "-c", command),
    ]
    return (await anyio.run_process(argv, env=ENVIRONMENT, stderr=None)).stdout.decode()


async def _time(shell: Shell, project: projects.Project) -> float:
    async def work() -> None:
        output = await shell(f"{_ENTER} && {project.command}")
        if project.proof not in output:
            raise RuntimeError(f"{project.command} printed {output!r}")

    await shell(f"cd {HOME} && {_UNPACK}")
    await anyio.sleep(_SETTLE_S)
    return await timed(work)()


async def _compare(rig: Rig, project: projects.Project) -> None:
    bare, product = rig.bare_gvisor(), rig.unpooled
    disk, root = await _ensure_image(product.home), rig.workspace / "root"
    if not root.exists():
        # Only root could make the devices, and bubblewrap brings its own.
        unpack = (
            "unsquashfs",
            "-no-xattrs",
            "-no-progress",
            "-d",
            root,
            "-excludes",
            disk,
            "dev/*",
        )
        await anyio.run_process(unpack, stderr=None)
    archive = rig.workspace / "project.tar"
    archive.write_bytes(project.archive())

    async def on_host() -> float:
        # A new directory each time, since ext4 can be slow to make files where it just freed some.
        home = Path(tempfile.mkdtemp(dir=rig.workspace))
        (home / archive.name).hardlink_to(archive)
        return await _time(lambda command: _run_on_host(root, home, command), project)

    async def in_sandbox(command: str) -> str:
        return (await sandbox.run(command)).decode()

    async def in_machine(command: str) -> str:
        return str((await product.run(machine, command, wait_s=600))["stdout"])

    async with (
        (await bare.with_image(disk)).restored() as (sandbox, _),
        product.created(image=_IMAGE) as (machine, _),
    ):
        await sandbox.run(f"cat > {archive.name}", archive.read_bytes())
        await product.call(
            "copy_in", machine=machine, source=str(archive), destination=archive.name
        )
        measures: dict[str, Measure] = {
            "the host": on_host,
            "bare gVisor": lambda: _time(in_sandbox, project),
            "through MCP": lambda: _time(in_machine, project),
        }
        for measure in measures.values():  # Each has a copy of the image, to read from disk once.
            await measure()
        medians_s = await compare(project.title, measures, min(rig.runs, _MAX_RUNS))
    ratio = medians_s["through MCP"] / medians_s["bare gVisor"]
    print(f"  {'through MCP, against bare gVisor':<70}{ratio:>8.2f}")
