"""Has the user's programs trust the proxy's authority, and use the host's package mirrors."""

import os
from contextlib import suppress

from .protocol import AUTHORITY_FILE, SETUP_DIRECTORY
from .root import Root

_SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The files themselves are in memory, so that a new mirror never counts as a command's change.
_LINKS = {
    # From there, update-ca-certificates puts it back into each new bundle.
    AUTHORITY_FILE: "/usr/local/share/ca-certificates/firecell.crt",
    "pip.conf": "/etc/pip.conf",
    "uv.toml": "/etc/uv/uv.toml",
}
_FILES = (*_LINKS, "npmrc")

# For programs that bring their own list of authorities.
ENVIRONMENT = {
    "SSL_CERT_FILE": _SYSTEM_BUNDLE,
    "REQUESTS_CA_BUNDLE": _SYSTEM_BUNDLE,
    "AWS_CA_BUNDLE": _SYSTEM_BUNDLE,
    "NODE_EXTRA_CA_CERTS": f"{SETUP_DIRECTORY}/{AUTHORITY_FILE}",
    # npm's own place for it depends on where Node.js is installed.
    "NPM_CONFIG_GLOBALCONFIG": f"{SETUP_DIRECTORY}/npmrc",
}


class Setup:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._applied: dict[str, str] = {}

    def apply(self, files: dict[str, str]) -> None:
        """What the user has removed or replaced stays so, and no failure stops a command."""
        if files == self._applied:
            return
        with self._root:
            for name in _FILES:
                text = files.get(name, "")
                if text != self._applied.get(name):
                    with suppress(OSError):
                        _write(name, text)
        self._applied = files


def _write(name: str, text: str) -> None:
    path = f"{SETUP_DIRECTORY}/{name}"
    with open(path, "w", encoding="utf-8", opener=_without_waiting) as file:
        file.write(text)
    if name in _LINKS and not os.path.lexists(_LINKS[name]):
        os.makedirs(os.path.dirname(_LINKS[name]), exist_ok=True)
        os.symlink(path, _LINKS[name])
    if name == AUTHORITY_FILE:
        os.makedirs(os.path.dirname(_SYSTEM_BUNDLE), exist_ok=True)
        with open(_SYSTEM_BUNDLE, "a+b", opener=_without_waiting) as bundle:
            bundle.seek(0)
            if text.encode() not in bundle.read():
                bundle.write(text.encode())


def _without_waiting(path: str, flags: int) -> int:
    """The user may have put a pipe there."""
    return os.open(path, flags | os.O_NONBLOCK, 0o644)
