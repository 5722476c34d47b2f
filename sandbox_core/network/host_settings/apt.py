"""The preset @apt: the base image's own apt sources, as apt itself reads them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from anyio import to_thread

from sandbox_core.images import base
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings.managers import PresetSettings, query, read_text
from sandbox_core.network.host_settings.urls import SettingError, Url, basic, parse_mirror
from sandbox_core.system.programs import find_program

HOST_APT_DIRECTORY = Path("/etc/apt")

# So that apt reads none of this host's own sources or packages, and writes no cache.
_ISOLATED = (
    *("Dir::Etc::SourceList=/dev/null", "Dir::State::status=/dev/null"),
    *("Dir::Cache::pkgcache=", "Dir::Cache::srcpkgcache="),
)
_REMEDY = "Set `debian_mirror` in config.toml and run `firecell setup`."


async def read_apt(cache: Cache, mirror: str | None) -> PresetSettings:
    try:
        entry = await to_thread.run_sync(cache.find, base.entry(mirror))
    except OSError:
        entry = None
    if entry is None:
        raise SettingError("The base image is not built yet. Run `firecell setup`.")
    apt = await to_thread.run_sync(find_program, "apt-get")
    if apt is None:
        raise SettingError("This host has no apt-get. Run `firecell setup`.")
    options = (*_ISOLATED, f"Dir::Etc::SourceParts={entry}", f"Dir::State::Lists={entry}")
    command = [str(apt), "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    listing = await query([*command, *(f"--option={each}" for each in options)], {})
    if not listing:
        raise SettingError(f"The base image has no sources that apt can read. {_REMEDY}")
    found, logins = PresetSettings(), await to_thread.run_sync(list, _logins())
    # apt prints a space where the one-line form of a source has %20.
    for uri in dict.fromkeys(listing.replace(" ", "%20").splitlines()):
        try:
            url = parse_mirror(uri)
        except SettingError as error:
            found.problems.append(f"An apt source of the base image {error}. {_REMEDY}")
            continue
        if url.guest_host != url.host:
            found.problems.append(
                f"The base image's apt sources name {url.authority}, which in a guest is the "
                f"guest itself. Change it there to {url.guest_authority}."
            )
        login = next((value for machine, value in logins if _matches(machine, url)), None)
        url = replace(url, authorization=url.authorization or login)
        found.sources.append(url.source(url.directory))
    return found


def _logins() -> Iterator[tuple[str, str]]:
    """Blocks. Each `machine` of apt_auth.conf(5), in order, with its authorization.

    No command of apt prints these, and Python's netrc would drop a password's backslashes.
    """
    parts = sorted(HOST_APT_DIRECTORY.glob("auth.conf.d/*.conf"))
    for path in (HOST_APT_DIRECTORY / "auth.conf", *parts):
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
