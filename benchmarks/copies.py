"""How long it takes to copy one large file, and many small ones, in and out."""

import itertools
import os
from pathlib import Path

import anyio

from benchmarks.measuring import Rig, compare, timed

_FILE_BYTES = 100_000_000
_TREE_FILES = 5000
_TREE_FILE_BYTES = 2000
_FILES_PER_DIRECTORY = 50
_MAX_RUNS = 3


async def copies(rig: Rig) -> None:
    directory = rig.workspace / "copies"
    await anyio.to_thread.run_sync(_make_sources, directory)
    await _compare(rig, f"A file of {_FILE_BYTES // 10**6} MB", directory / "file", 1)
    await _compare(rig, f"A tree of {_TREE_FILES:,} files", directory / "tree", _TREE_FILES)


def _make_sources(directory: Path) -> None:
    for number in range(_TREE_FILES):
        path = directory / "tree" / str(number // _FILES_PER_DIRECTORY) / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(_TREE_FILE_BYTES))
    (directory / "file").write_bytes(os.urandom(_FILE_BYTES))


async def _compare(rig: Rig, title: str, source: Path, files: int) -> None:
    # Every copy goes to a new path, so that none is spared any work.
    fresh = (f"{source}-{number}" for number in itertools.count())
    guest_paths = (f"copy-{number}" for number in itertools.count())

    async def copy(tool: str, source: str, destination: str, expected: int, **more: bool) -> None:
        paths = {"source": source, "destination": destination}
        result = await rig.unpooled.call(tool, machine=machine, **paths, **more)
        if result["files"] != expected:
            raise RuntimeError(f"{tool} copied {result['files']} files, not {expected}")

    async with rig.unpooled.created() as (machine, _):
        measures = {
            "cp -r on the host": timed(
                lambda: anyio.run_process(["cp", "-r", source, next(fresh)])
            ),
            "copy_in": timed(lambda: copy("copy_in", str(source), next(guest_paths), files)),
            "copy_out": timed(lambda: copy("copy_out", "copy-0", next(fresh), files)),
            "copy_out, changed_only, no change": timed(
                lambda: copy("copy_out", "copy-0", str(source), 0, changed_only=True)
            ),
        }
        await compare(title, measures, min(rig.runs, _MAX_RUNS))
