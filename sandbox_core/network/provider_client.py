"""The HTTP client that providers are given."""

import ssl

import httpx2

from sandbox_core.credentials.provider import ProviderError
from sandbox_core.network.host_settings import HostSettings


class _ByHostSettings(httpx2.AsyncBaseTransport):
    def __init__(self, settings: HostSettings, trust: ssl.SSLContext) -> None:
        self._settings = settings
        self._trust = trust
        self._used: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        plain_http = request.url.scheme == "http"
        port = request.url.port or (80 if plain_http else 443)
        try:
            chosen = self._settings.proxy_for(request.url.host, port, plain_http=plain_http)
        except OSError:
            raise ProviderError("This host's proxy is unusable. Run `firecell doctor`.") from None
        proxy = None if chosen is None else chosen.for_httpx()
        self._used.append(httpx2.AsyncHTTPTransport(self._trust, trust_env=False, proxy=proxy))
        return await self._used[-1].handle_async_request(request)

    async def aclose(self) -> None:
        while self._used:
            await self._used.pop().aclose()


def new_client(settings: HostSettings, trust: ssl.SSLContext) -> httpx2.AsyncClient:
    """The caller closes it, and sets the deadline."""
    return httpx2.AsyncClient(
        transport=_ByHostSettings(settings, trust),
        trust_env=False,
        timeout=None,
        headers={"User-Agent": "firecell"},
    )
