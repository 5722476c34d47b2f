"""The links on an index's pages, and what each may add to its preset.

A page is in HTML (PEP 503) or JSON (PEP 691). It may have been cut short, or be something else
altogether, such as a login form.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from policies.network.addresses import address_class, is_internal
from policies.network.presets import HOST_LOOPBACK, Source
from sandbox_core.network.host_settings.urls import Url, address_of, is_loopback

_FILE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip", ".egg")
_PROJECT = r"[A-Za-z0-9][A-Za-z0-9._-]{0,200}"
_METADATA_NAMES = ("instance-data", "metadata", "metadata.goog", "metadata.google.internal")


class IndexPage(HTMLParser):
    def __init__(self, address: str, text: str) -> None:
        """Blocks."""
        super().__init__()
        self._base = ""
        self._links: list[str] = []
        if text.lstrip().startswith("{"):
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                self._links = [str(file["url"]) for file in json.loads(text)["files"]]
            # The whole list of projects runs to many megabytes, and only its start has been read.
            names = re.findall(r'"name"\s*:\s*"([^"]*)"', text)
        else:
            # How the parser reports a declaration that it does not know, or too long a number.
            with suppress(AssertionError, ValueError):
                self.feed(text)
            names = [link.rstrip("/").rpartition("/")[2] for link in self._links]
        self.first_project = next((name for name in names if re.fullmatch(_PROJECT, name)), None)
        self.files: list[str] = []
        for link in self._links:
            with suppress(ValueError):
                if urlsplit(link).path.endswith(_FILE_SUFFIXES):
                    self.files.append(urljoin(urljoin(address, self._base), link))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        href = (dict(attrs).get("href") or "").strip()
        if tag == "base":
            self._base = self._base or href
        elif tag == "a" and href:
            self._links.append(href)


def source_for_link(index: Url, link: Url) -> Source | None:
    """None if the link may be neither added nor followed."""
    if link.origin != index.origin:
        # A guest must not be able to have the token sent where the index does not send it.
        tokens = tuple(token for token in index.path_tokens if token in link.path)
        source = replace(link.source("/"), authorization=None, is_linked=True, path_tokens=tokens)
        return None if is_off_limits(link.host) else source
    segments = unquote(link.path).split("/")
    # With these, a path is not under the prefix that it seems to be.
    if ".." in segments or "." in segments:
        return None
    if link.path.startswith(index.parent):
        return index.source(index.parent)
    # Down to the first directory in which it leaves the index's path, and no wider.
    shared = index.parent
    while not link.path.startswith(shared):
        shared = shared[:-1].rpartition("/")[0] + "/"
    turn, slash, _ = link.path.removeprefix(shared).partition("/")
    return index.source(f"{shared}{turn}{slash}") if turn else None


def is_off_limits(host: str) -> bool:
    if address := address_of(host):
        # Machines have no IPv6.
        return address.version == 6 or not (
            is_internal(address) or address_class(address) == "public"
        )
    return is_loopback(host) or host in (HOST_LOOPBACK, *_METADATA_NAMES)
