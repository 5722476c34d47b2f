"""Gathering the host's settings, with no use of the network.

Any client may start the daemon, and a desktop client passes on almost no variables. So `firecell
setup`, which a person runs in their own shell, records those that matter for the daemon to use.
"""

import json
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio import to_thread

from policies.network.presets import GITHUB, MIRROR_PRESETS
from sandbox_core.config import Config
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings import apt, npm, pip
from sandbox_core.network.host_settings.managers import PresetSettings, narrowest_first, read_text
from sandbox_core.network.host_settings.settings import HostSettings, Proxies, UpstreamProxy
from sandbox_core.network.host_settings.urls import SettingError, parse_url
from sandbox_core.system.files import replace_whole

_RECORD = "environment.json"
_CA_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_PROXY_NAMES = ("all_proxy", "http_proxy", "https_proxy", "no_proxy")


def record_environment(home: Home) -> None:
    """Blocks. The record holds tokens, so only its owner can read it."""
    replace_whole(home.path / _RECORD, json.dumps(_current(), indent=2, sort_keys=True).encode())


def _current() -> dict[str, str]:
    names = {"HOME", "NETRC", "PATH", "SSL_CERT_DIR", *_CA_FILES, *npm.variables_used(os.environ)}
    return {
        name: value
        for name, value in dict(os.environ).items()
        if name in names or name.startswith(("PIP_", "XDG_CONFIG_")) or name.lower() in _PROXY_NAMES
    }


def _load_environment(home: Home) -> dict[str, str]:
    if not os.path.lexists(record := home.path / _RECORD):
        return _current()
    with suppress(ValueError):
        recorded = json.loads(read_text(record))
        if isinstance(recorded, dict) and all(
            isinstance(value, str) and "=" not in name and "\0" not in name + value
            for name, value in recorded.items()
        ):
            return recorded
    raise SettingError(f"{record} is damaged. Run `firecell setup` to write it again.")


async def read_host_settings(home: Home, cache: Cache, config: Config) -> HostSettings:
    """Bad settings are never raised: they are described in the result's `problems`."""
    try:
        environment = await to_thread.run_sync(_load_environment, home)
    except SettingError as error:
        # Without the record, guessing would send guests past the host's mirror and its proxy.
        return HostSettings(
            presets={"@github": GITHUB, **dict.fromkeys(MIRROR_PRESETS, ())},
            problems=dict.fromkeys((*MIRROR_PRESETS, "proxy"), str(error)),
            proxies=Proxies.unknown(str(error)),
        )
    found = {preset: PresetSettings() for preset in MIRROR_PRESETS}

    async def read(preset: str, reader: Callable[[], Awaitable[PresetSettings]]) -> None:
        try:
            found[preset] = await reader()
        except SettingError as error:
            found[preset].problems.append(str(error))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read, "@apt", lambda: apt.read_apt(cache, config.debian_mirror))
        tasks.start_soon(read, "@npm", lambda: npm.read_npm(config.npm_registry, environment))
        tasks.start_soon(read, "@pip", lambda: pip.read_pip(config.pip_index, environment))

    proxies = _read_proxies(config, environment)
    presets = {preset: narrowest_first(each.sources) for preset, each in found.items()}
    problems = {preset: each.problems for preset, each in found.items()}
    both = proxies.for_the_rest, proxies.for_plain_http
    problems["proxy"] = [proxy for proxy in both if isinstance(proxy, str)]
    ca_paths = [*map(environment.get, _CA_FILES), *environment.get("SSL_CERT_DIR", "").split(":")]
    ca_paths += [each.ca_path for each in found.values()]
    return HostSettings(
        presets={"@github": GITHUB, **presets},
        problems={name: " ".join(dict.fromkeys(each)) for name, each in problems.items() if each},
        guest_files=found["@npm"].guest_files | found["@pip"].guest_files,
        proxies=proxies,
        ca_paths=tuple(filter(None, ca_paths)),
        pip=found["@pip"],
    )


def _read_proxies(config: Config, environment: dict[str, str]) -> Proxies:
    def first(*names: str) -> tuple[str, str]:
        # Lower case wins, as in curl and Python.
        spellings = (spelling for name in names for spelling in (name, name.upper()))
        values = ((name, environment.get(name, "").strip()) for name in spellings)
        return next(((name, value) for name, value in values if value), ("", ""))

    no_proxy = first("no_proxy")[1] if config.no_proxy is None else config.no_proxy
    exemptions = tuple(no_proxy.lower().replace(",", " ").split())
    if config.upstream_proxy is not None:
        proxy = _parse_proxy("upstream_proxy", config.upstream_proxy)
        return Proxies(proxy, proxy, exemptions)
    plain, rest = first("http_proxy"), first("https_proxy", "all_proxy")
    return Proxies(_parse_proxy(*plain), _parse_proxy(*rest), exemptions)


def _parse_proxy(name: str, value: str) -> UpstreamProxy | str | None:
    if not value:
        return None
    with suppress(SettingError):
        url = parse_url(value if "://" in value else f"http://{value}")
        # An @ after the host is a password with a bare slash, whose user would pass for the host.
        if not url.tls and not re.search(r"[/?#].*@", value.split("://", 1)[-1]):
            return UpstreamProxy(url.host, url.port, url.authorization)
    return (
        f"The host's {name} is not of the form http://[user:password@]host:port, the only kind "
        'of proxy that firecell can use. Set `upstream_proxy` in config.toml to one, or to "" '
        "to connect directly."
    )
