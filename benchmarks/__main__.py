"""Run the benchmarks, on the engine that this host would use, or that FIRECELL_BACKEND names."""

import argparse
import os
import tempfile
from pathlib import Path

import anyio

from benchmarks import (
    agent_runs,
    cells,
    clusters,
    copies,
    crowds,
    directories,
    downloads,
    e2b_commands,
    forks,
    machines,
    proxy,
    sanitizer,
    saves,
    steps,
    streaming,
    work,
)
from benchmarks.bare import Bare
from benchmarks.bare_gvisor import BareGvisor
from benchmarks.measuring import NotApplicableError, Rig
from benchmarks.product import open_product
from sandbox_core.api import machines as defaults
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.config import Config, load_config
from sandbox_core.engines.bundle import Size
from sandbox_core.engines.choosing import choose
from sandbox_core.engines.engines import open_engines
from sandbox_core.engines.gvisor.engine import Gvisor
from sandbox_core.home import Home, cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit

GROUPS = {
    "create": machines.create,
    "pool": machines.from_pool,
    "boot": machines.cold_boot,
    "exec": machines.warm_exec,
    "code": cells.warm_cell,
    "flood": machines.flood,
    "sanitizer": sanitizer.scaling,
    "library": work.library,
    "compile": work.compile_c,
    "commit": work.commit,
    "copy-tree": copies.tree,
    "copy-file": copies.large_file,
    "fork": forks.back_to_back,
    "waking": forks.waking,
    "growth": saves.growth,
    "chain": saves.chain,
    "forks": saves.against_bare,
    "freeing": saves.freeing,
    "memory": crowds.idle_memory,
    "crowd": crowds.crowd,
    "steps": steps.steps,
    "downloads": downloads.downloads,
    "scrubbing": downloads.scrubbing,
    "proxy": proxy.proxy_alone,
    "cluster": clusters.cluster,
    "directory": directories.directory,
    "e2b": e2b_commands.commands,
    "streaming": streaming.streaming,
    "run": agent_runs.of_shell,
    "run-claude": agent_runs.of_claude,
}
SETS = {
    "gvisor": (
        *("library", "compile", "commit", "pool", "fork", "exec"),
        *("copy-tree", "copy-file", "memory"),
    ),
    "saves": ("growth", "chain", "forks", "freeing"),
    "copies": ("copy-tree", "copy-file"),
}
SIZE = Size(
    vcpus=defaults.DEFAULT_VCPUS,
    memory_mib=defaults.DEFAULT_MEMORY_MIB,
    disk_gib=defaults.DEFAULT_DISK_GIB,
)


async def run(config: Config, directory: Path, groups: list[str], runs: int) -> None:
    cache, home = Cache(cache_directory()), Home(directory / "bare")
    home.create()
    kit = await ensure_kit(cache, config.debian_mirror, ignore_progress)
    async with open_engines(home, cache, config) as engines:
        choice = await choose(engines, kit, ignore_progress)
        engine = await engines.get(choice.engine)
    print(f"{engine.name} {engine.version}, {choice.boundary}; {os.cpu_count()} cores; {SIZE}")
    print("Runs are interleaved. Each ratio is to the first row of its table.")
    config = config.model_copy(update={"backend": engine.name})
    workspace = directory / "workspace"
    workspace.mkdir(mode=0o700)
    bare = await (
        BareGvisor.prepare(engine, kit.image_disk, directory)
        if isinstance(engine, Gvisor)
        else Bare.prepare(cache, engine, kit, SIZE)
    )
    async with (
        open_product(
            Home(directory / "pooled"), config.model_copy(update={"pool_size": 2}), workspace
        ) as one,
        open_product(
            Home(directory / "empty"), config.model_copy(update={"pool_size": 0}), workspace
        ) as two,
    ):
        for name in groups:
            try:
                await GROUPS[name](Rig(runs, workspace, bare, pooled=one, unpooled=two))
            except NotApplicableError as reason:
                print(f"\n`{name}` does not apply to {engine.name}: {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    sets = "".join(f"; {name} is {', '.join(groups)}" for name, groups in SETS.items())
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}{sets}; default: all")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--directory", default="/var/tmp", help="where to put the homes")  # noqa: S108
    arguments = parser.parse_args()
    groups = [group for name in arguments.groups or GROUPS for group in SETS.get(name, [name])]
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    if arguments.runs < 2:
        parser.error("--runs must be at least 2")
    config = load_config(Home.from_environment())
    with tempfile.TemporaryDirectory(prefix="firecell-", dir=arguments.directory) as directory:
        Path(directory).chmod(0o711)  # For bare gVisor.
        anyio.run(run, config, Path(directory), groups, arguments.runs)


if __name__ == "__main__":
    main()
