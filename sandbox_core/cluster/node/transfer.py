"""Bundles and their rows, on their way from the node that offers them to the one that fetches them.

The sender lists every file with its hash. The receiver asks for those that it lacks, one by one.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from anyio import to_thread
from pydantic import BaseModel, ConfigDict, model_validator

from sandbox_core.api.base import Name
from sandbox_core.cluster.connection import NodeConnection
from sandbox_core.cluster.inventory import Platform
from sandbox_core.cluster.node import sparse
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.engines.bundle import (
    CONTENT_PATHS,
    WRITABLE_PATHS,
    Bundle,
    Manifest,
    link_or_import,
)
from sandbox_core.home import Home
from sandbox_core.machines.machine import Machine
from sandbox_core.store.tables import JobRow, MachineRow, PortRow, SavedRow, load_jobs
from sandbox_core.system.files import require_room, sync_directory, sync_path

# Meanwhile the receiver may hash its own images.
_FILE_REQUEST_TIMEOUT_S = 600
_BUNDLE_NAME = re.compile(r"[0-9a-f]{16}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Message(BaseModel):
    model_config = ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )


def check_jobs(jobs: Iterable[JobRow]) -> None:
    """No machine is offered or saved while it can be rolled back, so none can name a bundle."""
    if any(job.undo_bundle is not None and job.outcome is None for job in jobs):
        raise ValueError("a job names a bundle")


class TransferRows(_Message):
    """For forks, `machine` is their parent, and its bundle is what they start from."""

    machine: MachineRow | None = None
    ports: list[PortRow] = []
    saved: list[SavedRow] = []
    former_nodes: list[Name] = []
    was_running: bool = False

    @model_validator(mode="after")
    def _is_all_of_one_machine(self) -> Self:
        owners = {row.machine_id for row in self.ports} | {row.machine_id for row in self.saved}
        if not self.with_bundles() or not owners <= {self.machine.id if self.machine else None}:
            raise ValueError("it has rows of another machine")
        for row in self.saved:
            check_jobs(load_jobs(row.jobs))
        return self

    def with_bundles(self) -> list[MachineRow | SavedRow]:
        return [*([self.machine] if self.machine else []), *self.saved]

    def manifests(self) -> list[Manifest]:
        return [Manifest.model_validate_json(row.manifest) for row in self.with_bundles()]


class TransferHeader(_Message):
    rows: TransferRows
    platform: Platform | None
    # By bundle, and then by path within it.
    contents: dict[str, dict[str, sparse.Summary]]
    # Each follows in a frame of its own, since their output is large.
    job_count: int

    @model_validator(mode="after")
    def _names_only_what_bundles_hold(self) -> Self:
        if self.contents.keys() != {row.bundle for row in self.rows.with_bundles()}:
            raise ValueError("its bundles are not those of its rows")
        for name, summaries in self.contents.items():
            if not _BUNDLE_NAME.fullmatch(name) or not all(
                path in CONTENT_PATHS and _SHA256.fullmatch(each.sha256)
                for path, each in summaries.items()
            ):
                raise ValueError("it names a file that no bundle has")
        return self


class _JobMessage(_Message):
    row: JobRow

    @model_validator(mode="after")
    def _names_no_bundle(self) -> Self:
        check_jobs([self.row])
        return self


class _FileRequest(BaseModel):
    bundle: str
    path: str


@dataclass(frozen=True)
class Offer:
    header: TransferHeader
    jobs: list[JobRow]
    # The machine that would leave.
    machine: Machine | None


def list_files(home: Home, rows: TransferRows) -> dict[str, dict[str, sparse.Summary]]:
    """Blocks, for as long as it takes to hash the files."""
    contents = {}
    for row in rows.with_bundles():
        bundle = Bundle(home.bundles / row.bundle)
        contents[row.bundle] = {path: sparse.summarize(bundle / path) for path in bundle.contents()}
        if not contents[row.bundle]:
            raise FileNotFoundError(row.bundle)
    return contents


async def send(connection: NodeConnection, home: Home, offer: Offer) -> None:
    """Until the receiver hangs up. Raises OSError."""
    await connection.send(offer.header)
    for row in offer.jobs:
        await connection.send(_JobMessage(row=row))
    while True:
        wanted = await connection.receive(_FileRequest, _FILE_REQUEST_TIMEOUT_S)
        if wanted.path not in offer.header.contents.get(wanted.bundle, ()):
            return
        with closing(sparse.chunks(home.bundles / wanted.bundle / wanted.path)) as chunks:
            while chunk := await to_thread.run_sync(next, chunks, b""):
                await connection.send_frame(chunk)
        await connection.send_frame(b"")  # Which marks the end.


async def receive_rows(connection: NodeConnection) -> tuple[TransferHeader, list[JobRow]]:
    header = await connection.receive(TransferHeader)
    return header, [(await connection.receive(_JobMessage)).row for _ in range(header.job_count)]


async def receive_files(
    connection: NodeConnection, home: Home, header: TransferHeader, kit: Sequence[Path]
) -> list[Bundle]:
    """Bundles that survive a power cut, which the caller owns. If this raises, none is left.

    They keep their names, since a guest's journal of changes knows a saved state by that.
    """
    own = await to_thread.run_sync(lambda: {sparse.summarize(path): path for path in kit})
    machine, bundles = header.rows.machine, list[Bundle]()
    try:
        for name, summaries in header.contents.items():
            bundle = Bundle(home.bundles / name)
            bundle.claim()
            await finish_in_thread(bundle.path.mkdir, 0o700, True)
            bundles.append(bundle)
            for path, summary in summaries.items():
                target = bundle / path
                # A guest will write to this one. No other file ever changes, so all can be shared.
                is_written = (
                    machine is not None and name == machine.bundle and path in WRITABLE_PATHS
                )
                await to_thread.run_sync(target.parent.mkdir, 0o700, False, True)
                if is_written or not await to_thread.run_sync(_link, home, own, summary, target):
                    wanted = _FileRequest(bundle=name, path=path)
                    await _receive_file(connection, wanted, summary, target)
                    if not is_written:
                        await to_thread.run_sync(_share, home, summary, target)
            await to_thread.run_sync(_sync, bundle)
    except BaseException:
        for bundle in bundles:
            await finish_in_thread(bundle.remove)
        raise
    return bundles


async def _receive_file(
    connection: NodeConnection, wanted: _FileRequest, summary: sparse.Summary, target: Path
) -> None:
    await to_thread.run_sync(require_room, target.parent, summary.chunks_bytes)
    with closing(await finish_in_thread(sparse.Writer, target, summary)) as writer:
        await connection.send(wanted)
        while chunk := await connection.receive_frame():
            await to_thread.run_sync(writer.write, chunk)
        await to_thread.run_sync(writer.finish)


def _link(home: Home, own: dict[sparse.Summary, Path], summary: sparse.Summary, to: Path) -> bool:
    """Whether this node had the file already."""
    try:
        if summary in own:
            link_or_import(own[summary], to, home.imports)
        else:
            os.link(home.imports / summary.sha256, to)
    except FileNotFoundError:
        return False
    return True


def _share(home: Home, summary: sparse.Summary, path: Path) -> None:
    """As with every import, it goes when the last bundle that has it does."""
    path.chmod(0o444)
    sync_path(path)  # Or a power cut could leave its name on other contents.
    home.imports.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        os.link(path, home.imports / summary.sha256)


def _sync(bundle: Bundle) -> None:
    for each in (bundle.birth, bundle):
        if each.path.exists():
            sync_directory(each.path)
