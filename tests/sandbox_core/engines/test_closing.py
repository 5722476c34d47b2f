"""Closing a guest's descriptors while a task waits on them, as each restore does."""

import os
import socket
from contextlib import closing

import anyio
import pytest

from sandbox_core.engines.gvisor.pipes import Pipes
from sandbox_core.engines.listeners import Listeners
from tests.support.clock import scaled

pytestmark = pytest.mark.anyio


async def assert_later_waits_wake(wait, close):
    """They begin before the first waiter has left, on the lowest free numbers."""
    ours, theirs = socket.socketpair()
    theirs.send(b"ready")
    begin = anyio.Event()

    async def first():
        with pytest.raises(anyio.ClosedResourceError):
            await wait()

    async def later():
        await begin.wait()
        with ours.dup() as copy:
            await anyio.wait_readable(copy)

    with ours, theirs, anyio.fail_after(scaled(5)):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(first)
            for _ in range(50):
                tasks.start_soon(later)
            await anyio.wait_all_tasks_blocked()
            begin.set()
            await close()


async def test_closing_pipes_costs_nobody_else_a_wake_up(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(path, "r+b", buffering=0):
        pipes = Pipes(path, path)
        await assert_later_waits_wake(pipes.receive, pipes.aclose)


async def test_closing_listeners_costs_nobody_else_a_wake_up():
    ours, theirs = socket.socketpair()
    with theirs, closing(Listeners()) as listeners:
        listeners.expect_on(ours)

        async def close():
            listeners.close()

        await assert_later_waits_wake(listeners.collect, close)
