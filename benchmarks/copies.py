"""How long it takes to copy one large file, and many small ones, in and out."""

import itertools
import os
import tempfile
from pathlib import Path

import anyio
from anyio import to_thread

from benchmarks.measuring import Measure, Rig, compare, timed
from benchmarks.world import MIB
from sandbox_core.config import load_config

_FILE_MIB = 256
_TREE_FILES = 5000
_TREE_FILE_BYTES = 2000
_FILES_PER_DIRECTORY = 50
_MAX_RUNS = 10
_MAX_EMULATED_RUNS = 3
_TAR_TO_TAR = 'set -o pipefail; tar -C "$1" -c "$2" | tar -C "$3" -x'


async def tree(rig: Rig) -> None:
    source = Path(tempfile.mkdtemp(dir=rig.workspace)) / "tree"
    await to_thread.run_sync(_make_tree, source)
    await _compare(rig, f"A tree of {_TREE_FILES:,} files", source, _TREE_FILES)


async def large_file(rig: Rig) -> None:
    source = Path(tempfile.mkdtemp(dir=rig.workspace)) / "file"
    await to_thread.run_sync(lambda: source.write_bytes(os.urandom(_FILE_MIB * MIB)))
    await _compare(rig, f"A file of {_FILE_MIB} MiB", source, 1)


def _make_tree(directory: Path) -> None:
    for number in range(_TREE_FILES):
        path = directory / str(number // _FILES_PER_DIRECTORY) / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(_TREE_FILE_BYTES))


async def _compare(rig: Rig, title: str, source: Path, files: int) -> None:
    """Every copy goes to a new path, so that none is spared any work."""
    product, guest_paths = rig.unpooled, (f"copy-{number}" for number in itertools.count())

    def copy(tool: str, source: str, destination: str, expected: int, **more: bool) -> Measure:
        async def action() -> None:
            paths = {"source": source, "destination": destination}
            result = await product.call(tool, machine=machine, **paths, **more)
            if result["files"] != expected:
                raise RuntimeError(f"{tool} copied {result['files']} files, not {expected}")

        return timed(action)

    async def to_host(*, with_tar: bool) -> float:
        target = Path(tempfile.mkdtemp(dir=source.parent)) / source.name
        tar = ("bash", "-c", _TAR_TO_TAR, "bash", source.parent, source.name, target.parent)
        elapsed_s = await (
            timed(lambda: anyio.run_process(tar))
            if with_tar
            else copy("copy_out", "original", str(target), files)
        )()
        # Writing it to disk would slow the next. A tree stays, since ext4 can be slow to make
        # files where it just freed some.
        if files == 1:
            await anyio.Path(target).unlink()
        return elapsed_s

    async def to_machine() -> float:
        path = next(guest_paths)
        elapsed_s = await copy("copy_in", str(source), path, files)()
        await product.run(machine, f"rm -r {path}", wait_s=600)
        return elapsed_s

    is_emulated = load_config(product.home).backend == "qemu"
    async with product.created() as (machine, _):
        await copy("copy_in", str(source), "original", files)()
        measures: dict[str, Measure] = {
            "tar piped to tar, on the host": lambda: to_host(with_tar=True),
            "copy_in": to_machine,
            "copy_out": lambda: to_host(with_tar=False),
            "copy_out, changed_only, no change": copy(
                "copy_out", "original", str(source), 0, changed_only=True
            ),
        }
        runs = min(rig.runs, _MAX_EMULATED_RUNS if is_emulated else _MAX_RUNS)
        await compare(title, measures, runs)
