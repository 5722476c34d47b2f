"""Notes for the failures that a model would otherwise spend several attempts on.

A guest's output only chooses among these notes. None of it is repeated, since notes are the host's
own words.
"""

import re
from typing import NamedTuple

from policies.output import Capture

_COMMAND_NOT_FOUND = 127
# Of the end of each stream. What went wrong earlier did not stop the command.
_SEARCHED_BYTES = 2048
_MAX_TOOLCHAINS = 3
# As bash, as dash or busybox, and as env or make say it.
_NOT_FOUND = re.compile(
    rb": (?:exec: )?([\w+-]{1,20}): (?:command )?not found\r?$"
    rb"|(?:env|make|make\[\d\]): \W{0,3}([\w+-]{1,20})\W{0,3}: No such file or directory\r?$",
    re.MULTILINE,
)


class Toolchain(NamedTuple):
    name: str
    programs: tuple[str, ...]
    command: str
    user: str
    # What the command needs, and then what a project's dependencies do.
    egress: tuple[str, ...]

    @property
    def note(self) -> str:
        presets = ", ".join(f'"{preset}"' for preset in self.egress)
        who = ' with user="root"' if self.user == "root" else ""
        return f"To get {self.name}, allow the egress [{presets}] and exec{who}: {self.command}"


def _apt(packages: str) -> str:
    return f"apt-get update -qq && apt-get install -y --no-install-recommends {packages} >/dev/null"


def _from_debian(name: str, programs: str, packages: str, *egress: str) -> Toolchain:
    return Toolchain(name, tuple(programs.split()), _apt(packages), "root", ("@apt", *egress))


TOOLCHAINS = (
    _from_debian("Python", "python python3 pip", "python3-pip python-is-python3", "@pip"),
    Toolchain("uv", ("uv", "uvx"), "pip install -q uv", "agent", ("@pip",)),
    _from_debian("Node.js", "node npm npx", "npm", "@npm"),
    Toolchain("Yarn", ("yarn",), "npm install -g yarn", "agent", ("@npm",)),
    Toolchain("pnpm", ("pnpm",), "npm install -g pnpm@10", "agent", ("@npm",)),
    _from_debian("Go", "go gofmt", "golang-go", "@go"),
    _from_debian("Rust", "cargo rustc", "cargo", "@cargo"),
    _from_debian("Java and Maven", "java javac mvn", "default-jdk-headless maven", "@maven"),
    _from_debian("a C compiler", "cc gcc c++ g++ make", "build-essential python3-dev pkgconf"),
)
_NOTES = {
    **{program: each.note for each in TOOLCHAINS for program in each.programs},
    "sudo": 'There is no sudo. Give exec user="root" instead.',
    **dict.fromkeys(
        ("docker", "systemctl"), 'Docker and systemd need a machine with image="full", and root.'
    ),
}
_ANY_PROGRAM = (
    'A command was not found. If Debian has it, allow the egress ["@apt"] and exec with '
    f'user="root": {_apt("PACKAGE")}'
)
_DUBIOUS_OWNERSHIP = (
    "git refuses a repository that another user owns, because its config and hooks can run "
    "programs. Run git as its owner, which for copied files is `agent`: leave out `user`. Adding "
    "safe.directory for root lets whatever can write there become root in this machine."
)
# The built-in images have ~/.local as npm's prefix, and npx fails where that is missing.
_NO_NPM_PREFIX = re.compile(rb"npm ERR! enoent .* lstat '.*/\.local(?:/lib)?'")
_NPM_PREFIX = (
    "npx needs ~/.local/lib, which this HOME lacks. Make it, or set NPM_CONFIG_PREFIX=/usr/local."
)


def hints(exit_code: int | None, stdout: Capture, stderr: Capture) -> list[str]:
    """Also for a command that succeeded, as `cargo test 2>&1 | tail` does without cargo."""
    text = b"\n".join(map(_end_of, (stdout, stderr)))
    missing = [b"".join(names).decode() for names in _NOT_FOUND.findall(text)]
    notes = list(dict.fromkeys(_NOTES[name] for name in missing if name in _NOTES))
    del notes[_MAX_TOOLCHAINS:]
    if missing and not notes and exit_code == _COMMAND_NOT_FOUND:
        notes.append(_ANY_PROGRAM)
    if b"fatal: detected dubious ownership in repository" in text:
        notes.append(_DUBIOUS_OWNERSHIP)
    if _NO_NPM_PREFIX.search(text):
        notes.append(_NPM_PREFIX)
    return notes


def _end_of(stream: Capture) -> bytes:
    return (stream.head[-_SEARCHED_BYTES:] + stream.tail[-_SEARCHED_BYTES:])[-_SEARCHED_BYTES:]
