import os
import signal
import sys

import pytest

from sandbox_core.concurrency import clock
from sandbox_core.home import cache_directory
from tests.support import engines, processes
from tests.support.homes import open_home
from tests.support.mcp import connect


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and would pass that on to the programs under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    processes.adopt_orphans()
    # The cache is shared with the user's own set-up, which is what makes the tests quick.
    os.environ["FIRECELL_CACHE"] = str(cache_directory())
    os.environ["FIRECELL_HOME"] = "/dev/null/a-test-forgot-its-home"


def pytest_collection_modifyitems(config, items):
    """A test is left out only where it needs what the catalog says that an engine lacks."""

    def applies(item):
        wanted = [mark.kwargs.items() for mark in item.iter_markers("engine")]
        return all(getattr(engines.ABLE, name) == value for each in wanted for name, value in each)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", clock.loop_options(clock.default_scale())


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left():
    yield
    processes.assert_gone(processes.descendants())


@pytest.fixture(autouse=True)
def no_loop_is_claimed():
    """While a shared async fixture lives, anyio says that a loop runs, and refuses `anyio.run`."""
    if sniffio := sys.modules.get("sniffio"):  # It does so only if this is installed.
        sniffio.current_async_library_cvar.set(None)


@pytest.fixture
def home():
    """A home for one test. Its first machine costs a boot."""
    with open_home() as home:
        yield home


@pytest.fixture(scope="session")
def shared_home(no_process_is_left):
    """For tests that leave the daemon and the policy as they found them."""
    with open_home() as home:
        yield home


@pytest.fixture(scope="session")
async def shared_tools(shared_home):
    async with connect(shared_home) as tools:
        yield tools


@pytest.fixture
async def tools(shared_tools, shared_home):
    """The tools of a stdio server on the shared home. Machines made through it go afterwards."""
    before = await shared_tools.names()
    yield shared_tools
    shared_home.print_log()
    for name in await shared_tools.names() - before:
        await shared_tools.call("destroy_machine", machine=name)


@pytest.fixture
async def machine(tools):
    return await tools.create()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report
