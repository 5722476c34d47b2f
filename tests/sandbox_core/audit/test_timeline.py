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
