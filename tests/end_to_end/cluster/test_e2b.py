"""E2B's API before a coordinator."""

import e2b
import pytest

from tests.support.hosted import SMALL, eventually

pytestmark = pytest.mark.slow


def test_a_sandbox_lives_on_a_cluster(cluster, acme, monkeypatch):
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        monkeypatch.setenv(name, cluster.served.url)
    monkeypatch.setenv("E2B_API_KEY", acme.token)
    monkeypatch.setenv("no_proxy", "*")
    box = e2b.Sandbox.create(memory_mb=SMALL["memory_mib"], lifecycle={"on_timeout": "pause"})
    box.files.write("state", "kept")
    (fork,) = box.fork()
    restored = e2b.Sandbox.create(box.create_snapshot().snapshot_id)

    box.set_timeout(0)
    paused = e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])
    (listed,) = eventually(lambda: e2b.Sandbox.list(paused).next_items())
    assert listed.sandbox_id == box.sandbox_id
    for each in (box.connect(), fork, restored):
        assert each.commands.run("cat state").stdout == "kept"
        assert each.kill()
        assert not each.is_running()
