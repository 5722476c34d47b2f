"""What installers add to a user's profile, for that user's next command.

Only files that are newer than the image's own are read, so a machine in which none has changed
pays a few `stat` calls for a command. /etc/profile never is, since it would discard the image's
PATH. An interactive bash of its own reads them, as ~/.bashrc insists, and hands over its variables
and functions. So a profile can print, fail, exit or hang, and the command still runs as written.
"""

import os
import shlex
import stat
from contextlib import suppress

from .accounts import Account
from .journal import Journal
from .protocol import TOOLS
from .root import Root

SCRIPT_DESCRIPTOR = 61
RESULT_DESCRIPTOR = 62
_SHARED = "/etc/profile.d"
_OWN = (".bash_profile", ".bash_login", ".profile", ".bashrc")
_TIMEOUT_S = 10
_MAX_FILES = 64
_MAX_RESULT_BYTES = 4 * 1024 * 1024

# On one line, so that it is parsed before any alias exists. The newline on 3 says that it is done.
_READER = (
    # With the caller's HOME, root's ~/.profile could go on to the ~/.bashrc of `agent`.
    "set +eu; HOME={home}; cd; for __file in {files}; do "
    # A profile most often reads ~/.bashrc itself, and nvm takes long enough once.
    "[[ $__file == */.bashrc && $__has_bashrc ]] && continue; "
    '[[ $__file != {shared}/* ]] && {tools}/grep -q "^[^#]*[.]bashrc" "$__file" && '
    "__has_bashrc=1; "
    '. "$__file" 3>&- {result}>&-; set +eu; done; unset -v HOME PWD OLDPWD SHLVL {kept}; '
    "{{ declare -f; printf '\\0'; {tools}/env -0 && printf .; }} >&{result} && echo >&3"
)
_READ = """
if ! read -t {timeout_s} _ < <(
    exec {tools}/setsid {bash} --norc -ic {reader} 3>&1 &>/dev/null </dev/null
); then
    echo "bash: ignoring a profile that exits or takes over {timeout_s} s; see" {files} >&2
fi
{{ kill -KILL -- -$!; wait $!; }} 2>/dev/null
"""
_APPLY = f"""
{{
    IFS= read -rd '' __text && {{ shopt -s extglob; eval "$__text"; shopt -u extglob; }}
    while IFS= read -rd '' __text; do export "$__text"; done; unset __text
}} 2>/dev/null </dev/fd/{RESULT_DESCRIPTOR}
exec {SCRIPT_DESCRIPTOR}<&- {RESULT_DESCRIPTOR}<&-
"""


class Profiles:
    """Reading takes several processes, so a result is used again until any file changes."""

    def __init__(self, root: Root, journal: Journal) -> None:
        self._root = root
        self._journal = journal
        # For each user: all that the latest result depends on, and its descriptor.
        self._latest: dict[Account, tuple[object, int]] = {}

    def open(
        self, user: Account, environment: dict[str, str], kept: list[str], *, has_secrets: bool
    ) -> dict[int, int]:
        """Within the root. A command's descriptors, if it needs any, for the caller to close.

        No profile changes the variables that are `kept`.
        """
        # With the second, bash would ignore the script, and pass on its descriptors.
        is_skipped = "BASH_ENV" in environment or "POSIXLY_CORRECT" in environment
        if is_skipped:
            return {}
        home, own = _own_profiles(self._root, user, environment.get("HOME", user.home))
        if not (paths := _shared_profiles(self._root, user) + own):
            return {}
        # A fork differs from its parent in no file that the journal sees, but has another name.
        inputs = (self._journal.revision, os.uname().nodename, paths, dict(environment), kept)
        earlier_inputs, result = self._latest.get(user, (None, -1))
        if inputs == earlier_inputs and _is_whole(result):
            return {SCRIPT_DESCRIPTOR: _script(""), RESULT_DESCRIPTOR: os.dup(result)}
        result = os.memfd_create("profile")
        if not has_secrets:
            if user in self._latest:
                os.close(self._latest[user][1])
            self._latest[user] = inputs, os.dup(result)
        reading = self._reading(shlex.quote(home), paths, kept)
        return {SCRIPT_DESCRIPTOR: _script(reading), RESULT_DESCRIPTOR: result}

    def _reading(self, home: str, paths: list[str], kept: list[str]) -> str:
        words = {"home": home, "files": shlex.join(paths), "tools": TOOLS}
        reader = _READER.format(
            shared=_SHARED, kept=shlex.join(kept), result=RESULT_DESCRIPTOR, **words
        )
        return _READ.format(
            reader=shlex.quote(reader), bash=self._root.bash, timeout_s=_TIMEOUT_S, **words
        )


def _script(reading: str) -> int:
    descriptor = os.memfd_create("profile")
    os.write(descriptor, os.fsencode(f"unset BASH_ENV{reading}{_APPLY}"))
    return descriptor


def _is_whole(result: int) -> bool:
    return os.pread(result, 2, max(0, os.fstat(result).st_size - 2)) == b"\0."


def _shared_profiles(root: Root, user: Account) -> list[str]:
    paths = []
    with suppress(OSError):
        if os.stat(_SHARED).st_ctime > root.image.made_at:
            names = sorted(name for name in os.listdir(_SHARED) if name.endswith(".sh"))
            paths = [f"{_SHARED}/{name}" for name in names[:_MAX_FILES]]
    return [path for path in paths if _is_to_be_read(path, user, root.image.made_at)]


def _own_profiles(root: Root, user: Account, given_home: str) -> tuple[str, list[str]]:
    """A home and its changed profiles. Installers write to HOME, but root trusts only its own."""
    for home in dict.fromkeys([given_home, user.home] if user.uid else [user.home]):
        paths = [f"{home}/{name}" for name in _OWN]
        if changed := [path for path in paths if _is_to_be_read(path, user, root.image.made_at)]:
            return home, changed
    return user.home, []


def _is_to_be_read(path: str, user: Account, made_at: float) -> bool:
    try:
        status = os.stat(path)
        is_changed = stat.S_ISREG(status.st_mode) and status.st_ctime > made_at
        return is_changed and (user.uid != 0 or _only_root_can_change(path))
    except OSError:
        return False


def _only_root_can_change(path: str) -> bool:
    """Whoever can write to a directory on the way can put another file in its place."""
    parent = os.path.dirname(path)
    if parent != path and not _only_root_can_change(parent):
        return False
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return _only_root_can_change(os.path.join(parent, os.readlink(path)))
    return status.st_uid == 0 and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def profile_variables(result: int) -> dict[str, str]:
    """Those that profiles gave a command, from the file that it had as RESULT_DESCRIPTOR."""
    size_bytes = min(os.fstat(result).st_size, _MAX_RESULT_BYTES)
    _, *variables = os.fsdecode(os.pread(result, size_bytes, 0)).split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in variables[:-1])}
