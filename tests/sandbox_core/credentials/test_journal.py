import pytest

from sandbox_core.credentials.journal import LeaseJournal, LeaseRecord

NAMES = dict.fromkeys(("provider", "credential", "tenant", "machine", "machine_id", "job"), "x")
KEPT, ENDED = (
    LeaseRecord(id=name, **NAMES, settings={}, timeout_s=1, in_guest=False, lease="hunter2")
    for name in ("ab", "a")
)


@pytest.mark.parametrize("name", ["a.json", "a.draft"])
def test_a_lease_that_a_crash_left_is_read_and_removed_alone(tmp_path, name):
    journal = LeaseJournal(tmp_path)
    journal.add(KEPT)
    (tmp_path / name).write_text(ENDED.model_dump_json())
    assert sorted(journal.load(), key=lambda record: record.id) == [ENDED, KEPT]
    journal.remove(ENDED)
    assert journal.load() == [KEPT]
    assert (tmp_path / "ab.json").stat().st_mode & 0o777 == 0o600
