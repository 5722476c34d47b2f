"""The presets @docker and @huggingface. Each reads one server, with no login of this host's.

A login to either can buy a token that writes, with nothing but a GET. A private image or model
needs a credential, whose tokens the proxy keeps from the guest.
"""

import re
from dataclasses import replace

from anyio import to_thread

from sandbox_core.network.host_settings import managers
from sandbox_core.network.host_settings.managers import PresetSettings, Variables
from sandbox_core.network.host_settings.urls import SettingError, Url, parse_mirror

VARIABLES = ("HF_ENDPOINT",)

# An image's name with no registry is enough to have each of them try the default one.
_IMAGE_LOOKUPS = (("docker", "manifest", "inspect", "any"), ("skopeo", "inspect", "docker://any"))


async def read_docker(configured: str | None, environment: Variables) -> PresetSettings:
    registry = _parse(configured or await _ask_docker(environment), "docker_registry")
    found = PresetSettings()
    found.add(replace(registry, path=f"{registry.directory.removesuffix('v2/')}v2/"))
    return found


async def _ask_docker(environment: Variables) -> str:
    # With no settings of the user's, neither starts a credential helper.
    unset = {"PATH": environment.get("PATH", ""), "HOME": "/nonexistent"}
    for name, *arguments in _IMAGE_LOOKUPS:
        program = await to_thread.run_sync(managers.find_on_path, name, environment)
        if program and (url := await managers.built_in_url([program, *arguments], unset, "/v2/")):
            return url
    raise SettingError(
        "This host has no docker or skopeo that names a default registry. Install one "
        + managers.remedy("docker_registry")
    )


async def read_huggingface(configured: str | None, environment: Variables) -> PresetSettings:
    text = configured or environment.get("HF_ENDPOINT") or await _ask_hf(environment)
    found = PresetSettings()
    found.guest_variables["HF_ENDPOINT"] = found.add(_parse(text, "huggingface_endpoint"))
    # Xet's servers are named in no redirect. Without it, the client downloads by plain HTTP.
    found.guest_variables["HF_HUB_DISABLE_XET"] = "1"
    return found


async def _ask_hf(environment: Variables) -> str:
    hf = await managers.require_tool("hf", "huggingface_endpoint", environment)
    printed = await managers.query([hf, "env"], {**environment, "HF_HUB_OFFLINE": "1"})
    if endpoint := re.search(r"^- ENDPOINT: (\S+)$", printed or "", re.MULTILINE):
        return endpoint[1]
    raise SettingError(
        f"`hf env` fails on this host. Fix it {managers.remedy('huggingface_endpoint')}"
    )


def _parse(text: str, key: str) -> Url:
    try:
        url = parse_mirror(text)
        if url.authorization or url.path_tokens:
            raise SettingError("seems to hold a login, which only a credential may have")
    except SettingError as error:
        raise SettingError(f"Its address {error}. Set `{key}` in config.toml to another.") from None
    return url
