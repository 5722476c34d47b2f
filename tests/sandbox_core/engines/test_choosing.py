"""Choosing an engine on a host whose KVM looks usable and boots nothing."""

import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.config import Config
from sandbox_core.engines import choosing
from sandbox_core.engines.engines import open_engines
from sandbox_core.engines.gvisor import engine as gvisor_engine
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit

pytestmark = pytest.mark.anyio


@pytest.fixture
def choose(home, monkeypatch):
    """The "Firecracker" tells its version, and can do nothing else."""
    monkeypatch.setattr(choosing, "kvm_obstacle", lambda: None)
    trials = []

    async def note(message):
        trials.append(message)

    async def choose(version, afresh=False, **settings):
        for name in ("firecracker", "jailer"):
            (home.path / name).write_text(f"#!/bin/sh\necho Firecracker v{version}\n")
            (home.path / name).chmod(0o755)
        cache = Cache(cache_directory())
        config = Config(**{"firecracker_directory": home.path} | settings)
        async with open_engines(home.home, cache, config) as engines:
            kit = await ensure_kit(cache, None, ignore_progress)
            return await choosing.choose(engines, kit, note, afresh=afresh)

    choose.trials = trials
    return choose


async def test_auto_takes_gvisor_after_a_failed_trial_and_remembers_both(choose, home):
    choice = await choose("1.18.0")
    assert choice.engine == "gvisor"
    assert "A trial on KVM failed" in choice.reason
    assert await choose("1.18.0") == choice
    assert [each.split()[-2] for each in choose.trials] == ["firecracker", "firecracker", "gvisor"]
    await choose("1.18.0", afresh=True)
    await choose("1.19.0")
    assert len(choose.trials) == 8
    assert list((home.path / "trial" / "bundles").iterdir()) == []


async def test_auto_takes_qemu_without_gvisor_and_says_how_to_get_it(choose, home):
    choice = await choose("1.18.0", gvisor_directory=home.path)
    assert choice.engine == "qemu"
    assert "A trial on KVM failed" in choice.reason
    assert "Put a recent gVisor in" in choice.reason


async def test_a_gvisor_that_cannot_restore_is_not_trusted(choose, monkeypatch):
    monkeypatch.setattr(gvisor_engine, "_RESTORE", ["restore", "--image-path=/nowhere"])
    choice = await choose("1.18.0")
    assert (choice.engine, "A trial on gVisor failed" in choice.reason) == ("qemu", True)
    with pytest.raises(FirecellError, match=r"set to gvisor\. A trial on gVisor failed"):
        await choose("1.18.0", afresh=True, backend="gvisor")


async def test_auto_goes_on_if_firecracker_cannot_be_downloaded(choose, monkeypatch):
    async def blocked(cache, progress):
        raise not_ready("The download failed.")

    monkeypatch.setattr(choosing, "fetch_release", blocked)
    choice = await choose("1.18.0", firecracker_directory=None)
    assert (choice.engine, "The download failed" in choice.reason) == ("gvisor", True)
    with pytest.raises(FirecellError, match=r"set to firecracker\..*The download failed"):
        await choose("1.18.0", firecracker_directory=None, backend="firecracker")


async def test_asking_for_firecracker_never_gives_qemu(choose):
    with pytest.raises(FirecellError, match=r"set to firecracker\. A trial on KVM failed"):
        await choose("1.18.0", afresh=True, backend="firecracker")


async def test_an_old_firecracker_needs_the_operators_word(choose):
    with pytest.raises(FirecellError, match="known security faults"):
        await choose("1.16.1", backend="firecracker")
    choice = await choose("1.16.1", backend="firecracker", unsafe_allow_old_firecracker=True)
    assert choice.engine == "firecracker"
