"""The daemon's process. `rpc.control` starts it, and reads its output until it is ready.

It sits above every package, since it is what joins a daemon to its part in a cluster.
"""

import logging
import logging.handlers
import os
import resource
import signal
import sys

import anyio

from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home, cache_directory
from sandbox_core.system.allocator import keep_freed_buffers
from sandbox_core.system.locks import try_lock
from sandbox_core.system.logs import log_to
from sandbox_core.system.process import Process
from sandbox_core.system.reserve import Reserve

logger = logging.getLogger("sandbox_core.daemon")

_MAX_LOG_BYTES = 4 * 1024 * 1024


def main() -> None:
    # So that it is nobody's child, and whoever started it has nothing to wait for or to kill.
    if os.fork() != 0:
        os._exit(0)
    os.umask(0o077)
    keep_freed_buffers()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    home = Home.from_environment()
    with try_lock(home.lock) as taken:
        if not taken:
            return
        Reserve(home.reserve).make_room()
        itself = Process(os.getpid(), os.pidfd_open(os.getpid()))
        itself.record_in(home.lock)
        log_to(logging.handlers.RotatingFileHandler(home.log, "a", _MAX_LOG_BYTES, 1))
        try:
            clock.run(_run, home)
        except FirecellError as error:
            sys.exit(error.message)


async def _run(home: Home) -> None:
    # Imported late, so that a daemon which finds the lock taken leaves at once.
    from sandbox_core.cluster.node.startup import start_as_node
    from sandbox_core.config import load_config
    from sandbox_core.daemon.startup import open_daemon
    from sandbox_core.images.cache import Cache
    from sandbox_core.rpc.server import serve

    config = load_config(home)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_daemon(home, Cache(cache_directory()), config) as daemon:
            node_server = await start_as_node(daemon)
            async with anyio.create_task_group() as server:
                await server.start(serve, daemon.dispatcher, home.socket)
                _leave_starter(home)
                logger.info("Started, with pid %d", os.getpid())
                await anext(signals)
                daemon.background.is_stopping = True
                node_server.stop()
                server.cancel_scope.cancel()
            await daemon.hibernate_all()
    logger.info("Stopped")


def _leave_starter(home: Home) -> None:
    with home.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


main()
