"""The process of `firecell serve`, from its listener to its last request."""

import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, closing, contextmanager

import anyio
import httpx2
import uvicorn

from mcp_server.http.admission import Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.app import make_app
from mcp_server.http.auth.accounts import open_accounts
from mcp_server.http.auth.oauth import Issuer
from mcp_server.http.auth.principal import Authenticator
from mcp_server.http.connections import HEAD_TIMEOUT_S, Connections
from mcp_server.http.front import Front
from mcp_server.http.gate import Gate
from mcp_server.http.metrics import Metrics
from mcp_server.http.settings import Flags, Settings
from mcp_server.http.transfers import Transfers
from policies.names import LOCAL_TENANT
from sandbox_core.api import Host
from sandbox_core.api.daemon import GetStatus
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.concurrency import clock
from sandbox_core.config import load_config
from sandbox_core.errors import FirecellError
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
        listener = address.listen()
    except OSError as error:
        raise FirecellError(
            "not_ready", f"Cannot listen on {address}: {error}. Choose another --listen."
        ) from None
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


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `_run` has them, since it must first stop accepting.


@asynccontextmanager
async def _open_host(
    home: Home, ray_address: str | None, policies: Policies, auditor: Auditor
) -> AsyncIterator[Host]:
    if ray_address is not None:
        from sandbox_core.cluster.coordinator.host import open_cluster_host

        async with open_cluster_host(home, ray_address, policies, auditor) as cluster:
            yield cluster
    else:
        await SocketHost(home).call(LOCAL_TENANT, GetStatus())
        yield SocketHost(home)


@asynccontextmanager
async def _open_front(home: Home, settings: Settings) -> AsyncIterator[Front]:
    policies = Policies(home)
    auditor = Auditor(AuditLog(home.audit), policies.audit_mib_per_day)
    async with (
        _open_host(home, settings.cluster, policies, auditor) as host,
        open_accounts(home) as accounts,
        httpx2.AsyncClient() as http,
    ):
        allowances = Allowances(policies)
        issuer = Issuer(settings.oauth, http) if settings.oauth else None
        admission = Admission(settings, Authenticator(accounts, issuer), allowances)
        transfers = Transfers(settings.url)
        yield Front(settings, host, accounts, admission, allowances, transfers, auditor, Metrics())
        await auditor.finish()


async def _run(home: Home, settings: Settings, listener: socket.socket, address: Address) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with _open_front(home, settings) as front, anyio.create_task_group() as tasks:
            tasks.start_soon(front.auditor.run)
            gate = make_app(front, tasks)
            server = _make_server(gate)
            async with anyio.create_task_group() as serving:
                serving.start_soon(server.serve, [])
                async with anyio.create_task_group() as accepting:
                    accepting.start_soon(
                        Connections(server, settings.tls).accept_all, listener, tasks
                    )
                    fields = {"url": settings.url, "listen": str(address)}
                    logger.info("Listening", extra={"fields": fields})
                    await anext(signals)
                    accepting.cancel_scope.cancel()
                listener.close()
                server.should_exit = True
                tasks.start_soon(_give_up_later, gate)
            tasks.cancel_scope.cancel()
    logger.info("Stopped")


async def _give_up_later(gate: Gate) -> None:
    await anyio.sleep(GRACE_S)
    gate.give_up()


def _make_server(gate: Gate) -> uvicorn.Server:
    config = uvicorn.Config(
        gate,
        interface="asgi3",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=HEAD_TIMEOUT_S,
        timeout_graceful_shutdown=2 * GRACE_S,
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
    )
    config.load()
    return _Server(config)
