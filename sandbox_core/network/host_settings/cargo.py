"""The preset @cargo: the sparse indexes that the host's Cargo uses.

Cargo is asked for its settings. It shows neither its variables nor its file of tokens among them,
so those are read here.
"""

import json
import re
import tomllib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
import tomlkit
from anyio import to_thread
from pydantic import BaseModel, Field, ValidationError

from policies.network.presets import LOGIN_PLACEHOLDER
from sandbox_core.network.host_settings import managers
from sandbox_core.network.host_settings.managers import PresetSettings, Variables, user_path
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_mirror

VARIABLES = ("CARGO_HOME", "CARGO_HTTP_CAINFO", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN")
REGISTRY_VARIABLES = "CARGO_REGISTRIES_"

_KEY = "cargo_index"
_REMEDY = managers.remedy(_KEY)
_SPARSE = "sparse+"
# Cargo's name for the source of a dependency that names no registry, and ours for what replaces it.
_DEFAULT, _REPLACEMENT = "crates-io", "firecell-mirror"
_NEEDS_THE_DEFAULT = """\
workspace = {}
package = { name = "firecell", version = "0.0.0" }
lib = { path = "none.rs" }
dependencies = { any = "1" }
"""


class _Registry(BaseModel):
    index: str | None = None
    token: str | None = None


class _Source(BaseModel):
    registry: str | None = None
    replace_with: str | None = Field(None, alias="replace-with")


class _Http(BaseModel):
    cainfo: str | None = None


class _Settings(BaseModel):
    registries: dict[str, _Registry] = {}
    source: dict[str, _Source] = {}
    http: _Http = _Http()


async def read_cargo(configured: str | None, environment: Variables) -> PresetSettings:
    if configured:
        try:
            index = parse_mirror(configured.removeprefix(_SPARSE))
        except SettingError as error:
            raise managers.bad_config(_KEY, error) from None
        return _following({_REPLACEMENT: index}, _REPLACEMENT)
    cargo = await managers.require_tool("cargo", _KEY, environment)
    environment = {**environment, "RUSTUP_AUTO_INSTALL": "0"}
    settings = await _ask_cargo(cargo, environment)
    registries = await to_thread.run_sync(_registries, settings, environment)
    default = _replacement(settings)
    if default == _DEFAULT:  # Its token is for publishing, and so is never used.
        registries[default] = _Registry(index=_SPARSE + await _built_in_index(cargo, environment))
    elif default not in registries:
        url = settings.source.get(default, _Source()).registry
        # A source has the token of the registry with its address, and Cargo refuses two of those.
        default = next((name for name in registries if registries[name].index == url), _REPLACEMENT)
        registries.setdefault(default, _Registry(index=url))
    indexes, problems = {}, []
    for name, registry in registries.items():
        try:
            indexes[name] = _parse(registry)
        except SettingError as error:
            which = "default registry" if name == default else f"registry {name[:64]!r}"
            problems.append(f"Cargo's {which} {error}. Correct it {_REMEDY}")
    found = _following(indexes, default)
    found.problems = problems
    if cainfo := environment.get("CARGO_HTTP_CAINFO") or settings.http.cainfo:
        found.ca_path = str(user_path(cainfo, environment))
    return found


def _following(indexes: dict[str, Url], default: str) -> PresetSettings:
    found = PresetSettings(indexes=list(indexes.values()))
    # Cargo waits longer before each retry, also of a refusal.
    guest: dict[str, Any] = {"net": {"retry": 2}}
    for name, index in indexes.items():
        table = {"index": f"{_SPARSE}{found.add(index)}/"}
        if name != _DEFAULT:
            guest.setdefault("registries", {})[name] = table
        if index.authorization:
            guest["registries"][name] = table | {"token": LOGIN_PLACEHOLDER}
            guest["registry"] = {"global-credential-providers": ["cargo:token"]}
    if default != _DEFAULT and default in indexes:
        guest["source"] = {_DEFAULT: {"replace-with": default}}
    found.guest_files["cargo.toml"] = tomlkit.dumps(guest)
    return found


async def _ask_cargo(cargo: str, environment: Variables) -> _Settings:
    command = [cargo, "-Zunstable-options", "config", "get", "--format=json"]
    # This is how a stable release is made to run that command.
    printed = await managers.query(command, {**environment, "RUSTC_BOOTSTRAP": "1"})
    try:
        return _Settings.model_validate(json.loads(printed or ""))
    except ValueError:
        raise SettingError(f"`cargo config get` fails on this host. Fix it {_REMEDY}") from None


async def _built_in_index(cargo: str, environment: Variables) -> str:
    async with anyio.TemporaryDirectory() as scratch:
        await (manifest := anyio.Path(scratch, "Cargo.toml")).write_text(_NEEDS_THE_DEFAULT)
        command = [cargo, "fetch", "--manifest-path", str(manifest)]
        unset = {**environment, "CARGO_HOME": scratch, "CARGO_NET_RETRY": "0"}
        if url := await managers.built_in_url(command, unset, before="/config.json"):
            return url
    raise SettingError(f"This host's cargo does not name its default index. Upgrade it {_REMEDY}")


def _replacement(settings: _Settings) -> str:
    """The end of the chain of `replace-with` that starts at the default source."""
    name = _DEFAULT
    for _ in settings.source:
        name = settings.source.get(name, _Source()).replace_with or name
    return name


def _registries(settings: _Settings, environment: Variables) -> dict[str, _Registry]:
    """Blocks."""
    home = user_path(environment.get("CARGO_HOME") or "~/.cargo", environment)
    text = managers.read_text(home / "credentials") or managers.read_text(home / "credentials.toml")
    stored = {}
    with suppress(tomllib.TOMLDecodeError, ValidationError):
        stored = _Settings.model_validate(tomllib.loads(text)).registries
    # A variable does not tell whether its registry's name has hyphens, which most have.
    names = {_variable(name): name for name in (*settings.registries, _replacement(settings))}
    for variable in environment:
        if named := re.fullmatch(rf"({REGISTRY_VARIABLES}(\w+))_INDEX", variable):
            names.setdefault(named[1], named[2].lower().replace("_", "-"))
    registries = {}
    for variable, name in names.items():
        own = settings.registries.get(name, _Registry())
        token = environment.get(f"{variable}_TOKEN") or stored.get(name, own).token
        if name != _DEFAULT and (index := environment.get(f"{variable}_INDEX") or own.index):
            registries[name] = _Registry(index=index, token=token)
    return registries


def _variable(name: str) -> str:
    return REGISTRY_VARIABLES + name.upper().replace("-", "_")


def _parse(registry: _Registry) -> Url:
    if not (registry.index and registry.index.startswith(_SPARSE)):
        raise SettingError("is in git or in a directory, and only a sparse index can be followed")
    index = parse_mirror(registry.index.removeprefix(_SPARSE))
    if registry.token and not re.fullmatch(r"[ -~]+", registry.token):
        raise SettingError("has a token that is not one line of ASCII")
    return replace(index, authorization=registry.token or index.authorization)
