"""Gathering the host's settings, with no use of the network.

Any client may start the daemon, and a desktop client passes on almost no variables. So `firecell
setup`, which a person runs in their own shell, records those that matter for the daemon to use.
"""

import json
import os
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace

import anyio
from anyio import to_thread

from policies.network.presets import GITHUB, MIRROR_PRESETS
from sandbox_core.config import Config
from sandbox_core.guest.agent.protocol import VARIABLE_MARK
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings import apt, cargo, go, hubs, maven, npm, pip
from sandbox_core.network.host_settings.managers import PresetSettings, narrowest_first, read_text
from sandbox_core.network.host_settings.node_defaults import node_defaults
from sandbox_core.network.host_settings.settings import HostSettings, Proxies, UpstreamProxy
from sandbox_core.network.host_settings.urls import SettingError, parse_url
from sandbox_core.system.files import replace_whole

_RECORD = "environment.json"
_CA_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_PROXY_NAMES = ("all_proxy", "http_proxy", "https_proxy", "no_proxy")
_PREFIXES = ("PIP_", "XDG_CONFIG_", cargo.REGISTRY_VARIABLES)
# These keep their files on hosts that no setting names.
_REDIRECTING = ("@cargo", "@docker", "@go", "@huggingface", "@maven")


def record_environment(home: Home) -> None:
    """Blocks. The record holds tokens, so only its owner can read it."""
    replace_whole(home.path / _RECORD, json.dumps(_current(), indent=2, sort_keys=True).encode())


def _current() -> dict[str, str]:
    names = {"HOME", "NETRC", "PATH", "SSL_CERT_DIR", *_CA_FILES, *npm.variables_used(os.environ)}
    names |= {*cargo.VARIABLES, *go.VARIABLES, *hubs.VARIABLES, *maven.variables_used(os.environ)}
    return {
        name: value
        for name, value in dict(os.environ).items()
        if name in names or name.startswith(_PREFIXES) or name.lower() in _PROXY_NAMES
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


async def read_host_settings(
    home: Home, cache: Cache, config: Config, names: Collection[str] = MIRROR_PRESETS
) -> HostSettings:
    """For those presets. Bad settings are never raised, but described in `problems`."""
    try:
        environment = await to_thread.run_sync(_load_environment, home)
    except SettingError as error:
        # Without the record, guessing would send guests past the host's mirror and its proxy.
        return HostSettings(
            presets={"@github": GITHUB, **dict.fromkeys(names, ())},
            problems=dict.fromkeys((*names, "proxy"), str(error)),
            proxies=Proxies.unknown(str(error)),
        )

    async def read_npm() -> PresetSettings:
        defaults = await node_defaults(cache, config.debian_mirror)
        return await npm.read_npm(config.npm_registry, environment, defaults)

    readers: dict[str, Callable[[], Awaitable[PresetSettings]]] = {
        "@apt": lambda: apt.read_apt(cache, config.debian_mirror),
        "@cargo": lambda: cargo.read_cargo(config.cargo_index, environment),
        "@docker": lambda: hubs.read_docker(config.docker_registry, environment),
        "@go": lambda: go.read_go(config.go_proxy, environment),
        "@huggingface": lambda: hubs.read_huggingface(config.huggingface_endpoint, environment),
        "@maven": lambda: maven.read_maven(config.maven_repository, environment),
        "@npm": read_npm,
        "@pip": lambda: pip.read_pip(config.pip_index, environment),
    }
    found = {preset: PresetSettings() for preset in names}

    async def read(preset: str) -> None:
        try:
            each = found[preset] = await readers[preset]()
        except SettingError as error:
            found[preset].problems.append(str(error))
        except OSError as error:  # As when there is no room for a tool's temporary files.
            found[preset].problems.append(f"Its settings cannot be read: {error.strerror}.")
        else:
            if preset in _REDIRECTING:
                each.sources = [replace(source, redirects_join=preset) for source in each.sources]

    async with anyio.create_task_group() as tasks:
        for preset in names:
            tasks.start_soon(read, preset)

    guest_files: dict[str, str] = {}
    for each in found.values():
        guest_files |= each.guest_files
        guest_files |= {VARIABLE_MARK + name: text for name, text in each.guest_variables.items()}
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
        guest_files=guest_files,
        proxies=proxies,
        ca_paths=tuple(filter(None, ca_paths)),
        indexed={preset: each for preset, each in found.items() if each.indexes},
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
