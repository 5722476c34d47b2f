"""The preset @npm: the registries that the host's npm uses."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from anyio import to_thread

from sandbox_core.network.host_settings import npmrc
from sandbox_core.network.host_settings.local import find_on_path, query, user_path
from sandbox_core.network.host_settings.settings import PresetSettings, narrowest_first
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_mirror

_REGISTRY_KEY = re.compile(r"(@[\w.~-]+:)?registry", re.ASCII)
_NO_SIDE_EFFECTS = {"npm_config_update_notifier": "false", "npm_config_logs_max": "0"}
# An audit is a POST, which a read-only preset refuses.
_GUEST_SETTINGS = (
    *("audit=false", "fund=false", "update-notifier=false"),
    # With its usual pauses, npm would take over a minute to accept a refusal.
    *("fetch-retry-mintimeout=250", "fetch-retry-maxtimeout=1000"),
)
_REMEDY = "and run `firecell setup`, or set `npm_registry` in config.toml."


async def read_npm(configured: str | None, environment: Mapping[str, str]) -> PresetSettings:
    listed: dict[str, str] = {}
    if configured is None:
        npm = await to_thread.run_sync(find_on_path, "npm", environment)
        if npm is None:
            return PresetSettings(
                problems=(f"This host has no npm to follow. Install it {_REMEDY}",)
            )
        listed = await _list_settings(npm, environment)
        if not listed:
            return PresetSettings(
                problems=(f"`npm config list` fails on this host. Fix it {_REMEDY}",)
            )
    # npm leaves a registry out of its list if there is a password in the URL.
    settings = await to_thread.run_sync(npmrc.read, environment, listed) | listed
    registries, problems = _registries(configured, settings)
    lines = [
        f"{key}={replace(url, path=url.directory).in_guest}" for key, url in registries.items()
    ]
    cafile = settings.get("cafile")
    return PresetSettings(
        sources=narrowest_first(url.source(url.directory) for url in registries.values()),
        problems=tuple(problems),
        guest_files={"npmrc": "\n".join([*lines, *_GUEST_SETTINGS, ""])} if lines else {},
        ca_paths=(str(user_path(cafile, environment)),) if cafile else (),
    )


async def _list_settings(npm: str, environment: Mapping[str, str]) -> dict[str, str]:
    output = await query([npm, "config", "list", "--json"], {**environment, **_NO_SIDE_EFFECTS})
    try:
        listed = json.loads(output or "")
    except ValueError:
        return {}
    if not isinstance(listed, dict):
        return {}
    # Where npm has starred out what it takes for a token, its files have the real text.
    return {
        key: text for key, text in listed.items() if isinstance(text, str) and "***" not in text
    }


def _registries(
    configured: str | None, settings: Mapping[str, str]
) -> tuple[dict[str, Url], list[str]]:
    texts = {"registry": configured or ""}
    if configured is None:
        texts |= {key: text for key, text in settings.items() if _REGISTRY_KEY.fullmatch(key)}
    registries, problems = {}, []
    for key, text in texts.items():
        try:
            url = parse_mirror(text)
            authorization = npmrc.authorization(url, settings) or url.authorization
            registries[key] = replace(url, authorization=authorization)
        except SettingError as error:
            problems.append(
                f"`npm_registry` in config.toml {error}. Correct it and run `firecell setup`."
                if configured
                else f"npm's `{key}` {error}. Correct it {_REMEDY}"
            )
    return registries, problems
