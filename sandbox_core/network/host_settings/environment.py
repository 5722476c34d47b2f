"""The environment variables that bear on registries, proxies and CAs. Everything here blocks.

Any client may start the daemon, and a desktop client passes on almost nothing. So `firecell
setup`, which a person runs in their own shell, records these for the daemon to use instead.
"""

import json
import os
from pathlib import Path

from sandbox_core.home import Home
from sandbox_core.network.host_settings import npmrc
from sandbox_core.network.host_settings.local import read_text
from sandbox_core.network.host_settings.trust import CA_VARIABLES
from sandbox_core.network.host_settings.urls import SettingError
from sandbox_core.system.files import replace_whole

_NAMES = ("HOME", "NETRC", "PATH", *CA_VARIABLES)
_PREFIXES = ("PIP_", "XDG_CONFIG_")
_PROXY_NAMES = ("all_proxy", "http_proxy", "https_proxy", "no_proxy")


def record_environment(home: Home) -> None:
    """Blocks. The record holds tokens, so only its owner can read it."""
    replace_whole(_record(home), json.dumps(_current(), indent=2, sort_keys=True).encode())


def load_environment(home: Home) -> dict[str, str]:
    """Raises SettingError if there is a record and it is damaged."""
    if not os.path.lexists(_record(home)):
        return _current()
    try:
        recorded = json.loads(read_text(_record(home)))
    except ValueError:
        recorded = None
    if not isinstance(recorded, dict) or not all(map(_is_variable, recorded, recorded.values())):
        raise SettingError(f"{_record(home)} is damaged. Run `firecell setup` to write it again.")
    return recorded


def _record(home: Home) -> Path:
    return home.path / "environment.json"


def _is_variable(name: str, value: object) -> bool:
    return isinstance(value, str) and "=" not in name and "\0" not in name + value


def _current() -> dict[str, str]:
    environment = dict(os.environ)
    in_npmrc = npmrc.variables_used(environment)
    return {
        name: value
        for name, value in environment.items()
        if name in _NAMES
        or name in in_npmrc
        or name.startswith(_PREFIXES)
        or name.lower() in _PROXY_NAMES
        or name.lower().startswith(npmrc.VARIABLE_PREFIX)
    }
