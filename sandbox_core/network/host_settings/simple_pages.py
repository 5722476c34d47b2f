"""The pages of a Python package index, in HTML (PEP 503) or JSON (PEP 691).

A page may have been cut short, or be something else altogether, such as a login form.
"""

import json
import re
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

_FILE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip", ".egg")
_PROJECT = r"[A-Za-z0-9][A-Za-z0-9._-]{0,200}"


def file_links(page: str, address: str) -> list[str]:
    if _is_json(page):
        base, links = "", _json_links(page)
    else:
        anchors = _Anchors(page)
        base, links = anchors.base, anchors.links
    files = []
    for link in links:
        with suppress(ValueError):
            if urlsplit(link).path.endswith(_FILE_SUFFIXES):
                files.append(urljoin(urljoin(address, base), link))
    return files


def first_project(page: str) -> str | None:
    if _is_json(page):
        # The whole list runs to many megabytes, and only its start has been read.
        named = re.search(rf'"name"\s*:\s*"({_PROJECT})"', page)
        return named[1] if named else None
    names = (link.rstrip("/").rpartition("/")[2] for link in _Anchors(page).links)
    return next((name for name in names if re.fullmatch(_PROJECT, name)), None)


def _is_json(page: str) -> bool:
    return page.lstrip().startswith("{")


def _json_links(page: str) -> list[str]:
    try:
        return [file["url"] for file in json.loads(page)["files"] if isinstance(file["url"], str)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


class _Anchors(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.base = ""
        self.links: list[str] = []
        # How the parser reports a declaration that it does not know, or too long a number.
        with suppress(AssertionError, ValueError):
            self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        href = (dict(attrs).get("href") or "").strip()
        if tag == "base":
            self.base = self.base or href
        elif tag == "a" and href:
            self.links.append(href)
