"""The presets that an operator defines, each in a table `[presets.NAME]`.

They only name places. None has a login or may lead to a private address, and no redirect is
followed from one.
"""

import re
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator

from policies.names import NAME_RULE, is_name
from policies.network.hosts import MAIL_PORTS, BadHostError, parse_pattern
from policies.network.presets import PRESET_NAMES, Source
from policies.network.tables import Table, mistake, request_path, requiring

_URL = re.compile(r"(https?)://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_FORM = "Write one such as https://files.example.com/releases/"


def _sources(url: str) -> tuple[Source, ...]:
    if (parts := _URL.fullmatch(url.strip())) is None:
        raise mistake("is not an http:// or https:// URL", _FORM)
    if "*" in url:
        raise mistake("cannot have a wildcard", "Name one host. All under its path is included")
    try:
        server = parse_pattern(parts[2])
    except BadHostError as error:
        raise mistake(error.cause, error.remedy) from None
    if server.port in MAIL_PORTS:
        raise mistake("names a port for mail", _FORM)
    tls, path = parts[1].lower() == "https", request_path(parts[3] or "/")
    port = server.port or (443 if tls else 80)
    under = Source(server.host, port, tls, f"{path.removesuffix('/')}/")
    if path.endswith("/"):
        return (under,)
    # It may be a file. As a prefix, /team would also open /team-of-strangers.
    return Source(server.host, port, tls, path, only_paths={unquote(path)}), under


def _url(text: str) -> str:
    _sources(text)
    return text.strip()


class OwnPreset(Table):
    urls: Annotated[
        tuple[Annotated[str, AfterValidator(_url)], ...], requiring(bool, "is empty", _FORM)
    ]

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(source for url in self.urls for source in _sources(url))


_Name = Annotated[
    str,
    requiring(is_name, "is not a preset's name", f"Use {NAME_RULE}, with no @"),
    requiring(lambda name: f"@{name}" not in PRESET_NAMES, "is built in", "Choose another name"),
]
OwnPresets = dict[_Name, OwnPreset]
