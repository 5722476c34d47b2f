"""Has Docker's containers trust the proxy's authority, and use the host's package mirrors.

Docker starts each container, and each RUN step of a build, with `runc`. In the full image that name
leads to the wrapper below, which adds mounts and variables to what runc is asked to start. Docker
records neither, and the mounts lie within the container's /dev, which is in memory, so nothing
reaches a layer. Mounting over an image's own bundle instead would break update-ca-certificates.
"""

import json
import os
from contextlib import suppress

from .protocol import SETUP_DIRECTORY
from .root import Root

_WRAPPER = f"{SETUP_DIRECTORY}/runc"
_ADDITIONS = f"{SETUP_DIRECTORY}/containers.json"
_CERTIFICATES = "/etc/ssl/certs"
_BUNDLE = f"{_CERTIFICATES}/ca-certificates.crt"
# A container sees each of these directories under this prefix.
_SHARED = (SETUP_DIRECTORY, _CERTIFICATES)
_PREFIX = "/dev/firecell"

# In the machine, these programs need no variable, since their usual files are there.
_ENVIRONMENT = {
    "CURL_CA_BUNDLE": _BUNDLE,
    "GIT_SSL_CAINFO": _BUNDLE,
    "CARGO_HTTP_CAINFO": _BUNDLE,
    "APT_CONFIG": f"{SETUP_DIRECTORY}/apt.conf",
    "SYSTEM_WGETRC": f"{SETUP_DIRECTORY}/wgetrc",
    # For pip and uv, which let a project's or a user's own settings win over these.
    "XDG_CONFIG_DIRS": f"{SETUP_DIRECTORY}/xdg:/etc/xdg",
}
_FILES = {
    "apt.conf": f'Acquire::https::CaInfo "{_PREFIX}{_BUNDLE}";\n',
    "wgetrc": f"ca_certificate = {_PREFIX}{_BUNDLE}\n",
}
_LINKS = {"xdg/pip/pip.conf": "../../pip.conf", "xdg/uv/uv.toml": "../../uv.toml"}

# https://github.com/opencontainers/runtime-spec/blob/main/config.md
# For `runc exec`, the directory is the container's bundle. A container's own variables win.
# The file is rewritten in place: it may lie in /tmp, where `agent` could make one beside it first.
_SCRIPT = f"""#!/bin/sh
edit() {{
    edited=$(jq --slurpfile add {_ADDITIONS} '
        def with_env: [.env[]? | split("=")[:1]] as $own
            | .env += ($add[0].env | delpaths($own) | to_entries | map(.key + "=" + .value));
        '"$2" "$1") && printf %s "$edited" > "$1"
}}
for word; do
    case $last in
        --bundle) edit "$word/config.json" '
            if any(.mounts[]?; .destination == "/dev" and .type == "tmpfs")
            then .mounts += $add[0].mounts | .process |= with_env else . end' ;;
        --process) ! grep -qs {_PREFIX} config.json || edit "$word" with_env ;;
    esac
    last=$word
done
exec /usr/sbin/runc "$@"
"""


def set_up_containers(root: Root, environment: dict[str, str]) -> None:
    """For those that start from now on. No failure here stops a command."""
    variables = {}
    for name, value in (environment | _ENVIRONMENT).items():
        for path in _SHARED:
            value = value.replace(path, _PREFIX + path)
        variables[name] = value
    mounts = [
        {"source": path, "destination": _PREFIX + path, "type": "bind", "options": ["bind", "ro"]}
        for path in _SHARED
    ]
    with root, suppress(OSError):
        _replace(_ADDITIONS, json.dumps({"env": variables, "mounts": mounts}), 0o644)
        _replace(_WRAPPER, _SCRIPT, 0o755)
        for name, text in _FILES.items():
            _replace(f"{SETUP_DIRECTORY}/{name}", text, 0o644)
        for name, target in _LINKS.items():
            if not os.path.lexists(link := f"{SETUP_DIRECTORY}/{name}"):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(target, link)


def _replace(path: str, text: str, mode: int) -> None:
    """At one stroke, since a container may be starting."""
    with open(f"{path}.{os.urandom(4).hex()}", "x", encoding="utf-8") as file:
        file.write(text)
        os.fchmod(file.fileno(), mode)
    os.rename(file.name, path)
