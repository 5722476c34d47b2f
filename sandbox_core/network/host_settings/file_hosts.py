"""Asking each index of pip or Cargo where it keeps its files, which no setting says."""

import json
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import ClassVar
from urllib.parse import urljoin, urlsplit

import anyio
import httpx2
from anyio import to_thread

from policies.network.path_tokens import hide
from policies.network.presets import Source
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.credentials.issuer import is_untrusted
from sandbox_core.network.host_settings.links import IndexPage, source_for_link
from sandbox_core.network.host_settings.managers import narrowest_first
from sandbox_core.network.host_settings.settings import HostSettings
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_url
from sandbox_core.network.uplink import Uplink

LOOKUP_S = 10
MAX_REDIRECTS = 4
MAX_SOURCES_PER_INDEX = 8
MAX_PAGE_BYTES = 4 * 1024 * 1024
MAX_ROOT_PAGE_BYTES = 64 * 1024
MAX_CARGO_CONFIG_BYTES = 64 * 1024

_HEADERS = {
    # HTML first, since it can still be read when it is cut short.
    "Accept": "text/html, application/vnd.pypi.simple.v1+html, "
    "application/vnd.pypi.simple.v1+json;q=0.5",
    # The body is never decompressed, so that its limit is a limit on memory.
    "Accept-Encoding": "identity",
    "User-Agent": "firecell",
}
_UNTRUSTED = "its certificate is not trusted (SSL_CERT_FILE can name its CA)"
_OFF_LIMITS = "it leads to an address that guests may not reach"


async def with_file_hosts(settings: HostSettings, uplink: Uplink | None = None) -> HostSettings:
    """Add to presets the places that their indexes keep files in. Failures go to `problems`."""
    if not settings.indexed:
        return settings
    trust, uplink = await to_thread.run_sync(settings.trust), uplink or Uplink()
    lookups = {
        preset: [_LOOKUPS[preset](settings, trust, uplink, index) for index in read.indexes]
        for preset, read in settings.indexed.items()
    }
    await all_of(*(lookup.run for each in lookups.values() for lookup in each))
    presets, problems = dict(settings.presets), dict(settings.problems)
    for preset, read in settings.indexed.items():
        failures = [lookup.problem for lookup in lookups[preset] if lookup.problem]
        # An outage takes away nothing that an earlier call found.
        known = presets[preset] if failures else read.sources
        found = (s for each in lookups[preset] for s in list(each.places)[:MAX_SOURCES_PER_INDEX])
        presets[preset] = narrowest_first([*known, *found])
        problems[preset] = " ".join(dict.fromkeys([*read.problems, *failures]))
    return replace(settings, presets=presets, problems={k: v for k, v in problems.items() if v})


class _LookupError(Exception):
    """The message never quotes the server, whose links may hold tokens."""


@dataclass
class _Lookup(ABC):
    tool: ClassVar[str]

    settings: HostSettings
    trust: ssl.SSLContext
    uplink: Uplink
    index: Url
    # For each, a link that leads there.
    places: dict[Source, str] = field(default_factory=dict)
    problem: str | None = None

    async def run(self) -> None:
        try:
            with anyio.fail_after(LOOKUP_S):
                await self._look()
            if len(self.places) > MAX_SOURCES_PER_INDEX:
                self.problem = (
                    f"The index at {self.index.authority} keeps its files in over "
                    f"{MAX_SOURCES_PER_INDEX} places. Allow the others by name in the policy."
                )
            return
        except _LookupError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it took over {LOOKUP_S} s"
        except httpx2.ProxyError:
            cause = "the host's proxy refused the connection"
        except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            cause = _UNTRUSTED if is_untrusted(error) else "the connection failed"
        self.problem = (
            f"Could not learn where the index at {self.index.authority} keeps its files, so "
            f"downloads may be refused: {cause}. Check that {self.tool} works on the host, then "
            "run `firecell setup`."
        )

    @abstractmethod
    async def _look(self) -> None:
        """Fill in `places`."""

    def _source(self, link: str) -> Source | None:
        try:
            return source_for_link(self.index, parse_url(link.replace(" ", "%20")))
        except SettingError:
            return None

    async def _follow(
        self, method: str, address: str, max_bytes: int, hops: dict[Source, str]
    ) -> tuple[int, str, str]:
        """The status, the address and the text at the end of any redirects."""
        for _ in range(1 + MAX_REDIRECTS):
            if (source := self._source(address)) is None:
                raise _LookupError(_OFF_LIMITS)
            hops[source] = address
            response, text = await self._request(method, address, source, max_bytes)
            if not response.has_redirect_location:
                return response.status_code, address, text
            address = urljoin(address, response.headers["Location"])
        raise _LookupError(f"it redirects over {MAX_REDIRECTS} times")

    async def _request(
        self, method: str, address: str, source: Source, max_bytes: int
    ) -> tuple[httpx2.Response, str]:
        # Built again from its parts, so that the host that was checked is the one dialled.
        url, query = parse_url(address.replace(" ", "%20")), urlsplit(address).query
        request = httpx2.Request(method, url.on_host + (query and f"?{query}"), headers=_HEADERS)
        if source.authorization:
            request.headers["Authorization"] = source.authorization
        try:
            upstream = self.settings.proxy_for(url.host, url.port, plain_http=not url.tls)
        except OSError:
            raise _LookupError("the host's proxy is of a kind that firecell cannot use") from None
        proxy = None if upstream is None else upstream.for_httpx()
        if source.is_linked and proxy is None:
            request.extensions["sni_hostname"] = url.host
            request.url = request.url.copy_with(host=await self._checked_address(source))
        # Not a client, which would keep cookies and log each signed link.
        transport = httpx2.AsyncHTTPTransport(self.trust, trust_env=False, proxy=proxy)
        body = bytearray()
        async with transport, aclosing(await transport.handle_async_request(request)) as response:
            if response.status_code == 200:
                async with aclosing(response.aiter_raw()) as chunks:
                    async for chunk in chunks:
                        body += chunk[: max_bytes - len(body)]
                        if len(body) == max_bytes:
                            break
        return response, body.decode(errors="replace")

    async def _checked_address(self, source: Source) -> str:
        found = await to_thread.run_sync(self.uplink.resolve, source.host, abandon_on_cancel=True)
        for address in sorted(found, key=lambda address: address.version):
            if self.uplink.obstacle(address, source) is None:
                return str(address)
        raise _LookupError(_OFF_LIMITS if found else "the name of a file host does not resolve")


class _PipLookup(_Lookup):
    tool = "pip"

    async def _look(self) -> None:
        links, hops = await self._find_files()
        linked = await to_thread.run_sync(self._one_link_each, links, abandon_on_cancel=True)
        if not linked:
            raise _LookupError(_OFF_LIMITS)
        self.places = hops | linked
        # Its status does not matter: a link that was signed for GET is refused for HEAD.
        await self._follow("HEAD", next(iter(linked.values())), 0, self.places)

    def _one_link_each(self, links: list[str]) -> dict[Source, str]:
        """Blocks. The last on the page come first, since they are usually the newest."""
        linked: dict[Source, str] = {}
        for link in reversed(links):
            if len(linked) <= MAX_SOURCES_PER_INDEX and (source := self._source(link)):
                linked.setdefault(source, link)
        return linked

    async def _find_files(self) -> tuple[list[str], dict[Source, str]]:
        """The file links of some project, and the places that its page was fetched through."""
        root = replace(self.index, path=self.index.directory).on_host
        statuses = set()
        for common in ("pip", "setuptools", None):
            if project := common or await self._first_project(root):
                hops: dict[Source, str] = {}
                status, page = await self._page(f"{root}{project}/", MAX_PAGE_BYTES, hops)
                if page.files:
                    return page.files, hops
                statuses.add(status)
        if errors := statuses - {200, 404}:
            raise _LookupError(f"it answered with status {min(errors)}")
        raise _LookupError("no project with files was found on it")

    async def _first_project(self, root: str) -> str | None:
        _, listing = await self._page(root, MAX_ROOT_PAGE_BYTES, {})
        return listing.first_project

    async def _page(
        self, address: str, max_bytes: int, hops: dict[Source, str]
    ) -> tuple[int, IndexPage]:
        status, address, text = await self._follow("GET", address, max_bytes, hops)
        return status, await to_thread.run_sync(IndexPage, address, text, abandon_on_cancel=True)


class _CargoLookup(_Lookup):
    """https://doc.rust-lang.org/cargo/reference/registry-index.html#index-configuration"""

    tool = "cargo"

    async def _look(self) -> None:
        address = replace(self.index, path=f"{self.index.directory}config.json").on_host
        status, _, text = await self._follow("GET", address, MAX_CARGO_CONFIG_BYTES, {})
        if status != HTTPStatus.OK:
            raise _LookupError(f"it answered with status {status}")
        try:
            # Cargo fills in the markers, or else adds the crate's name as a further segment.
            fixed, marker, _ = json.loads(text)["dl"].partition("{")
            files = parse_url(fixed)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, SettingError):
            raise _LookupError("its config.json names no URL for downloads") from None
        prefix = files.path.rpartition("/")[0] + "/" if marker else files.directory
        if (source := source_for_link(self.index, replace(files, path=f"{prefix}any"))) is None:
            raise _LookupError(_OFF_LIMITS)
        narrowed = hide(prefix, source.path_tokens)
        self.places[replace(source, path_prefix=narrowed, redirects_join="@cargo")] = fixed


_LOOKUPS: dict[str, Callable[[HostSettings, ssl.SSLContext, Uplink, Url], _Lookup]] = {
    "@cargo": _CargoLookup,
    "@pip": _PipLookup,
}
