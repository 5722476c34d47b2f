"""The two forms that a disk or a memory has in a bundle. Everything here blocks.

A *plain* file is one sparse file, `NAME`. A *layered* one is a map, `NAME.map`, and its layers,
`NAME.1` to `NAME.255`. Each layer is a sparse file that has its blocks at their own offsets. If a
bundle has both forms, a VMM has the plain one open, and the layered one is the later.
"""

import os
import secrets
from pathlib import Path

from sandbox_core.engines.layers.block_map import BLOCK_BYTES, LAYER_NUMBERS, BlockMap, Run
from sandbox_core.system.files import clone, copy_range, copy_sparse, extents, opened, require_room


def map_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.map")


def layer_of(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}")


def all_names(name: str) -> set[str]:
    """Of the files that it can have in either form."""
    path = Path(name)
    return {name, map_of(path).name, *(layer_of(path, each).name for each in LAYER_NUMBERS)}


def is_layered(path: Path) -> bool:
    return map_of(path).exists()


def layers_of(path: Path) -> dict[int, Path]:
    names = (each.rpartition(".") for each in os.listdir(path.parent))
    numbers = (int(last) for stem, _, last in names if stem == path.name and last.isdecimal())
    return {number: layer_of(path, number) for number in numbers}


def link_as_layered(source: Path, target: Path) -> None:
    """Give `target` the contents of `source`, which must not change, and a map of its own."""
    if is_layered(source):
        for number, layer in layers_of(source).items():
            os.link(layer, layer_of(target, number))
        # Not by reflink, after which even writing over it would need room.
        copy_sparse(map_of(source), map_of(target))
        return
    first = LAYER_NUMBERS[0]
    layer_of(target, first).unlink(missing_ok=True)  # An earlier try may have come that far.
    os.link(source, layer_of(target, first))
    with opened(source, os.O_RDONLY) as plain:
        if os.fstat(plain).st_uid != os.geteuid():  # It was last written by a jailed VMM.
            os.fchown(plain, os.geteuid(), -1)
        blocks = BlockMap(os.fstat(plain).st_size // BLOCK_BYTES)
        for start, end in extents(plain):
            blocks.assign(Run(first, start // BLOCK_BYTES, -(-end // BLOCK_BYTES)))
    draft = target.with_name(f"draft-{secrets.token_hex(4)}")
    blocks.write_new(draft)
    draft.rename(map_of(target))


def copy_as_plain(source: Path, target: Path) -> None:
    if not is_layered(source):
        clone(source, target)
        return
    with opened(map_of(source), os.O_RDONLY) as stored:
        blocks = BlockMap.read(stored)
    require_room(target.parent, blocks.counts.total() * BLOCK_BYTES)
    with target.open("xb") as plain:
        plain.truncate(blocks.block_count * BLOCK_BYTES)
        for number in blocks.counts:
            with opened(layer_of(source, number), os.O_RDONLY) as layer:
                for run in blocks.runs_in([number]):
                    start, end = run.start * BLOCK_BYTES, run.end * BLOCK_BYTES
                    copy_range(layer, plain.fileno(), start, end)


def make_layered(path: Path) -> None:
    """In a bundle that nothing uses yet."""
    link_as_layered(path, path)
    path.unlink()


def make_plain(path: Path) -> None:
    """In a saved bundle that nothing uses yet. Any jail may then read it."""
    copy_as_plain(path, path)
    path.chmod(0o444)
    for each in (map_of(path), *layers_of(path).values()):
        each.unlink()
