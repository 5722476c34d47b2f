"""The preset @apt: the base image's own apt sources. Everything here blocks."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sandbox_core.images import base
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings.local import read_text
from sandbox_core.network.host_settings.settings import PresetSettings, narrowest_first
from sandbox_core.network.host_settings.urls import (
    SettingError,
    Url,
    basic,
    is_loopback,
    parse_mirror,
)

HOST_APT_DIRECTORY = Path("/etc/apt")

_ONE_LINE = re.compile(r"^[ \t]*deb(?:-src)?[ \t]+(?:\[[^]\n]*\][ \t]*)?([^\s#]+)", re.MULTILINE)
_FALSE = ("0", "disable", "false", "no", "off", "without")
_REMEDY = "Set `debian_mirror` in config.toml and run `firecell setup`."


def read_apt(cache: Cache, mirror: str | None) -> PresetSettings:
    try:
        entry = cache.find(base.entry(mirror))
    except OSError:
        entry = None
    if entry is None:
        return PresetSettings(problems=("The base image is not built yet. Run `firecell setup`.",))
    uris = _ONE_LINE.findall(read_text(entry / base.APT_SOURCES[".list"]))
    uris += _deb822_uris(read_text(entry / base.APT_SOURCES[".sources"]))
    logins = list(_logins())
    sources, problems = [], []
    if not uris:
        problems.append(f"The base image has no apt sources. {_REMEDY}")
    for uri in uris:
        try:
            url = parse_mirror(uri)
        except SettingError as error:
            problems.append(f"An apt source of the base image {error}. {_REMEDY}")
            continue
        if is_loopback(url.host):
            problems.append(
                f"The base image's apt sources name {url.authority}, which in a guest is the "
                f"guest itself. Change it there to {url.guest_authority}."
            )
        login = next((value for machine, value in logins if _matches(machine, url)), None)
        sources.append(replace(url, authorization=url.authorization or login).source(url.directory))
    return PresetSettings(narrowest_first(sources), tuple(problems))


def _deb822_uris(text: str) -> Iterator[str]:
    text = re.sub(r"^#.*\n?", "", text, flags=re.MULTILINE)
    for stanza in re.split(r"\n\s*\n", text):
        lines = re.sub(r"\n[ \t]", " ", stanza).splitlines()
        parts = (line.partition(":") for line in lines)
        fields = {name.strip().lower(): value.strip() for name, _, value in parts}
        if fields.get("enabled", "").lower() not in _FALSE:
            yield from fields.get("uris", "").split()


def _logins() -> Iterator[tuple[str, str]]:
    """Each `machine` of apt_auth.conf(5), in order, with its authorization."""
    paths = [
        HOST_APT_DIRECTORY / "auth.conf",
        *sorted(HOST_APT_DIRECTORY.glob("auth.conf.d/*.conf")),
    ]
    for path in paths:
        words = iter(re.sub(r"^[ \t]*#.*", "", read_text(path), flags=re.MULTILINE).split())
        entries: list[dict[str, str]] = []
        for word in words:
            if word == "machine":
                entries.append({"login": "", "password": ""})
            if entries and word in ("machine", "login", "password"):
                entries[-1][word] = next(words, "")
        for entry in entries:
            if entry["login"] or entry["password"]:
                yield entry["machine"], basic(entry["login"].encode(), entry["password"].encode())


def _matches(machine: str, url: Url) -> bool:
    scheme, _, rest = machine.rpartition("://")
    authority, _, path = rest.partition("/")
    return (
        # As in apt, a password goes out in the clear only if its entry says http://.
        (scheme or "https") == ("https" if url.tls else "http")
        and authority.lower() in (url.host, f"{url.host}:{url.port}")
        and url.directory.startswith(f"/{path}")
    )
