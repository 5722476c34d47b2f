"""The preset @npm: the registries that the host's npm uses.

npm is asked, and its files are read too: it refuses to show a login, and leaves out any registry
whose URL holds a password or a token.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from anyio import to_thread

from sandbox_core.network.host_settings import managers
from sandbox_core.network.host_settings.managers import PresetSettings, Variables, user_path
from sandbox_core.network.host_settings.node_defaults import NodeDefaults
from sandbox_core.network.host_settings.urls import SettingError, Url, basic, parse_mirror

_PREFIX = "npm_config_"
_REGISTRY_KEY = re.compile(r"(@[\w.~-]+:)?registry", re.ASCII)
_REFERENCE = re.compile(r"(?<!\\)\$\{([^${}?]+)(\?)?\}")
_NO_SIDE_EFFECTS = {"npm_config_update_notifier": "false", "npm_config_logs_max": "0"}
_GUEST_SETTINGS = (
    # These would lengthen the output of every install. `npm audit` still works.
    *("audit=false", "fund=false", "update-notifier=false"),
    # With its usual pauses, npm would take over a minute to accept a refusal.
    *("fetch-retry-mintimeout=250", "fetch-retry-maxtimeout=1000"),
)
_REMEDY = managers.remedy("npm_registry")


async def read_npm(
    configured: str | None, environment: Variables, defaults: NodeDefaults | None
) -> PresetSettings:
    listed = await _ask_npm(environment) if configured is None else {}
    settings = await to_thread.run_sync(_read_files, environment, listed) | listed
    if not (configured or listed or "registry" in settings):
        if defaults is None:
            raise SettingError(
                f"This host has no npm, and no base image yet. Install npm {_REMEDY}"
            )
        settings["registry"] = defaults.npm
    registries = {"registry": configured or ""}
    if configured is None:
        registries |= {key: text for key, text in settings.items() if _REGISTRY_KEY.fullmatch(key)}
    found, lines = PresetSettings(), []
    for key, text in registries.items():
        try:
            url = _with_login(parse_mirror(text), settings)
        except SettingError as error:
            found.problems.append(
                f"`npm_registry` in config.toml {error}. Correct it and run `firecell setup`."
                if configured
                else f"npm's `{key}` {error}. Correct it {_REMEDY}"
            )
        else:
            lines.append(f"{key}={found.add(url)}/")
    # Yarn's lock files name a registry of its own. That would be a way round a company's mirror.
    if defaults and registries["registry"].rstrip("/") == defaults.npm:
        found.add(parse_mirror(defaults.yarn))
    found.sources = [replace(source, api="npm") for source in found.sources]
    if lines:
        found.guest_files["npmrc"] = "\n".join([*lines, *_GUEST_SETTINGS, ""])
    if cafile := settings.get("cafile"):
        found.ca_path = str(user_path(cafile, environment))
    return found


def variables_used(environment: Variables) -> list[str]:
    """Blocks. npm's own, and those that its files refer to."""
    own = [name for name in environment if name.lower().startswith(_PREFIX)]
    return own + [name for text in _texts(environment, {}) for name, _ in _REFERENCE.findall(text)]


async def _ask_npm(environment: Variables) -> dict[str, str]:
    npm = await to_thread.run_sync(managers.find_on_path, "npm", environment)
    if npm is None:
        return {}
    quiet = {**environment, **_NO_SIDE_EFFECTS}
    try:
        listed = json.loads(await managers.query([npm, "config", "list", "--json"], quiet) or "")
    except ValueError:
        listed = None
    if not listed or not isinstance(listed, dict):
        raise SettingError(f"`npm config list` fails on this host. Fix it {_REMEDY}")
    # Where npm has starred out what it takes for a token, its files have the real text.
    return {key: text for key, text in listed.items() if type(text) is str and "***" not in text}


def _with_login(registry: Url, settings: Mapping[str, str]) -> Url:
    """From the entry for the longest leading part of the registry's address."""
    prefix = f"//{registry.authority}{registry.directory}"
    while prefix != "//":
        if value := _authorization_at(prefix, settings):
            if _REFERENCE.search(value):
                raise SettingError("has a token from a variable that is not set")
            if not re.fullmatch(r"[ -~]+", value):
                raise SettingError("has a token that is not one line of ASCII")
            return replace(registry, authorization=value)
        prefix = prefix[:-1] if prefix.endswith("/") else prefix[: prefix.rindex("/") + 1]
    return registry


def _authorization_at(prefix: str, settings: Mapping[str, str]) -> str | None:
    keys = ("_authToken", "_auth", "username", "_password")
    token, pair, user, password = (settings.get(f"{prefix}:{key}", "").strip() for key in keys)
    if token or pair:
        return f"Bearer {token}" if token else f"Basic {pair}"
    if not (user and password):
        return None
    if _REFERENCE.search(user + password):
        raise SettingError("has a password from a variable that is not set")
    try:
        # Node does without the padding.
        return basic(user.encode(), base64.b64decode(password + "=="))
    except ValueError:
        raise SettingError("has a _password that is not in base64") from None


def _read_files(environment: Variables, listed: Mapping[str, str]) -> dict[str, str]:
    """Blocks. `listed` is what npm printed, if it was run, and says where its files are."""

    def expand(text: str) -> str:
        return _REFERENCE.sub(lambda m: environment.get(m[1], "" if m[2] else m[0]), text)

    entries = [entry for text in _texts(environment, listed) for entry in _entries(text)]
    return {expand(key): expand(value) for key, value in (*entries, *_own_variables(environment))}


def _texts(environment: Variables, listed: Mapping[str, str]) -> list[str]:
    """Blocks. Of npm's files, a later one overrides an earlier."""
    places = {"userconfig": "~/.npmrc", **dict(_own_variables(environment)), **listed}
    paths = [places[key] for key in ("globalconfig", "userconfig") if key in places]
    return [managers.read_text(user_path(path, environment)) for path in paths]


def _own_variables(environment: Variables) -> Iterator[tuple[str, str]]:
    for name, value in environment.items():
        if value and name.lower().startswith(_PREFIX):
            key = name[len(_PREFIX) :]
            yield key if key.startswith("//") else key.lower(), value


def _entries(text: str) -> Iterator[tuple[str, str]]:
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):  # What is in a section is not a setting.
            return
        key, equals, value = line.partition("=")
        if equals and not line.startswith((";", "#")):
            yield _unquote(key.strip()), _unquote(value.strip())


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    uncommented = re.split(r"(?<!\\)[;#]", text, maxsplit=1)[0]
    return re.sub(r"\\([;#\\])", r"\1", uncommented).strip()
