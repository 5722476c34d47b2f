import errno
import hashlib
import json
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_core.audit import chain
from sandbox_core.audit import log as log_module
from sandbox_core.audit.chain import BrokenChainError
from sandbox_core.audit.log import AuditLog

DAY_S = 24 * 3600


@pytest.fixture
def log(tmp_path):
    return AuditLog(tmp_path / "audit")


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(log_module, "MAX_SEGMENT_BYTES", 600)


def write(log, count, **fields):
    for number in range(count):
        log.append([{"time": "now", "event": "call", "number": number, **fields}])


def lines(log):
    return [line for line, _ in log.read()]


def test_the_documented_format_can_be_checked_with_nothing_of_ours(log):
    write(log, 3, command='"\n\u202e')
    before = "0" * 64
    for number, line in enumerate(log.segments()[0].read_text("ascii").splitlines(), 1):
        record = json.loads(line)
        unsealed = line.rpartition(',"hash":')[0] + "}"
        assert (record["seq"], record["prev"], record["command"]) == (number, before, '"\n\u202e')
        assert record["hash"] == (before := hashlib.sha256(unsealed.encode()).hexdigest())
    assert chain.verify(lines(log)) == (3, (3, before))


def resealed(line):
    record = json.loads(line)
    return chain.seal({"time": "then", "event": "call"}, chain.Head(1, record["prev"]))[0][:-1]


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda a, b, c: [a, b.replace(b"call", b"cell"), c], "Record 2 has been changed"),
        (lambda a, b, c: [a, resealed(b), c], "Record 3 does not follow"),
        (lambda a, b, c: [a, c], "Record 3 does not follow record 1"),
        (lambda a, b, c: [a, c, b], "Record 3 does not follow record 1"),
        (lambda a, b, c: [a, b, b, c], "Record 2 does not follow record 2"),
        (lambda a, b, c: [a, b"", b, c], "after record 1 is not a record"),
        (lambda a, b, c: [b, c], "up to 1 are gone"),
        (lambda a, b, c: [a, b], "No record has that hash"),
        (lambda a, b, c: [], "No record has that hash"),
    ],
)
def test_tampering_is_found(log, tamper, complaint):
    write(log, 3)
    anchor = json.loads(lines(log)[-1])["hash"]
    assert chain.verify(lines(log), anchor)[0] == 3
    with pytest.raises(BrokenChainError, match=complaint):
        chain.verify(tamper(*lines(log)), anchor)


def test_several_writers_make_one_chain_across_segments(log, small_segments):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: write(AuditLog(log.directory), 25), range(4)))
    assert chain.verify(lines(log))[0] == 100
    assert len(log.segments()) > 10


def test_half_a_line_is_no_record_and_a_damaged_one_stops_no_writer(log):
    write(log, 2)
    (segment,) = log.segments()
    with segment.open("ab") as file:
        file.write(b'{"seq":3,')
    assert chain.verify(lines(log))[0] == 2
    write(log, 1)
    assert chain.verify(lines(log))[0] == 3
    with segment.open("ab") as file:
        file.write(b"rubbish\n")
    write(log, 1)
    assert json.loads(lines(log)[-1])["seq"] == 4
    with pytest.raises(BrokenChainError, match="after record 3"):
        chain.verify(lines(log))


def test_a_write_that_fails_halfway_leaves_the_chain_whole(log):
    write(log, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            log.append([{"time": "now", "event": "call", "text": "a" * 1000}] * 2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    write(log, 1)
    assert chain.verify(lines(log))[0] == 2


@pytest.mark.parametrize("reason", ["age", "size"])
def test_retention_accounts_for_what_it_removes_and_nothing_else_does(log, small_segments, reason):
    write(log, 30)
    old, now = log.segments()[:3], time.time()
    for path in old:
        os.utime(path, (0, now - 3 * DAY_S))
    removed = sum(path.read_bytes().count(b"\n") for path in old)
    log.prune(before=now - 4 * DAY_S, max_bytes=2**30)
    assert len(lines(log)) == 30
    if reason == "age":
        log.prune(before=now - 2 * DAY_S, max_bytes=2**30)
    else:
        log.prune(before=0, max_bytes=sum(path.stat().st_size for path in log.segments()[3:]))
    assert not any(path.exists() for path in old)
    assert json.loads(lines(log)[-1])["reason"] == reason
    assert chain.verify(lines(log))[0] == 30 - removed + len(old)
    log.segments()[0].unlink()
    with pytest.raises(BrokenChainError, match="retention did not remove"):
        chain.verify(lines(log))


def test_a_log_that_is_all_old_is_pruned_too_and_goes_on(log):
    write(log, 2)
    os.utime(log.segments()[0], (0, time.time() - 3 * DAY_S))
    AuditLog(log.directory).prune(before=time.time() - DAY_S, max_bytes=2**30)
    write(log, 1)
    count, head = chain.verify(lines(log))
    assert (count, head.seq) == (2, 4)


def test_reading_goes_on_from_a_position(log, small_segments):
    write(log, 4)
    *_, (_, position) = log.read()
    write(log, 7)
    assert [json.loads(line)["seq"] for line, _ in log.read(position)] == list(range(5, 12))


def test_the_latest_records_of_a_machine_are_its_own(log, small_segments):
    for _ in range(6):
        write(log, 1, machine_id="ours")
        write(log, 1, machine_id="theirs", command='"machine_id":"ours"', a={"machine_id": "ours"})

    def latest(after="", since=0, most=100):
        return [each["seq"] for each in log.latest("ours", after=after, since=since, most=most)]

    assert latest() == [1, 3, 5, 7, 9, 11]
    assert latest(after=json.loads(lines(log)[6])["hash"]) == latest(most=2) == [9, 11]
    assert latest(since=time.time() + 60) == []


@pytest.mark.parametrize("kept", [0, 2])
def test_a_writer_does_not_mend_a_chain_whose_end_was_cut_off(log, kept):
    write(log, 4)
    log.segments()[0].write_bytes(b"".join(line + b"\n" for line in lines(log)[:kept]))
    write(log, 1)
    with pytest.raises(BrokenChainError):
        log.verify(None)


def test_retention_frees_a_disk_that_is_full(log, small_segments, monkeypatch):
    write(log, 10)
    oldest, real_write = log.segments()[0], os.write
    os.utime(oldest, (0, 0))

    def write_if_room(descriptor, data):
        if oldest.exists():
            raise OSError(errno.ENOSPC, "No space left")
        return real_write(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_if_room)
        log.prune(before=1, max_bytes=2**30)
    assert (oldest.exists(), log.verify(None)[1].seq) == (False, 11)
