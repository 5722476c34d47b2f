import json

import pytest
from pydantic import ValidationError

from sandbox_core.cluster.inventory import Platform
from sandbox_core.cluster.node.transfer import TransferHeader
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.store.tables import JobRow, dump_jobs
from sandbox_core.tenants.policy_file import shipped_policy

BUNDLE, FILE = "0123456789abcdef", [1, 13, "0" * 64]
UNDOING = JobRow("m", "job", "", 1, False, False, None, None, "always", undo_bundle="../other")


def header(bundle=BUNDLE, listed=None, path="birth/memory", file=FILE, owner=None, jobs=()):
    row = [bundle, "acme", owner, "seed", "{}", dump_jobs(jobs), 1, 0, "null"]
    fields = {
        "rows": {"saved": [row]},
        "platform": None,
        "contents": {listed or bundle: {path: file}},
        "job_count": 0,
    }
    return TransferHeader.model_validate_json(json.dumps(fields))


@pytest.mark.parametrize(
    "change",
    [
        {"bundle": "../authorities"},
        {"listed": "f" * 16},
        {"path": "../../policy.toml"},
        {"path": "process"},
        {"file": [1, 13, "../store.sqlite3"]},
        {"owner": "another-machine"},
        {"jobs": [UNDOING]},
    ],
)
def test_a_transfer_can_name_nothing_outside_its_own_bundles(change):
    assert list(header().contents) == [BUNDLE]
    with pytest.raises(ValidationError):
        header(**change)


def test_saved_memory_goes_only_where_it_is_as_likely_to_load():
    size = Size(vcpus=1, memory_mib=256, disk_gib=1)
    saved = Manifest(image="base", size=size, backend="firecracker", vmm_version="1", cpu="a")
    same = Platform.of(saved)
    assert same.can_take(saved, None)
    for change in ({"cpu": "b"}, {"vmm_version": "2"}):
        other = same.model_copy(update=change)
        assert not other.can_take(saved, same)
        assert other.can_take(saved, other)
    emulated = same.model_copy(update={"backend": "qemu"})
    assert not emulated.can_take(saved, emulated)


def test_saved_memory_needs_each_feature_that_its_processor_had():
    size = Size(vcpus=1, memory_mib=256, disk_gib=1)
    released = Manifest(image="base", size=size, backend="firecracker", vmm_version="1", cpu="a")
    saved, richer, poorer = (
        released.model_copy(update={"cpu_features": features, "host_kernel": "6.1"})
        for features in (("avx", "rtm"), ("avx", "rtm", "sha_ni"), ("avx",))
    )
    for host, can_run in ((saved, True), (richer, True), (poorer, False)):
        assert saved.is_sure_to_load_on(host) == can_run
        assert Platform.of(host).can_take(saved, Platform.of(saved)) == can_run
        assert released.is_sure_to_load_on(host)
    upgraded = saved.model_copy(update={"host_kernel": "6.8"})
    assert (saved.can_run_on(upgraded), saved.is_sure_to_load_on(upgraded)) == (True, False)


def test_a_node_can_boot_only_what_one_of_its_engines_honours_within_policy():
    qemu = Platform(backend="qemu", vmm_version="1", cpu="a")
    node = Platform(backend="gvisor", vmm_version="1", cpu="a", fallback=qemu)
    usual = shipped_policy("standard").limits
    strict = usual.model_copy(update={"allow_emulated": False, "allow_gvisor": True})
    assert node.can_boot(strict, persistent=False, runs_systemd=False)
    for wanted in ((True, False), (False, True)):
        needs = dict(zip(("persistent", "runs_systemd"), wanted, strict=True))
        assert (node.can_boot(usual, **needs), node.can_boot(strict, **needs)) == (True, False)


def test_an_emulated_machine_can_go_to_a_node_whose_usual_engine_is_gvisor():
    size = Size(vcpus=1, memory_mib=256, disk_gib=1)
    emulated = Manifest(image="base", size=size, backend="qemu", vmm_version="1", cpu="a")
    fast = emulated.model_copy(update={"backend": "gvisor"})
    both = Platform.of(fast).model_copy(update={"fallback": Platform.of(emulated)})
    assert (both.can_take(emulated, None), both.can_take(fast, None)) == (True, True)
    assert not Platform.of(fast).can_take(emulated, both)
    assert not Platform.of(emulated).can_take(fast, both)
