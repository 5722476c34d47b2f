"""The process of `firecell serve`, from its listener to its last request."""

import logging
import resource
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

import anyio
import httpx2
import uvicorn
from starlette.types import ASGIApp

from mcp_server.http.admission import Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.app import make_app
from mcp_server.http.auth.accounts import open_accounts
from mcp_server.http.auth.oauth import Issuer
from mcp_server.http.connections import HEAD_TIMEOUT_S, CappedListener
from mcp_server.http.e2b.records import open_records
from mcp_server.http.gate import Gate
from mcp_server.http.settings import Flags, Settings
from policies.names import LOCAL_TENANT
from sandbox_core.api import Host
from sandbox_core.api.daemon import GetStatus
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.concurrency import clock
from sandbox_core.config import load_config
from sandbox_core.errors import not_ready
from sandbox_core.home import Home
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system.addresses import Address
from sandbox_core.system.logs import BackgroundHandler, log_to
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

# For requests under way, after a signal to stop.
GRACE_S = 10
_MAX_HEAD_BYTES = 32 * 1024


def serve(home: Home, flags: Flags) -> None:
    address, site = flags.address(), load_config(home).ingress
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        listener = CappedListener(address.listen())
    except OSError as error:
        raise not_ready(f"Cannot listen on {address}: {error}. Choose another --listen.") from None
    with listener, closing(BackgroundHandler()) as handler:
        address = address._replace(port=listener.getsockname()[1])
        settings = Settings.of(flags, address, site)
        log_to(handler)
        # Below that, these would log the ids of sessions, and a line for each bad request.
        for name in ("mcp", "uvicorn"):
            logging.getLogger(name).setLevel(logging.ERROR)
        if not address.is_loopback and not settings.url.startswith("https:"):
            logger.warning("Tokens cross the network in the clear. Add TLS, and --public-url.")
        clock.run(_run, home, settings, listener, address)


@asynccontextmanager
async def _open_host(
    home: Home, ray_address: str | None, policies: Policies, auditor: Auditor
) -> AsyncIterator[Host]:
    if ray_address is not None:
        from sandbox_core.cluster.coordinator.startup import open_cluster_host

        async with open_cluster_host(home, ray_address, policies, auditor) as cluster:
            yield cluster
    else:
        await SocketHost(home).call(LOCAL_TENANT, GetStatus())
        yield SocketHost(home)


async def _run(home: Home, settings: Settings, listener: CappedListener, address: Address) -> None:
    policies = Policies(home)
    auditor = Auditor(AuditLog(home.audit), policies.audit_mib_per_day)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            _open_host(home, settings.cluster, policies, auditor) as host,
            open_accounts(home) as accounts,
            open_records(home) as records,
            httpx2.AsyncClient() as http,
        ):
            issuer = Issuer(settings.oauth, http) if settings.oauth else None
            admission = Admission(settings, accounts, issuer, Allowances(policies))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(auditor.run)
                gate = make_app(admission, host, auditor, policies, records, tasks)
                server = make_http_server(partial(listener.serve, gate), settings.tls)
                tasks.start_soon(_stop_on_signal, signals, server, gate)
                fields = {"url": settings.url, "listen": str(address)}
                logger.info("Listening", extra={"fields": fields})
                await server.serve([listener])
                tasks.cancel_scope.cancel()
            await auditor.finish()
    logger.info("Stopped")


async def _stop_on_signal(signals: AsyncIterator[int], server: uvicorn.Server, gate: Gate) -> None:
    await anext(signals)
    server.should_exit = True  # In case the signal came before uvicorn was there to see it.
    await anyio.sleep(GRACE_S)
    gate.give_up()


def make_http_server(app: ASGIApp, tls: ssl.SSLContext | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ssl_context_factory=None if tls is None else lambda config, default: tls,
        timeout_keep_alive=HEAD_TIMEOUT_S,
        timeout_graceful_shutdown=2 * GRACE_S,
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
    )
    return uvicorn.Server(config)
