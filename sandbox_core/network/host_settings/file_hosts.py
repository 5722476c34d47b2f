"""Asking each pip index where it keeps its files, which no setting says."""

import ssl
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import anyio
import httpx2
from anyio import to_thread

from policies.network.presets import Source
from sandbox_core.network.host_settings import simple_pages
from sandbox_core.network.host_settings.links import source_for_link
from sandbox_core.network.host_settings.settings import HostSettings, as_text, narrowest_first
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_url
from sandbox_core.network.uplink import Uplink

LOOKUP_S = 10
MAX_REDIRECTS = 4
MAX_SOURCES_PER_INDEX = 8
MAX_PAGE_BYTES = 4 * 1024 * 1024
MAX_ROOT_PAGE_BYTES = 64 * 1024

_COMMON_PROJECTS = ("pip", "setuptools")
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    # HTML first, since it can still be read when it is cut short.
    "Accept": "text/html, application/vnd.pypi.simple.v1+html, "
    "application/vnd.pypi.simple.v1+json;q=0.5",
    # The body is never decompressed, so that its limit is a limit on memory.
    "Accept-Encoding": "identity",
    "User-Agent": "firecell",
}
_OFF_LIMITS = "it leads to an address that guests may not reach"


async def with_file_hosts(settings: HostSettings, uplink: Uplink | None = None) -> HostSettings:
    """Add to @pip the places that its indexes send downloads to. Failures go to `problems`."""
    if not settings.pip.indexes:
        return settings
    trust = await to_thread.run_sync(settings.trust)
    lookups = [
        _Lookup(settings, trust, uplink or Uplink(), index) for index in settings.pip.indexes
    ]
    async with anyio.create_task_group() as tasks:
        for lookup in lookups:
            tasks.start_soon(lookup.run)
    failures = [lookup.problem for lookup in lookups if lookup.problem]
    # An outage takes away nothing that an earlier call found.
    known = settings.presets["@pip"] if failures else settings.pip.sources
    found = (source for lookup in lookups for source in lookup.sources)
    problems = {name: text for name, text in settings.problems.items() if name != "@pip"}
    if text := as_text([*settings.pip.problems, *failures]):
        problems["@pip"] = text
    presets = {**settings.presets, "@pip": narrowest_first([*known, *found])}
    return replace(settings, presets=presets, problems=problems)


class _LookupError(Exception):
    """The message never quotes the server, whose links may hold tokens."""


class _Page(NamedTuple):
    status: int
    location: str | None
    text: str


@dataclass
class _Lookup:
    settings: HostSettings
    trust: ssl.SSLContext
    uplink: Uplink
    index: Url
    sources: list[Source] = field(default_factory=list)
    problem: str | None = None

    async def run(self) -> None:
        try:
            with anyio.fail_after(LOOKUP_S):
                await self._look()
            return
        except _LookupError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it took over {LOOKUP_S} s"
        except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            cause = _describe(error)
        self.problem = (
            f"Could not learn where the index at {self.index.authority} keeps its files, so "
            f"downloads may be refused: {cause}. Check that pip works on the host, then run "
            "`firecell setup`."
        )

    async def _look(self) -> None:
        links, hops = await self._find_files()
        linked = await to_thread.run_sync(self._one_link_each, links, abandon_on_cancel=True)
        if not linked:
            raise _LookupError(_OFF_LIMITS)
        self._add([*hops, *linked])
        hops = []
        # Its status does not matter: a link that was signed for GET is refused for HEAD.
        try:
            await self._follow("HEAD", next(iter(linked.values())), 0, hops)
        finally:
            self._add(hops)

    def _one_link_each(self, links: list[str]) -> dict[Source, str]:
        """Blocks. The last on the page come first, since they are usually the newest."""
        linked: dict[Source, str] = {}
        for link in reversed(links):
            if len(linked) <= MAX_SOURCES_PER_INDEX and (source := self._source(link)):
                linked.setdefault(source, link)
        return linked

    async def _find_files(self) -> tuple[list[str], list[Source]]:
        """The file links of some project, and the places that its page was fetched through."""
        root = replace(self.index, path=self.index.directory).on_host
        statuses = set()

        async def files_of(project: str) -> tuple[list[str], list[Source]]:
            hops: list[Source] = []
            address, page = await self._follow("GET", f"{root}{project}/", MAX_PAGE_BYTES, hops)
            statuses.add(page.status)
            links = await to_thread.run_sync(
                simple_pages.file_links, page.text, address, abandon_on_cancel=True
            )
            return links, hops

        for common in _COMMON_PROJECTS:
            if (found := await files_of(common))[0]:
                return found
        _, listing = await self._follow("GET", root, MAX_ROOT_PAGE_BYTES, [])
        first = await to_thread.run_sync(simple_pages.first_project, listing.text)
        if first and (found := await files_of(first))[0]:
            return found
        if errors := statuses - {200, 404}:
            raise _LookupError(f"it answered with status {min(errors)}")
        raise _LookupError("no project with files was found on it")

    def _source(self, link: str) -> Source | None:
        try:
            return source_for_link(self.index, parse_url(link.replace(" ", "%20")))
        except SettingError:
            return None

    def _add(self, sources: list[Source]) -> None:
        distinct = list(dict.fromkeys([*self.sources, *sources]))
        self.sources = distinct[:MAX_SOURCES_PER_INDEX]
        if len(distinct) > MAX_SOURCES_PER_INDEX:
            self.problem = (
                f"The index at {self.index.authority} keeps its files in over "
                f"{MAX_SOURCES_PER_INDEX} places. Allow the others by name in the policy."
            )

    async def _follow(
        self, method: str, address: str, max_bytes: int, hops: list[Source]
    ) -> tuple[str, _Page]:
        for _ in range(1 + MAX_REDIRECTS):
            if (source := self._source(address)) is None:
                raise _LookupError(_OFF_LIMITS)
            hops.append(source)
            page = await self._request(method, address, source, max_bytes)
            if page.status not in _REDIRECTS or not page.location:
                return address, page
            address = urljoin(address, page.location)
        raise _LookupError(f"it redirects over {MAX_REDIRECTS} times")

    async def _request(self, method: str, address: str, source: Source, max_bytes: int) -> _Page:
        # Built again from its parts, so that the host that was checked is the one dialled.
        url, query = parse_url(address.replace(" ", "%20")), urlsplit(address).query
        headers = _HEADERS | (
            {"Authorization": source.authorization} if source.authorization else {}
        )
        request = httpx2.Request(method, url.on_host + (query and f"?{query}"), headers=headers)
        proxy = self._proxy(url)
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
        text = body.decode(errors="replace")
        return _Page(response.status_code, response.headers.get("Location"), text)

    async def _checked_address(self, source: Source) -> str:
        found = await to_thread.run_sync(self.uplink.resolve, source.host, abandon_on_cancel=True)
        for address in sorted(found, key=lambda address: address.version):
            if self.uplink.obstacle(address, source) is None:
                return str(address)
        raise _LookupError(_OFF_LIMITS if found else "the name of a file host does not resolve")

    def _proxy(self, url: Url) -> httpx2.Proxy | None:
        try:
            proxy = self.settings.proxy_for(url.host, url.port, plain_http=not url.tls)
        except OSError:
            raise _LookupError("the host's proxy is of a kind that firecell cannot use") from None
        return None if proxy is None else proxy.for_httpx()


def _describe(error: BaseException | None) -> str:
    if isinstance(error, httpx2.ProxyError):
        return "the host's proxy refused the connection"
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return "its certificate is not trusted (SSL_CERT_FILE can name its CA)"
        error = error.__cause__ or error.__context__
    return "the connection failed"
