"""Describing and arranging the user's files. As those of `files`, these run in a worker."""

import errno
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from .accounts import names_by_id
from .changes import printable
from .codec import MAX_FIELDS_BYTES, Fields, Frame
from .files import refusing
from .protocol import RefusedError

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
_MAX_ATTRIBUTE_BYTES = 4096
# The end of the year 9999.
_LATEST_TIME_S = 253_402_300_799


class _Describer:
    def __init__(self) -> None:
        self._users, self._groups = names_by_id()

    def __call__(self, path: str, *, follow_links: bool = False) -> Fields:
        own = os.lstat(path)
        is_link = stat.S_ISLNK(own.st_mode)
        status = os.stat(path) if is_link and follow_links else own
        seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
        moment = time.gmtime(min(max(seconds, 0), _LATEST_TIME_S))
        shown = printable("/" + os.path.abspath(path).lstrip("/"))
        return {
            "name": os.path.basename(shown),
            "path": shown,
            "kind": _KINDS.get(stat.S_IFMT(status.st_mode), "other"),
            "size_bytes": status.st_size,
            "mode": stat.S_IMODE(status.st_mode),
            "owner": printable(self._users.get(status.st_uid, str(status.st_uid))),
            "group": printable(self._groups.get(status.st_gid, str(status.st_gid))),
            "modified_at": f"{time.strftime('%FT%T', moment)}.{nanoseconds // 1000:06}Z",
            "target": printable(os.readlink(path)) if is_link else None,
            "target_kind": _kind_behind(path) if is_link else None,
            "attributes": _attributes(path),
        }


def _kind_behind(link: str) -> str | None:
    try:
        return _KINDS.get(stat.S_IFMT(os.stat(link).st_mode), "other")
    except OSError:
        return None


def _attributes(path: str) -> dict[str, str]:
    found, room_bytes = {}, _MAX_ATTRIBUTE_BYTES
    with suppress(OSError):  # Not every filesystem has them, and not every user may read them.
        for name in os.listxattr(path):
            if name.startswith("user."):
                value = os.getxattr(path, name)
                if (room_bytes := room_bytes - len(name) - len(value)) < 0:
                    break
                found[printable(name)] = value.decode(errors="backslashreplace")
    return found


def set_attributes(fields: Fields, payload: bytes) -> Frame:
    with refusing(fields["path"]):
        for name, value in fields["attributes"].items():
            os.setxattr(fields["path"], name, value.encode())
    return Frame({})


def stat_file(fields: Fields, payload: bytes) -> Frame:
    with refusing(fields["path"]):
        return Frame({"entry": _Describer()(fields["path"], follow_links=fields["follow_links"])})


def list_directory(fields: Fields, payload: bytes) -> Frame:
    entries: list[Fields] = []
    describe, room_bytes = _Describer(), MAX_FIELDS_BYTES // 2
    with refusing(fields["path"]):
        paths = enumerate(_walk(fields["path"], fields["depth"]))
        for offset, path in itertools.islice(paths, fields["offset"], None):
            if len(entries) == fields["limit"] or room_bytes < 0:
                return Frame({"entries": entries, "next_offset": offset})
            with suppress(FileNotFoundError):
                entries.append(describe(path))
                room_bytes -= len(json.dumps(entries[-1]))
    return Frame({"entries": entries, "next_offset": None})


def _walk(directory: str, depth: int) -> Iterator[str]:
    # With the dot, one whose entries cannot be looked at is refused too.
    with os.scandir(os.path.join(directory, ".")) as found:
        entries = sorted((each.name, each.is_dir(follow_symlinks=False)) for each in found)
    for name, is_directory in entries:
        yield (path := os.path.join(directory, name))
        if is_directory and depth > 1:
            with suppress(OSError):
                yield from _walk(path, depth - 1)


def make_directory(fields: Fields, payload: bytes) -> Frame:
    path = fields["path"]
    with refusing(path):
        existed = os.path.isdir(path)
        if not existed and os.path.lexists(path.rstrip("/")):
            raise RefusedError("exists", path)
        os.makedirs(path, exist_ok=True)
        return Frame({"entry": _Describer()(path, follow_links=True), "existed": existed})


def _itself(path: str) -> str:
    """Without a last slash, by which a link would be followed."""
    if os.path.basename(bare := path.rstrip("/")) in ("", ".", ".."):
        raise RefusedError("bad_path", f"{path}: Must end in a name")
    return bare


def move_path(fields: Fields, payload: bytes) -> Frame:
    source, destination = _itself(fields["source"]), _itself(fields["destination"])
    with refusing(source):
        os.lstat(source)
    with refusing(f"{source} to {destination}"):
        if not fields["overwrite"] and os.path.lexists(destination):
            raise RefusedError("exists", destination)
        os.makedirs(os.path.dirname(destination) or ".", exist_ok=True)
        try:
            os.rename(source, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _move_between_filesystems(source, destination)
        return Frame({"entry": _Describer()(destination)})


def _move_between_filesystems(source: str, destination: str) -> None:
    """What a rename would not replace is refused, where shutil would move into it."""
    with suppress(FileNotFoundError):
        (os.rmdir if stat.S_ISDIR(os.lstat(source).st_mode) else os.unlink)(destination)
    shutil.move(source, destination)


def remove_path(fields: Fields, payload: bytes) -> Frame:
    path = _itself(fields["path"])
    with refusing(path):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        elif fields["recursive"]:
            shutil.rmtree(path)
        else:
            os.rmdir(path)
    return Frame({})
