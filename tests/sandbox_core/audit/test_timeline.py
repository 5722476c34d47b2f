import time

import pytest

from sandbox_core.api.reports import GetTimeline
from sandbox_core.audit.log import AuditLog
from sandbox_core.daemon.handlers.reports import timeline
from sandbox_core.system.logs import timestamp


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_timeline_is_in_order_and_goes_on_after_what_has_been_seen(tmp_path, hosts):
    logs, now = [AuditLog(tmp_path / str(host)) for host in range(hosts)], time.time()
    for number in range(4):
        event = {"time": timestamp(now + number), "event": str(number)}
        logs[number % hosts].append([event | {"machine_id": each} for each in ("mine", "other")])

    def read(**seen):
        return timeline(GetTimeline(machine="m", **seen), "mine", now, logs)

    whole = read()
    assert [record["event"] for record in whole.records] == ["0", "1", "2", "3"]
    for count, record in enumerate(whole.records, 1):
        assert read(after=record["hash"], read_at=whole.read_at).records == whole.records[count:]


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("at_one_moment", [1, 550])
def test_a_timeline_pages_back_to_its_start(tmp_path, hosts, at_one_moment):
    logs, now = [AuditLog(tmp_path / str(host)) for host in range(hosts)], time.time()
    events = [
        {"time": timestamp(now + n // at_one_moment), "event": str(n), "machine_id": "mine"}
        for n in range(1100)
    ]
    logs[0].append(events[:550])
    logs[-1].append(events[550:])
    page = timeline(GetTimeline(machine="m"), "mine", now, logs)
    records = page.records
    for _ in range(2):
        assert page.has_earlier
        first = {"before": records[0]["hash"], "before_time": records[0]["time"]}
        page = timeline(GetTimeline(machine="m", **first), "mine", now, logs)
        records = page.records + records
    assert not page.has_earlier
    assert [each["event"] for each in records] == [each["event"] for each in events]
