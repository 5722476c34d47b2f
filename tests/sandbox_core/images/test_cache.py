import os
import signal
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import FirecellError
from sandbox_core.images import cache as cache_module
from sandbox_core.images.cache import Cache, entry_name

pytestmark = pytest.mark.anyio

WAIT_S = 30
# Says each step that it reaches, and holds its build open until it reads a line.
BUILDER = """
import pathlib, sys
import anyio
from sandbox_core.images.cache import Cache

async def say(message):
    print(message, flush=True)

async def build(directory):
    (directory / "disk").write_text(sys.argv[2])
    await say("building")
    sys.stdin.readline()

entry = anyio.run(Cache(pathlib.Path(sys.argv[1])).ensure, "base", build, say)
print("got", (entry / "disk").read_text(), flush=True)
"""


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@asynccontextmanager
async def builder(cache, content):
    command = [sys.executable, "-c", BUILDER, cache.path, content]
    with anyio.fail_after(WAIT_S):
        async with await anyio.open_process(command, stderr=None) as process:
            output = BufferedByteReceiveStream(process.stdout)

            async def next_line():
                return (await output.receive_until(b"\n", 1000)).decode()

            yield process, next_line


async def build(directory):
    assert list(directory.iterdir()) == []
    (directory / "disk").write_text("whole")


def directories(cache):
    return sorted(path.name for path in cache.path.iterdir() if path.is_dir())


async def assert_next_build_succeeds(cache):
    assert cache.find("base") is None
    entry = await cache.ensure("base", build, ignore_progress)
    assert (entry / "disk").read_text() == "whole"
    assert directories(cache) == ["base"]


def test_a_name_depends_on_each_input_and_where_it_ends():
    assert entry_name("base", "a", "b") == entry_name("base", b"a", b"b")
    recipes = [("a", "b"), ("b", "a"), ("ab",), ("ab", ""), ("a", "c")]
    assert len({entry_name("base", *recipe) for recipe in recipes}) == len(recipes)


async def test_an_entry_appears_whole_and_read_only_and_is_built_once(cache):
    seen_while_building = []

    async def build_two_files(directory):
        (directory / "disk").touch(0o600)
        (directory / "program").touch(0o700)
        seen_while_building.append(cache.find("base"))

    entry = await cache.ensure("base", build_two_files, ignore_progress)
    assert await cache.ensure("base", build_two_files, ignore_progress) == entry
    assert cache.find("base") == entry == cache.path / "base"
    assert seen_while_building == [None]
    modes = {path.name: path.stat().st_mode & 0o777 for path in entry.iterdir()}
    assert modes == {"disk": 0o444, "program": 0o555}


@pytest.mark.parametrize(
    ("error", "raised", "text"),
    [
        (RuntimeError("bad recipe"), RuntimeError, "bad recipe"),
        (OSError(28, "No space left"), FirecellError, "not_ready: .*No space.*FIRECELL_CACHE"),
    ],
)
async def test_a_failed_build_leaves_nothing(cache, error, raised, text):
    async def fail(directory):
        (directory / "disk").write_text("half")
        raise error

    with pytest.raises(raised, match=text):
        await cache.ensure("base", fail, ignore_progress)
    assert directories(cache) == []
    await assert_next_build_succeeds(cache)


async def test_a_cancelled_build_leaves_nothing(cache):
    async def be_cancelled(directory):
        (directory / "disk").write_text("half")
        scope.cancel()
        await anyio.sleep(WAIT_S)

    with anyio.CancelScope() as scope:
        await cache.ensure("base", be_cancelled, ignore_progress)
    assert scope.cancelled_caught
    assert directories(cache) == []
    await assert_next_build_succeeds(cache)


async def test_the_next_build_clears_up_after_a_killed_one(cache):
    async with builder(cache, "half") as (process, next_line):
        assert await next_line() == "building"
        process.kill()
        assert await process.wait() == -signal.SIGKILL
    [leftover] = directories(cache)
    assert leftover.endswith(".unfinished")
    await assert_next_build_succeeds(cache)


async def test_two_processes_at_once_build_once(cache):
    async with builder(cache, "first") as (first, first_line):
        assert await first_line() == "building"
        async with builder(cache, "second") as (_, second_line):
            assert await second_line() == "Waiting for another process that is building base"
            await first.stdin.send(b"\n")
            assert (await first_line(), await second_line()) == ("got first", "got first")
    assert directories(cache) == ["base"]


async def test_a_waiter_takes_over_from_a_killed_builder(cache):
    async with builder(cache, "half") as (process, next_line):
        assert await next_line() == "building"

        async def kill_once_waiting(message):
            process.kill()

        entry = await cache.ensure("base", build, kill_once_waiting)
    assert (entry / "disk").read_text() == "whole"
    assert directories(cache) == ["base"]


async def test_waiting_has_a_deadline_and_disturbs_no_other_build(cache, monkeypatch):
    monkeypatch.setattr(cache_module, "LOCK_WAIT_S", 0.05)
    async with builder(cache, "first") as (process, next_line):
        assert await next_line() == "building"
        with pytest.raises(FirecellError, match="not_ready: Another process has been building"):
            await cache.ensure("base", build, ignore_progress)
        assert await cache.ensure("other", build, ignore_progress) == cache.path / "other"
        await process.stdin.send(b"\n")
        assert await next_line() == "got first"


async def test_an_entry_is_readable_by_all_whatever_the_builders_umask(cache):
    async def build(directory):
        (directory / "disk").write_text("image")

    before = os.umask(0o077)
    try:
        entry = await cache.ensure("base", build, ignore_progress)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (entry, entry / "disk")] == [0o755, 0o444]
