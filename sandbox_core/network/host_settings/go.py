"""The preset @go: the module proxies and the checksum database that the host's go uses."""

import json
import re
from contextlib import suppress

from sandbox_core.network.host_settings import managers
from sandbox_core.network.host_settings.managers import PresetSettings, Variables
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_mirror

_SETTINGS = ("GOPROXY", "GOSUMDB", "GONOPROXY", "GONOSUMDB")
VARIABLES = (*_SETTINGS, "GOENV", "GOPRIVATE", "GOROOT")

_KEY = "go_proxy"
_REMEDY = managers.remedy(_KEY)
# Each with the separator that follows it, which says on what errors go tries the next.
_PROXY_ENTRY = re.compile(r"([^,|\s][^,|]*)([,|]?)")


async def read_go(configured: str | None, environment: Variables) -> PresetSettings:
    try:
        settings = await _ask_go(environment)
    except SettingError:
        if configured is None:
            raise
        settings = {}
    found, proxies = PresetSettings(), ""
    for text, separator in _PROXY_ENTRY.findall(configured or settings["GOPROXY"]):
        if text.strip() in ("direct", "off"):
            proxies += text.strip()
            break
        try:
            url = _parse(text)
        except SettingError as error:
            if configured:
                raise managers.bad_config(_KEY, error) from None
            found.problems.append(f"An entry of go's GOPROXY {error}. Correct it {_REMEDY}")
        else:
            if url.tls:  # go sends no login from netrc in the clear, and never the default one.
                url = await found.with_netrc_login(url, environment, url.authority)
            proxies += found.add(url) + separator
    if not found.sources:
        raise SettingError(
            " ".join(found.problems) or f"go's GOPROXY names no proxy. Add one {_REMEDY}"
        )
    settings["GOPROXY"] = proxies.rstrip(",|")
    try:
        settings["GOSUMDB"] = _add_checksum_database(found, settings.get("GOSUMDB", ""))
    except SettingError as error:
        settings["GOSUMDB"] = ""
        found.problems.append(f"go's GOSUMDB {error}. Correct it and run `firecell setup`.")
    found.guest_variables = settings
    return found


async def _ask_go(environment: Variables) -> dict[str, str]:
    go = await managers.require_tool("go", _KEY, environment)
    # Or else it might first download another release of itself.
    as_it_is = {**environment, "GOTOOLCHAIN": "local"}
    printed = await managers.query([go, "env", "-json", *_SETTINGS], as_it_is)
    with suppress(ValueError, LookupError, TypeError):
        settings = json.loads(printed or "")
        return {name: str(settings[name]) for name in _SETTINGS}
    raise SettingError(f"`go env` fails on this host. Fix it {_REMEDY}")


def _add_checksum_database(found: PresetSettings, setting: str) -> str:
    """Returns the setting for a guest, with no login in it."""
    match setting.split():
        case [] | ["off"]:
            return setting
        case [name, url] if "@" not in name:
            return f"{name} {found.add(_parse(url))}"
        case [name] if "@" not in name:
            found.add(_parse(name.partition("+")[0]))
            return setting
    raise SettingError("is not of the form NAME[+KEY] [URL]")


def _parse(text: str) -> Url:
    return parse_mirror(text if ":/" in text or text.startswith("/") else f"https://{text}")
