import os

import anyio
import pytest

from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.vmm import spare_memory
from sandbox_core.engines.vmm.files import MEMORY
from sandbox_core.engines.vmm.spare_memory import SpareMemory
from tests.support.homes import until

pytestmark = pytest.mark.anyio


def bundle(home, name, memory=None):
    (path := home.path / name).mkdir()
    if memory is not None:
        (path / MEMORY).write_bytes(memory)
    return Bundle(path)


def unnamed_files(home):
    found = set()
    for entry in os.scandir("/proc/self/fd"):
        if os.path.exists(entry) and os.readlink(entry).startswith(f"{home.path}/#"):
            found.add(os.stat(entry).st_ino)
    return found


async def test_a_spare_serves_one_save_of_its_own_base_and_goes_with_it(home, monkeypatch):
    monkeypatch.setattr(spare_memory, "MARGIN_BYTES", 0)
    spares = SpareMemory(home.home, 0)
    ours, theirs = bundle(home, "ours", b"ours"), bundle(home, "theirs", b"theirs")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(spares.run)
        spares.prepare_for(ours)
        await until(lambda: spares.count)
        (spare,) = unnamed_files(home)
        copies = []
        for number, source in enumerate((theirs, ours, ours)):
            spares.copy(source, target := bundle(home, str(number)))
            copies.append(
                ((target / MEMORY).read_bytes(), (target / MEMORY).stat().st_ino == spare)
            )
        assert copies == [(b"theirs", False), (b"ours", True), (b"ours", False)]

        spares.prepare_for(theirs)
        await until(lambda: spares.count)
        theirs.remove()
        await until(lambda: not unnamed_files(home))
        tasks.cancel_scope.cancel()
