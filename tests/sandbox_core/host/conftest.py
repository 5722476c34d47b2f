"""Every kind of `Host`. To add one, write a context manager that yields a `Site`, and list it."""

from contextlib import asynccontextmanager
from typing import NamedTuple

import pytest

from sandbox_core.api import Host
from sandbox_core.config import load_config
from sandbox_core.daemon.startup import open_daemon
from sandbox_core.home import cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system.locks import try_lock
from tests.support.cluster import open_cluster
from tests.support.homes import Sandbox, open_home


class Site(NamedTuple):
    host: Host
    sandbox: Sandbox
    """Only for its `set_policy`."""


@asynccontextmanager
async def in_this_process():
    with open_home() as sandbox, try_lock(sandbox.home.lock) as taken:
        assert taken
        home = sandbox.home
        async with open_daemon(home, Cache(cache_directory()), load_config(home)) as daemon:
            await daemon.adopt()
            await daemon.start()
            yield Site(daemon.dispatcher, sandbox)


@asynccontextmanager
async def behind_a_socket():
    with open_home() as sandbox:
        yield Site(SocketHost(sandbox.home), sandbox)


@asynccontextmanager
async def on_three_nodes():
    with open_cluster() as cluster:
        yield Site(SocketHost(cluster.coordinator.home), cluster.coordinator)


SITES = {"local": in_this_process, "socket": behind_a_socket, "cluster": on_three_nodes}


@pytest.fixture(scope="module", params=SITES)
async def site(request, anyio_backend):
    async with SITES[request.param]() as site:
        yield site
