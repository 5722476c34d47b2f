from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_core.guest.agent.journal import Journal
from sandbox_core.guest.agent.protocol import ORIGIN
from sandbox_core.guest.agent.summary import classify, summarize

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)

steps = st.one_of(
    st.tuples(st.just("write"), st.sampled_from("abc"), st.none() | st.integers(0, 2)),
    st.tuples(st.sampled_from(["mark", "unmark"]), st.sampled_from("xyz"), st.none()),
)


@seeded
@given(st.lists(steps, max_size=40))
def test_the_journal_agrees_with_a_copy_taken_at_each_mark(script):
    journal, files = Journal(), dict.fromkeys("abc")
    copies = {ORIGIN: dict(files)}
    for step, name, signature in script:
        if step == "write":
            journal.record(name, files[name], signature)
            files[name] = signature
        elif step == "mark":
            journal.mark(name)
            copies.setdefault(name, dict(files))
        else:
            journal.unmark(name)
            copies.pop(name, None)
        for mark, then in copies.items():
            changed = [path for path in files if files[path] != then[path]]
            expected = {p: then[p] for p in changed}, {p: files[p] for p in changed}, True
            assert journal.since(mark) == expected


paths = st.lists(st.sampled_from(["a", "a.b", "a0", "b", "c", "d"]), min_size=1, max_size=4).map(
    lambda parts: "/" + "/".join(parts)
)


@seeded
@given(st.sets(paths, max_size=60), st.integers(2, 15))
def test_a_summary_fits_and_accounts_for_every_path_once(changed, max_lines):
    lines = summarize(sorted(changed), max_lines)
    assert len(lines) <= max_lines
    assert sum(count or 1 for _, count in lines) == len(changed)
    assert all(any(path.startswith(line) for line, _ in lines) for path in changed)
    if len(changed) <= max_lines:
        assert lines == [(path, 0) for path in sorted(changed)]


def test_one_edit_is_not_lost_beside_a_large_install():
    changed = ["/home/agent/app.py", *(f"/opt/venv/lib/package/{n}.py" for n in range(5000))]
    assert summarize(sorted(changed), 15) == [
        ("/home/agent/app.py", 0),
        ("/opt/venv/lib/package/", 5000),
    ]


def test_a_directory_is_named_only_if_nothing_in_it_is():
    before = {
        "/empty/": None,
        "/full/": None,
        "/full/f": None,
        "/full.txt": None,
        "/old/": 1,
        "/m": 1,
    }
    after = {"/empty/": 1, "/full/": 1, "/full/f": 1, "/full.txt": 1, "/old/": None, "/m": 2}
    assert classify(before, after) == {
        "added": ["/empty/", "/full.txt", "/full/f"],
        "modified": ["/m"],
        "deleted": ["/old/"],
    }
