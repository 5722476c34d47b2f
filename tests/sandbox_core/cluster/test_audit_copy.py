import os
import time

import pytest

from sandbox_core.audit import log as log_module
from sandbox_core.audit.log import AuditLog
from sandbox_core.cluster.coordinator.audit_copy import AuditCopy, prune_copies
from sandbox_core.cluster.node.reports import read_audit

pytestmark = pytest.mark.anyio


class Source:
    """A node's log, with no connection between it and its copy."""

    def __init__(self, tmp_path):
        self.log, self.copied = AuditLog(tmp_path / "node"), AuditLog(tmp_path / "copies" / "node")
        self.copy = AuditCopy(self.copied.directory, self)

    async def tell(self, tenant, request):
        return read_audit(self.log, request)

    def write(self, count):
        for number in range(count):
            self.log.append([{"time": "2030-01-01", "event": "call", "number": number}])

    async def assert_is_copied(self):
        await self.copy.catch_up()
        assert self.copied.verify(None) == self.log.verify(None)
        assert [p.name for p in self.copied.segments()] == [p.name for p in self.log.segments()]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "MAX_SEGMENT_BYTES", 1000)
    return Source(tmp_path)


async def test_a_copy_follows_its_log_through_new_segments_and_retention(source):
    await source.assert_is_copied()
    for count in (1, 30, 2):
        source.write(count)
        await source.assert_is_copied()
    before = len(source.log.segments())
    source.log.prune(before=0, max_bytes=3000)
    await source.assert_is_copied()
    assert len(source.copied.segments()) < before


async def test_a_copy_that_ends_in_half_a_line_is_completed(source):
    source.write(3)
    await source.assert_is_copied()
    last = source.copied.segments()[-1]
    os.truncate(last, last.stat().st_size - 20)
    source.copy = AuditCopy(source.copied.directory, source)
    await source.assert_is_copied()


async def test_records_that_a_node_has_lost_are_kept_aside_until_they_are_old(source):
    source.write(3)
    await source.assert_is_copied()
    (segment,), lost = source.log.segments(), source.log.verify(None)[1].hash
    segment.write_bytes(b"".join(segment.read_bytes().splitlines(keepends=True)[:2]))
    source.log = AuditLog(source.log.directory)
    source.write(2)
    await source.assert_is_copied()
    (kept,) = source.copied.directory.glob("*.diverged-*")
    assert lost in kept.read_text()

    copies = source.copied.directory.parent
    prune_copies(copies, set(), before=time.time() - 100)
    assert kept.exists()
    prune_copies(copies, {"node"}, before=time.time() + 100)
    assert (kept.exists(), len(source.copied.segments())) == (False, 1)
    prune_copies(copies, set(), before=time.time() + 100)
    assert not source.copied.directory.exists()
