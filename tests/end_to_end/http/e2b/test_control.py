"""The life of a sandbox, through E2B's own SDK."""

import time

import e2b
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from tests.support import oci
from tests.support.hosted import audit, eventually, set_policy

pytestmark = pytest.mark.slow


def listed(limit=None, order=None, **query):
    pages, ids = Sandbox.list(SandboxQuery(**query), limit=limit, order=order), []
    while pages.has_next:
        ids += [each.sandbox_id for each in pages.next_items()]
    return ids


def path(box):
    return f"/v1/machines/{box.sandbox_id}"


def left_s(box):
    return box.get_info().end_at.timestamp() - time.time()


def test_a_sandbox_runs_until_it_is_killed(create, acme, served):
    box = create(envs={"COLOUR": "red"}, metadata={"team": "search"})
    info = box.get_info()
    assert (info.template_id, info.state, info.memory_mb) == ("base", SandboxState.RUNNING, 256)
    assert info.metadata == acme.ok("GET", path(box))["labels"] == {"team": "search"}
    assert acme.run(path(box), "echo $COLOUR; id -un; id -gn; echo ~user; sudo id -u").split() == [
        *("red", "user", "user", "/home/user", "0")
    ]
    assert box.get_host(80).endswith(".invalid")
    (sample,) = box.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total <= 256 * 2**20
    assert sample.disk_used < sample.disk_total
    acme.ok("POST", f"{path(box)}/exec", command="while :; do :; done", wait_s=0)
    assert box.get_metrics()[0].cpu_used_pct > 0

    assert box.is_running()
    assert box.kill()
    assert not box.is_running()
    assert not box.kill()
    with pytest.raises(e2b.SandboxNotFoundException):
        box.connect()
    calls = {"machine": box.sandbox_id, "event": "call", "outcome": "ok"}
    eventually(lambda: audit(served.sandbox, operation="destroy_machine", **calls))
    assert audit(served.sandbox, operation="create_isolated_machine", **calls)


def test_a_policy_without_root_gives_no_sudo(create, box, acme, served):
    assert acme.run(path(box), "sudo id -u") == "0\n"
    set_policy(served.sandbox, "acme", "allow_root = false")
    assert acme.run(path(box), "sudo id -u || echo refused") == "refused\n"
    said = acme.run(path(create()), "touch /home/user/mine; id -u; command -v sudo || echo none")
    assert said.split() == ["1000", "none"]


@oci.needs("skopeo")
def test_any_image_is_a_template(create, acme, served, tmp_path):
    oci.write_archive(tmp_path / "bare.tar", [[oci.file("only", b"this")]])
    served.sandbox.cli("image", "import", "bare", tmp_path / "bare.tar", "--tenant", "acme")
    box = create("bare")
    assert box.commands.run("whoami; pwd; cat /only").stdout == "user\n/home/user\nthis"
    assert box.get_metrics()[0].mem_used > 0


def test_listing_filters_and_pages(create, acme):
    other = acme.create("by-rest", labels={"k": "1"}).rpartition("/")[2]
    odd = {"a b&c=%41": "é%20+"}
    first, second = create(metadata={"k": "1"}), create(metadata={"k": "2"} | odd)
    second.pause()
    one, two = first.sandbox_id, second.sandbox_id

    assert listed(limit=1) == [two, one, other]
    assert listed(limit=2, order="asc") == [other, one, two]
    assert listed(metadata={"k": "1"}) == [one, other]
    assert listed(metadata=odd) == listed(state=[SandboxState.PAUSED]) == [two]
    assert listed(started_after=first.get_info().started_at) == [two, one]
    assert listed(template="data") == []


def test_a_machine_made_by_other_means_keeps_its_life(e2b_environment, acme):
    machine = acme.create("by-rest")
    expires_at = acme.ok("GET", machine)["expires_at"]
    acme.ok("POST", f"{machine}/suspend", hibernate=True)
    assert Sandbox.connect("by-rest", timeout=10).is_running()
    after = acme.ok("GET", machine)
    assert (after["state"], after["expires_at"]) == ("running", expires_at)


def test_timeouts(create, acme):
    box = create(timeout=1000)
    box.connect(timeout=10)
    assert 600 < left_s(box) <= 1000
    box.connect(timeout=2000)
    assert 1600 < left_s(box) <= 2000
    with pytest.raises(e2b.SandboxException, match="max_lifetime_s"):
        box.set_timeout(10**6)
    box.set_timeout(0)
    eventually(lambda: not acme.names())
    assert not box.is_running()


def test_a_pause_keeps_processes_and_stops_the_clock(create, acme):
    box = create(timeout=600, lifecycle={"on_timeout": "kill"})
    pid = acme.run(path(box), "sleep 1000 >/dev/null & echo $!").strip()
    assert box.pause()
    assert not box.pause()
    assert not box.is_running()
    assert acme.ok("GET", path(box))["state"] == "hibernated"
    assert left_s(box) > 20 * 3600
    box.set_paused_retention(7200)
    assert 3600 < left_s(box) <= 7200
    with pytest.raises(e2b.SandboxException, match="Connect to it first"):
        box.fork()

    box.connect(timeout=900)
    assert box.is_running()
    assert left_s(box) <= 900
    acme.run(path(box), f"kill -0 {pid}")


def test_a_pause_ends_what_would_wake_it(box, acme):
    command = box.commands.run("read -r line; echo $line", background=True, stdin=True)
    box.pause()
    with pytest.raises(e2b.SandboxException):
        command.wait()
    with pytest.raises(e2b.TimeoutException, match="It is paused"):
        box.files.list(".")
    assert acme.ok("GET", path(box))["state"] == "hibernated"
    command = box.connect().commands.connect(command.pid)
    command.send_stdin("still here\n")
    assert command.wait().stdout == "still here\n"


@pytest.mark.parametrize("auto_resume", [False, True])
def test_a_sandbox_can_pause_on_timeout(create, acme, auto_resume):
    box = create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": auto_resume})
    eventually(lambda: acme.ok("GET", path(box))["state"] == "hibernated")
    assert box.get_info().state == SandboxState.PAUSED
    assert box.is_running() == auto_resume
    assert acme.ok("GET", path(box))["state"] == ("running" if auto_resume else "hibernated")


def test_forks_and_snapshots(create, acme):
    box = create(metadata={"team": "search"})
    acme.run(path(box), "echo before >/home/user/state")
    forks = box.fork(count=2, timeout=5000)
    snapshot = box.create_snapshot("My_Setup")
    acme.run(path(box), "echo after >/home/user/state")
    for each in (*forks, create(snapshot.snapshot_id), create("My_Setup")):
        assert each.is_running()
        assert acme.run(path(each), "cat ~user/state; grep -c ^user: /etc/passwd") == "before\n1\n"
    assert forks[0].get_info().metadata == {"team": "search"}
    assert left_s(box) < 1000 < left_s(forks[0])

    acme.ok("POST", f"{path(box)}/snapshots", name="by-rest")
    everything = {each.snapshot_id for each in Sandbox.list_snapshots().next_items()}
    assert everything == {"My_Setup:default", "by-rest:default"}
    assert box.list_snapshots().next_items() == [snapshot]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_internet_access_is_the_ceiling(create, acme, served):
    ceiling = ["*.example.com", "example.org"]
    set_policy(served.sandbox, "acme", more=f"[egress]\nallow = {ceiling}")
    box = create()

    def egress(of=box):
        return acme.ok("GET", path(of))["egress"]

    assert egress() == ceiling
    assert egress(create(allow_internet_access=False)) == []
    box.update_network({"allow_out": ["api.example.com"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert egress() == ["api.example.com"]
    with pytest.raises(e2b.SandboxException, match="is refused by egress"):
        box.update_network({"allow_out": ["example.net"]})
    box.update_network({"deny_out": [e2b.ALL_TRAFFIC]})
    assert egress() == []
    box.update_network({})
    assert egress() == ceiling


def test_a_repeated_create_makes_one_sandbox(create, acme):
    first, again = create(idempotency_key="once"), create(idempotency_key="once")
    assert acme.names() == {first.sandbox_id} == {again.sandbox_id}
    assert again.is_running()
