"""The preset @pip: the indexes that the host's pip uses."""

import ast
import netrc
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import tomlkit
from anyio import to_thread

from sandbox_core.network.host_settings.local import find_on_path, query, user_path
from sandbox_core.network.host_settings.settings import PresetSettings, narrowest_first
from sandbox_core.network.host_settings.urls import SettingError, Url, basic, parse_mirror

MAX_INDEXES = 16

# A later one overrides an earlier, whichever file each is in.
_SECTIONS = ("global", "install", ":env:")
_TRUE = ("1", "on", "t", "true", "y", "yes")
_BUILT_IN_INDEX = re.compile(r"--index-url <url>[^(]*\(default:?\s+(https?://[^\s)]+)\)")
_PLAIN_OUTPUT = {
    # The user's settings apply to `pip config` too: these would silence it, or narrow it to one
    # file, and a log would get the passwords.
    **{f"PIP_{name}": "0" for name in ("QUIET", "VERBOSE", "USER", "SITE", "GLOBAL", "ISOLATED")},
    "PIP_LOG": "/dev/null",
    # So that the help does not break a URL across lines.
    "COLUMNS": "1000",
}
_REMEDY = "and run `firecell setup`, or set `pip_index` in config.toml."


async def read_pip(configured: str | None, environment: Mapping[str, str]) -> PresetSettings:
    if configured is not None:
        options = {"index-url": configured, "cert": environment.get("PIP_CERT", "")}
    elif (asked := await _ask_pip(environment)) is not None:
        options = asked
    else:
        return PresetSettings(
            problems=(f"This host has no pip, or `pip config list` fails. Fix it {_REMEDY}",)
        )
    if options.get("no-index", "").lower() in _TRUE:
        return PresetSettings(problems=(f"This host's pip has `no-index` set. Unset it {_REMEDY}",))
    return await to_thread.run_sync(_preset_settings, options, environment, configured is not None)


def index_prefix(index: Url) -> str:
    """Files are usually beside the index, and the rest of the server must not get its token."""
    return index.path.rstrip("/").rpartition("/")[0] + "/"


async def _ask_pip(environment: Mapping[str, str]) -> dict[str, str] | None:
    environment = {**environment, **_PLAIN_OUTPUT}
    for pip in await to_thread.run_sync(_commands, environment):
        if (listing := await query([*pip, "config", "list"], environment)) is None:
            continue
        options = _effective_options(listing)
        if "index-url" not in options:
            usage = await query([*pip, "install", "--help"], environment)
            if not (built_in := _BUILT_IN_INDEX.search(usage or "")):
                continue
            options["index-url"] = built_in[1]
        return options
    return None


def _commands(environment: Mapping[str, str]) -> list[list[str]]:
    """Blocks. Our own environment has no pip if uv or pipx made it."""
    on_path = (find_on_path(name, environment) for name in ("pip3", "pip"))
    return [[sys.executable, "-P", "-m", "pip"], *([pip] for pip in on_path if pip)]


def _effective_options(listing: str) -> dict[str, str]:
    options = {}
    for section in _SECTIONS:
        for name, literal in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE):
            with suppress(SyntaxError, ValueError):
                if value := str(ast.literal_eval(literal)).strip():
                    options[name] = value
    return options


def _preset_settings(
    options: Mapping[str, str], environment: Mapping[str, str], is_configured: bool
) -> PresetSettings:
    """Blocks."""
    texts = [("index-url", options["index-url"])]
    texts += [("extra-index-url", text) for text in options.get("extra-index-url", "").split()]
    indexes, problems = [], []
    if len(texts) > MAX_INDEXES:
        problems.append(f"pip has over {MAX_INDEXES} indexes. Remove some {_REMEDY}")
    for name, text in texts[:MAX_INDEXES]:
        try:
            indexes.append(parse_mirror(text))
        except SettingError as error:
            problems.append(
                f"`pip_index` in config.toml {error}. Correct it."
                if is_configured
                else f"pip's `{name}` {error}. Correct it {_REMEDY}"
            )
    try:
        indexes = _with_logins(indexes, environment)
    except (netrc.NetrcParseError, OSError, ValueError):
        problems.append("The netrc file cannot be read, so its passwords are unused. Correct it.")
    indexes = list(dict.fromkeys(indexes))
    cert = options.get("cert")
    return PresetSettings(
        sources=narrowest_first(index.source(index_prefix(index)) for index in indexes),
        problems=tuple(problems),
        guest_files={"pip.conf": _pip_conf(indexes), "uv.toml": _uv_toml(indexes)}
        if indexes
        else {},
        ca_paths=(str(user_path(cert, environment)),) if cert else (),
        indexes=tuple(indexes),
    )


def _with_logins(indexes: list[Url], environment: Mapping[str, str]) -> list[Url]:
    path = user_path(environment.get("NETRC") or "~/.netrc", environment)
    if all(index.authorization for index in indexes) or not path.is_file():
        return indexes
    logins = netrc.netrc(str(path))

    def with_login(index: Url) -> Url:
        if index.authorization or not (login := logins.authenticators(index.host)):
            return index
        user, account, password = login
        authorization = basic((user or account or "").encode(), (password or "").encode())
        return replace(index, authorization=authorization)

    return [with_login(index) for index in indexes]


def _pip_conf(indexes: Sequence[Url]) -> str:
    main, *extra = (index.in_guest for index in indexes)
    # pip ignores an http index that is not named here. For https it would turn checks off.
    plain = dict.fromkeys(index.guest_authority for index in indexes if not index.tls)
    values = {"index-url": [main], "extra-index-url": extra, "trusted-host": list(plain)}
    lines = (f"{name} = {' '.join(words)}\n" for name, words in values.items() if words)
    # With its usual five retries, pip would take half a minute to accept a refusal.
    return "".join(["[global]\ndisable-pip-version-check = true\nretries = 2\n", *lines])


def _uv_toml(indexes: Sequence[Url]) -> str:
    """uv asks its default index last, which is also where it puts pip's `index-url`."""
    main, *extra = (index.in_guest for index in indexes)
    tables = [*({"url": url} for url in extra), {"url": main, "default": True}]
    return tomlkit.dumps({"index": tables})
