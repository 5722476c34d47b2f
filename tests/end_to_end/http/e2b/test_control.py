"""The life of a sandbox, through E2B's own SDK."""


def test_a_sandbox_runs_until_it_is_killed(box, acme):
    assert box.is_running()
    assert acme.names() == {box.sandbox_id}
    assert box.kill()
    assert not box.is_running()
    assert not box.kill()
