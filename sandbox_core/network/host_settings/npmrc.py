"""npm's settings files, for what `npm config` will not print.

It refuses to show a login, and leaves out any registry whose URL holds a password or a token.
"""

import base64
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandbox_core.network.host_settings.local import read_text, user_path
from sandbox_core.network.host_settings.urls import SettingError, Url, basic

VARIABLE_PREFIX = "npm_config_"

_REFERENCE = re.compile(r"(?<!\\)\$\{([^${}?]+)(\?)?\}")
_HEADER_VALUE = re.compile(r"[ -~]+")


def variables_used(environment: Mapping[str, str]) -> set[str]:
    """Blocks."""
    texts = map(read_text, _files(environment, {}))
    return {reference[1] for text in texts for reference in _REFERENCE.finditer(text)}


def read(environment: Mapping[str, str], listed: Mapping[str, str]) -> dict[str, str]:
    """Blocks. `listed` is what npm printed, if it was run, and says where its files are."""

    def value_of(reference: re.Match[str]) -> str:
        return environment.get(reference[1], "" if reference[2] else reference[0])

    entries = [entry for path in _files(environment, listed) for entry in _entries(read_text(path))]
    return {
        _REFERENCE.sub(value_of, key): _REFERENCE.sub(value_of, value)
        for key, value in (*entries, *_from_variables(environment).items())
    }


def authorization(registry: Url, settings: Mapping[str, str]) -> str | None:
    """From the entry for the longest leading part of the registry's address."""
    prefix = f"//{registry.authority}{registry.directory}"
    while prefix != "//":
        if value := _authorization_at(prefix, settings):
            if _REFERENCE.search(value):
                raise SettingError("has a token from a variable that is not set")
            if not _HEADER_VALUE.fullmatch(value):
                raise SettingError("has a token that is not one line of ASCII")
            return value
        prefix = prefix[:-1] if prefix.endswith("/") else prefix[: prefix.rindex("/") + 1]
    return None


def _authorization_at(prefix: str, settings: Mapping[str, str]) -> str | None:
    token, pair, user, password = (
        settings.get(f"{prefix}:{key}", "").strip()
        for key in ("_authToken", "_auth", "username", "_password")
    )
    if token:
        return f"Bearer {token}"
    if pair:
        return f"Basic {pair}"
    if not (user and password):
        return None
    if _REFERENCE.search(user + password):
        raise SettingError("has a password from a variable that is not set")
    try:
        # Node does without the padding.
        return basic(user.encode(), base64.b64decode(password + "=="))
    except ValueError:
        raise SettingError("has a _password that is not in base64") from None


def _files(environment: Mapping[str, str], listed: Mapping[str, str]) -> list[Path]:
    """A later one overrides an earlier."""
    places = {"userconfig": "~/.npmrc", **_from_variables(environment), **listed}
    keys = ("globalconfig", "userconfig")
    return [user_path(places[key], environment) for key in keys if key in places]


def _from_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        key if key.startswith("//") else key.lower(): value
        for name, value in environment.items()
        if value and name.lower().startswith(VARIABLE_PREFIX)
        for key in [name[len(VARIABLE_PREFIX) :]]
    }


def _entries(text: str) -> Iterator[tuple[str, str]]:
    for line in map(str.strip, text.splitlines()):
        # What is in a section is not a setting.
        if line.startswith("["):
            return
        key, equals, value = line.partition("=")
        if equals and not line.startswith((";", "#")):
            yield _unquote(key.strip()), _unquote(value.strip())


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    uncommented = re.split(r"(?<!\\)[;#]", text, maxsplit=1)[0]
    return re.sub(r"\\([;#\\])", r"\1", uncommented).strip()
