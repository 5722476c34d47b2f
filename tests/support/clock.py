"""Other clocks for a test, and waits that the event loop's clock does not measure."""

import functools
import time

import anyio
from anyio import to_thread

from sandbox_core.concurrency.clock import default_scale, loop_options


def scaled(seconds):
    """As long as the loop takes for `seconds`, which in a nested machine is longer."""
    return seconds * default_scale()


async def let_time_pass(real_seconds):
    await to_thread.run_sync(time.sleep, real_seconds)


def on_a_clock(scale):
    """Run an async test in a loop of its own. anyio's plugin would reuse the shared fixtures'."""

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            anyio.run(functools.partial(test, **fixtures), backend_options=loop_options(scale))

        return run

    return decorate
