"""Has the user's programs trust the proxy's authority, and use the host's package mirrors."""

import os
from contextlib import suppress

from .java_store import trust_store
from .protocol import (
    AUTHORITY_FILE,
    COMMAND_FILE,
    MACHINE_VARIABLE_MARK,
    SETUP_DIRECTORY,
    VARIABLE_MARK,
)
from .root import Root

_SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The files themselves are in memory, so that a new mirror never counts as a command's change.
_LINKS = {
    # From there, update-ca-certificates puts it back into each new bundle.
    AUTHORITY_FILE: "/usr/local/share/ca-certificates/firecell.crt",
    "pip.conf": "/etc/pip.conf",
    "uv.toml": "/etc/uv/uv.toml",
    # Where Yarn 1 looks, on Debian's Node.js.
    "npmrc": "/usr/etc/npmrc",
    # Cargo looks in each directory above a project, and above its own home.
    "cargo.toml": "/.cargo/config.toml",
    # Wherever Maven is installed, its script runs this first.
    "mavenrc": "/etc/mavenrc",
}
_FILES = (*_LINKS, "maven.xml")
_COMMAND = "/usr/local/bin/firecell"
_MAVEN_SETTINGS = f"{SETUP_DIRECTORY}/maven.xml"
_MAVENRC = f'[ ! -s {_MAVEN_SETTINGS} ] || set -- "$@" -gs {_MAVEN_SETTINGS}\n'
_JAVA_OPTIONS = "JAVA_TOOL_OPTIONS"
_JAVA_STORE = f"{SETUP_DIRECTORY}/cacerts"

# For programs that bring their own list of authorities.
ENVIRONMENT = {
    "SSL_CERT_FILE": _SYSTEM_BUNDLE,
    "REQUESTS_CA_BUNDLE": _SYSTEM_BUNDLE,
    "AWS_CA_BUNDLE": _SYSTEM_BUNDLE,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": _SYSTEM_BUNDLE,
    "NODE_EXTRA_CA_CERTS": f"{SETUP_DIRECTORY}/{AUTHORITY_FILE}",
    # npm's own place for it depends on where Node.js is installed.
    "NPM_CONFIG_GLOBALCONFIG": f"{SETUP_DIRECTORY}/npmrc",
}


class Setup:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._applied: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._machine_variables: dict[str, str] = {}

    def apply(self, given: dict[str, str]) -> None:
        """What the user has removed or replaced stays so, and no failure stops a command.

        So does what is not given, since a host that has just started has yet to ask every tool.
        """
        files = {"mavenrc": _MAVENRC, **self._applied, **given}
        if files == self._applied:
            return
        with self._root:
            for name in _FILES:
                text = files.setdefault(name, "")
                if text != self._applied.get(name):
                    with suppress(OSError):
                        _write(name, text)
            if COMMAND_FILE in given:
                with suppress(OSError):
                    _write(COMMAND_FILE, given[COMMAND_FILE])
                    os.chmod(f"{SETUP_DIRECTORY}/{COMMAND_FILE}", 0o755)  # noqa: S103
                    _link(COMMAND_FILE, _COMMAND)
        self._applied = files
        self._variables = {k: v for k, v in _marked(files, VARIABLE_MARK).items() if v}
        self._machine_variables = _marked(files, MACHINE_VARIABLE_MARK)

    def added_to(self, environment: dict[str, str]) -> dict[str, str]:
        """For a command. The machine's variables win, then the image's."""
        return self._with_own(environment | self._machine_variables)

    def for_containers(self) -> dict[str, str]:
        return self._with_own(ENVIRONMENT)

    def _with_own(self, environment: dict[str, str]) -> dict[str, str]:
        # Every JDK has a store of its own, and this is the one setting that all of them read.
        java = f"-Djavax.net.ssl.trustStore={_JAVA_STORE} {environment.get(_JAVA_OPTIONS, '')}"
        return {**self._variables, **environment, _JAVA_OPTIONS: java.strip()}


def _marked(files: dict[str, str], mark: str) -> dict[str, str]:
    return {name.removeprefix(mark): text for name, text in files.items() if name.startswith(mark)}


def _write(name: str, text: str) -> None:
    path = f"{SETUP_DIRECTORY}/{name}"
    with open(path, "w", encoding="utf-8", opener=_without_waiting) as file:
        file.write(text)
    if name in _LINKS:
        _link(name, _LINKS[name])
    if name == AUTHORITY_FILE:
        os.makedirs(os.path.dirname(_SYSTEM_BUNDLE), exist_ok=True)
        with open(_SYSTEM_BUNDLE, "a+b", opener=_without_waiting) as bundle:
            bundle.seek(0)
            if text.encode() not in (trusted := bundle.read() or b""):
                bundle.write(text.encode())
        with open(_JAVA_STORE, "wb", opener=_without_waiting) as store:
            store.write(trust_store(trusted + text.encode()))


def _link(name: str, link: str) -> None:
    if not os.path.lexists(link):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(f"{SETUP_DIRECTORY}/{name}", link)


def _without_waiting(path: str, flags: int) -> int:
    """The user may have put a pipe there."""
    return os.open(path, flags | os.O_NONBLOCK, 0o644)
