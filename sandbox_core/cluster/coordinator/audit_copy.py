"""The coordinator's copy of a node's audit log, byte for byte, so that its chain verifies."""

import logging
import os
import shutil
import time
from collections.abc import Container
from pathlib import Path

import anyio
from anyio import to_thread

from policies.names import LOCAL_TENANT
from sandbox_core.audit.log import AuditLog
from sandbox_core.cluster.coordinator.remote_node import RemoteNode
from sandbox_core.cluster.messages import AuditPiece, ReadAudit

logger = logging.getLogger(__name__)

# It has the hash of the last record, which stands for all before it.
_TAIL_BYTES = 100


class AuditCopy:
    def __init__(self, directory: Path, node: RemoteNode) -> None:
        self._log = AuditLog(directory)
        self._node = node
        self._copying = anyio.Lock()
        self._first_segment = ""

    async def catch_up(self) -> None:
        """Raises FirecellError or OSError."""
        async with self._copying:
            while True:
                request = await to_thread.run_sync(self._end)
                piece = await self._node.tell(LOCAL_TENANT, request)
                is_news = piece.data or piece.has_diverged
                if is_news or piece.first_segment != self._first_segment:
                    await to_thread.run_sync(self._take, request, piece)
                if not is_news:
                    return

    def _end(self) -> ReadAudit:
        for last in self._log.segments()[-1:]:
            with last.open("rb") as file:
                size_bytes = file.seek(0, os.SEEK_END)
                file.seek(max(0, size_bytes - _TAIL_BYTES))
                return ReadAudit(segment=last.name, offset_bytes=size_bytes, tail=file.read())
        return ReadAudit(segment="", offset_bytes=0, tail=b"")

    def _take(self, request: ReadAudit, piece: AuditPiece) -> None:
        directory = self._log.directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if piece.has_diverged:
            kept = directory / f"{request.segment}.diverged-{time.time_ns()}"
            (directory / request.segment).rename(kept)
            logger.warning("%s has records that are no longer in the log of its node", kept)
        elif piece.data:
            with (directory / piece.segment).open("ab") as file:
                file.write(piece.data)
        # Retention is the node's, since only it can write the record that accounts for it.
        if piece.first_segment != self._first_segment:
            for path in self._log.segments():
                if path.name < piece.first_segment:
                    path.unlink()
            self._first_segment = piece.first_segment


def prune_copies(directory: Path, nodes: Container[str], before: float) -> None:
    """Blocks. For what no node's retention reaches: that of forgotten ones, and what diverged."""
    for copy in directory.glob("*"):
        if copy.name not in nodes and all(p.stat().st_mtime < before for p in copy.iterdir()):
            shutil.rmtree(copy)
    for path in directory.glob("*/*.diverged-*"):
        if path.stat().st_mtime < before:
            path.unlink()
