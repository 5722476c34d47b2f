"""The preset @pip: the indexes that the host's pip uses."""

import ast
import re
import sys
from contextlib import suppress

import tomlkit
from anyio import to_thread

from sandbox_core.network.host_settings import managers
from sandbox_core.network.host_settings.managers import PresetSettings, Variables, query, user_path
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_mirror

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
_REMEDY = managers.remedy("pip_index")


async def read_pip(configured: str | None, environment: Variables) -> PresetSettings:
    if configured is None:
        options = await _ask_pip({**environment, **_PLAIN_OUTPUT})
    else:
        options = {"index-url": configured, "cert": environment.get("PIP_CERT", "")}
    if options.get("no-index", "").lower() in _TRUE:
        raise SettingError(f"This host's pip has `no-index` set. Unset it {_REMEDY}")
    found = PresetSettings()
    texts = [("index-url", options["index-url"])]
    texts += [("extra-index-url", text) for text in options.get("extra-index-url", "").split()]
    if len(texts) > MAX_INDEXES:
        found.problems.append(f"pip has over {MAX_INDEXES} indexes. Remove some {_REMEDY}")
    for name, text in texts[:MAX_INDEXES]:
        try:
            index = parse_mirror(text)
            index = await found.with_netrc_login(index, environment, index.host, "default")
        except SettingError as error:
            found.problems.append(
                f"pip's `{name}` {error}. Correct it {_REMEDY}"
                if configured is None
                else f"`pip_index` in config.toml {error}. Correct it."
            )
            continue
        if index not in found.indexes:
            found.indexes.append(index)
            found.sources.append(index.source(index.parent))
    if found.indexes:
        found.guest_files = _guest_files(found.indexes)
    if cert := options.get("cert"):
        found.ca_path = str(user_path(cert, environment))
    return found


async def _ask_pip(environment: Variables) -> dict[str, str]:
    commands = [[sys.executable, "-P", "-m", "pip"]]
    for name in ("pip3", "pip"):  # Our own environment has no pip if uv or pipx made it.
        if program := await to_thread.run_sync(managers.find_on_path, name, environment):
            commands.append([program])
    for pip in commands:
        if (listing := await query([*pip, "config", "list"], environment)) is None:
            continue
        options = {}
        for section in _SECTIONS:
            for name, literal in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE):
                with suppress(SyntaxError, ValueError):
                    if value := str(ast.literal_eval(literal)).strip():
                        options[name] = value
        if "index-url" in options:
            return options
        usage = await query([*pip, "install", "--help"], environment)
        if built_in := _BUILT_IN_INDEX.search(usage or ""):
            return options | {"index-url": built_in[1]}
    raise SettingError(f"This host has no pip, or `pip config list` fails. Fix it {_REMEDY}")


def _guest_files(indexes: list[Url]) -> dict[str, str]:
    main, *extra = (index.in_guest for index in indexes)
    # pip ignores an http index that is not named here. For https it would turn checks off.
    plain = dict.fromkeys(index.guest_authority for index in indexes if not index.tls)
    values = {"index-url": [main], "extra-index-url": extra, "trusted-host": list(plain)}
    # With its usual five retries, pip would take half a minute to accept a refusal.
    lines = ["[global]\ndisable-pip-version-check = true\nretries = 2\n"]
    lines += [f"{name} = {' '.join(words)}\n" for name, words in values.items() if words]
    # uv asks its default index last, which is also where it puts pip's `index-url`.
    tables = [*({"url": url} for url in extra), {"url": main, "default": True}]
    return {"pip.conf": "".join(lines), "uv.toml": tomlkit.dumps({"index": tables})}
