"""The places that a preset's servers have sent one machine to, which it may then read. No I/O.

Registries keep their files on other hosts, often ones that they share with strangers, and no
setting names those. So a redirect opens only its own path, and only to the machine that got it.
The service that a container registry names for its tokens is opened in the same way.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import unquote, urljoin, urlsplit

from policies.network.access import Access
from policies.network.presets import Presets, Source
from policies.network.route import DeniedError, RequestSummary
from sandbox_core.network.host_settings.links import is_off_limits
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_url
from sandbox_core.network.injection.registries import REALM
from sandbox_core.network.messages import UpstreamResponse

MAX_SERVERS = 32
MAX_PATHS_PER_SERVER = 256
MAX_PATH_CHARS = 1024

_REDIRECTS = (301, 302, 303, 307, 308)


class Redirects:
    """The oldest is forgotten first."""

    def __init__(self, access: Callable[[], Access], on_new_server: Callable[[], None]) -> None:
        self._access = access
        self._on_new_server = on_new_server
        # By preset and server. Each source holds its paths, so open connections see a new one.
        self._paths: dict[tuple[str, Source], dict[str, None]] = {}
        # Replaced whenever a server is added.
        self.sources: Presets = {}

    async def learn(
        self, source: Source, summary: RequestSummary, response: UpstreamResponse
    ) -> UpstreamResponse:
        """`response` answers a request that `source` admitted."""
        if source.redirects_join and (link := _link_in(response, summary)):
            with suppress(SettingError, ValueError):
                asked = Url(source.host, source.port, source.tls, summary.path).on_host
                address = urlsplit(urljoin(asked, link))
                url = parse_url(f"{address.scheme}://{address.netloc}")
                if (place := _place(source, summary, url)) and self._is_needed(place):
                    self._add(source.redirects_join, place, unquote(address.path) or "/")
        return response

    def _is_needed(self, place: Source) -> bool:
        """Not for a host whose TLS is passed through, which a source would put an end to."""
        with suppress(DeniedError):
            return not self._access().route(place.host, place.port).passes_tls_through
        return True

    def _add(self, preset: str, place: Source, path: str) -> None:
        if len(path) > MAX_PATH_CHARS:
            return
        is_new = (preset, place) not in self._paths
        paths = self._paths.setdefault((preset, place), {})
        paths.pop(path, None)
        paths[path] = None
        if len(paths) > MAX_PATHS_PER_SERVER:
            del paths[next(iter(paths))]
        if is_new:
            self._paths = dict(list(self._paths.items())[-MAX_SERVERS:])
            sources: dict[str, tuple[Source, ...]] = {}
            for (name, each), known in self._paths.items():
                source = replace(each, only_paths=known, redirects_join=name)
                sources[name] = (*sources.get(name, ()), source)
            self.sources = sources
            self._on_new_server()


def _link_in(response: UpstreamResponse, summary: RequestSummary) -> str | None:
    if response.status in _REDIRECTS:
        return response.header(b"location").decode("latin-1")
    is_challenge = response.status == HTTPStatus.UNAUTHORIZED and summary.path.startswith("/v2/")
    realm = REALM.match(response.header(b"www-authenticate")) if is_challenge else None
    return realm[1].decode("ascii") if realm else None


def _place(source: Source, summary: RequestSummary, url: Url) -> Source | None:
    """With no login, and with no prefix, so that any other source of that path comes first."""
    if url.origin == (source.host, source.port, source.tls):
        return replace(source, path_prefix="", authorization=None, path_tokens=())
    # If the request named the host, the server may be one that sends a client wherever it asks.
    was_asked_for = url.host in unquote(f"{summary.path}?{summary.query}").lower()
    if was_asked_for or is_off_limits(url.host) or (source.tls and not url.tls):
        return None
    return Source(
        url.host, url.port, url.tls, "", source.is_mirror, is_linked=True, sent_by=source.host
    )
