"""Gathering the host's settings, with no use of the network."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from anyio import to_thread

from policies.network.presets import GITHUB, MIRROR_PRESETS
from sandbox_core.config import Config
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings.apt import read_apt
from sandbox_core.network.host_settings.environment import load_environment
from sandbox_core.network.host_settings.npm import read_npm
from sandbox_core.network.host_settings.pip import read_pip
from sandbox_core.network.host_settings.settings import HostSettings, PresetSettings, as_text
from sandbox_core.network.host_settings.trust import ca_paths
from sandbox_core.network.host_settings.upstream import Proxies, read_proxies
from sandbox_core.network.host_settings.urls import SettingError


async def read_host_settings(home: Home, cache: Cache, config: Config) -> HostSettings:
    """Bad settings are never raised: they are described in the result's `problems`."""
    try:
        environment = await to_thread.run_sync(load_environment, home)
    except SettingError as error:
        # Without the record, guessing would send guests past the host's mirror and its proxy.
        return HostSettings(
            presets={"@github": GITHUB, **dict.fromkeys(MIRROR_PRESETS, ())},
            problems=dict.fromkeys((*MIRROR_PRESETS, "proxy"), str(error)),
            proxies=Proxies.unknown(str(error)),
        )
    readers: dict[str, Callable[[], Awaitable[PresetSettings]]] = {
        "@apt": partial(read_apt, cache, config.debian_mirror),
        "@npm": partial(read_npm, config.npm_registry, environment),
        "@pip": partial(read_pip, config.pip_index, environment),
    }
    found = dict.fromkeys(readers, PresetSettings())

    async def read(preset: str) -> None:
        found[preset] = await readers[preset]()

    async with anyio.create_task_group() as tasks:
        for preset in readers:
            tasks.start_soon(read, preset)

    proxies = read_proxies(config, environment)
    problems = {preset: each.problems for preset, each in found.items()}
    problems["proxy"] = proxies.problems
    return HostSettings(
        presets={"@github": GITHUB, **{preset: each.sources for preset, each in found.items()}},
        problems={name: as_text(texts) for name, texts in problems.items() if texts},
        guest_files={
            name: text for each in found.values() for name, text in each.guest_files.items()
        },
        proxies=proxies,
        ca_paths=(
            *ca_paths(environment),
            *(path for each in found.values() for path in each.ca_paths),
        ),
        pip=found["@pip"],
    )
