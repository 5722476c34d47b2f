"""For waits that the event loop's clock does not measure."""

import time

from anyio import to_thread

from sandbox_core.concurrency.clock import default_scale


def scaled(seconds):
    """As long as the loop takes for `seconds`, which in a nested machine is longer."""
    return seconds * default_scale()


async def let_time_pass(real_seconds):
    await to_thread.run_sync(time.sleep, real_seconds)
