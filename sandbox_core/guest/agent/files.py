"""Operations on the user's files. They block, and run in a worker that has become the user.

Each public function takes a request's fields and payload, and returns its answer.
"""

import difflib
import errno
import hashlib
import io
import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from .codec import MAX_PAYLOAD_BYTES, Fields, Frame
from .protocol import HOMES, UPLOAD_PREFIX, RefusedError

_CHUNK_BYTES = 1024 * 1024
# A request for many paths is answered for those that were done by then.
_BATCH_S = 3

_T = TypeVar("_T")

_REASONS = {
    errno.ENOENT: "no_such_file",
    errno.EACCES: "not_permitted",
    errno.EPERM: "not_permitted",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "not_directory",
    # From making parents, where a file is in the way.
    errno.EEXIST: "not_directory",
    errno.ENOTEMPTY: "not_empty",
    errno.ENOSPC: "disk_full",
}


@contextmanager
def refusing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = _REASONS.get(error.errno or 0, "bad_path")
        raise RefusedError(reason, f"{path}: {error.strerror}") from None


@contextmanager
def _reading(path: str) -> Iterator[tuple[int, os.stat_result]]:
    # Opening a pipe would otherwise wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        _require_file(status)
        yield descriptor, status
    finally:
        os.close(descriptor)


def _require_file(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")


def _read(descriptor: int, length: int, offset: int) -> bytes:
    """Short only at the end, though files in /proc give a page at a time."""
    data = b""
    while len(data) < length and (
        more := os.pread(descriptor, length - len(data), offset + len(data))
    ):
        data += more
    return data


def _status(path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.stat(path, follow_symlinks=follow_symlinks)
    return None


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _entry(name: str, status: os.stat_result, path: str) -> Fields:
    target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    try:
        (name + target).encode()
    except UnicodeEncodeError:
        return {"name": os.fsencode(name).decode(errors="replace"), "kind": "other"}
    entry = {"name": name, "version": _version(status)}
    if stat.S_ISREG(status.st_mode):
        executable = bool(status.st_mode & stat.S_IXUSR)
        return {**entry, "kind": "file", "size_bytes": status.st_size, "executable": executable}
    if target:
        return {**entry, "kind": "link", "target": target}
    return {"name": name, "kind": "directory" if stat.S_ISDIR(status.st_mode) else "other"}


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def stat_path(fields: Fields, payload: bytes) -> Frame:
    path = "/" + os.path.abspath(fields["path"]).lstrip("/")
    with refusing(path):
        status = _status(path)
    return Frame({"path": path, "entry": status and _entry(os.path.basename(path), status, path)})


def list_directories(fields: Fields, payload: bytes) -> Frame:
    listings: list[bytes] = []
    room_bytes, deadline = MAX_PAYLOAD_BYTES, time.monotonic() + _BATCH_S
    for path in fields["paths"]:
        try:
            listing = _page(path, 0 if listings else fields["skip"])
        except OSError as error:
            listing = _json({"problem": error.strerror})
        room_bytes -= len(listing)
        if listings and (room_bytes < 0 or time.monotonic() > deadline):
            break
        listings.append(listing)
    return Frame({"sizes": [len(listing) for listing in listings]}, b"".join(listings))


def _page(directory: str, skip: int) -> bytes:
    page = rest = sorted(_entries(directory), key=lambda entry: entry["name"])[skip:]
    while len(text := _json({"entries": page, "more": page is not rest})) > MAX_PAYLOAD_BYTES:
        page = page[: len(page) // 2]
    return text


def _entries(directory: str) -> Iterator[Fields]:
    with os.scandir(directory) as found:
        for each in found:
            with suppress(FileNotFoundError):
                yield _entry(each.name, each.stat(follow_symlinks=False), each.path)


def digest_files(fields: Fields, payload: bytes) -> Frame:
    digests: list[str | None] = []
    deadline = time.monotonic() + _BATCH_S
    for path in fields["paths"]:
        try:
            with _reading(path) as (descriptor, _):
                digest = hashlib.sha256()
                while chunk := os.read(descriptor, _CHUNK_BYTES):
                    digest.update(chunk)
            digests.append(digest.hexdigest())
        except OSError:
            digests.append(None)
        if time.monotonic() > deadline:
            break
    return Frame({"digests": digests})


def get_files(fields: Fields, payload: bytes) -> Frame:
    pieces: list[Fields] = []
    parts = []
    for path, offset, length in fields["spans"]:
        try:
            with _reading(path) as (descriptor, status):
                parts.append(_read(descriptor, length, offset))
        except OSError as error:
            pieces.append({"problem": error.strerror})
        else:
            size, version = status.st_size, _version(status)
            pieces.append({"data_bytes": len(parts[-1]), "size_bytes": size, "version": version})
    return Frame({"pieces": pieces}, b"".join(parts))


def read_window(fields: Fields, payload: bytes) -> Frame:
    """Some of a file, from an offset or after a number of lines."""
    with refusing(fields["path"]), _reading(fields["path"]) as (descriptor, status):
        offset = _after_lines(descriptor, fields["skip_lines"]) + fields["offset_bytes"]
        data = _read(descriptor, fields["length_bytes"], offset)
    answer = {"offset_bytes": offset, "size_bytes": status.st_size, "version": _version(status)}
    return Frame(answer, data)


def _after_lines(descriptor: int, count: int) -> int:
    offset = 0
    while count and (chunk := _read(descriptor, _CHUNK_BYTES, offset)):
        found = chunk.count(b"\n")
        if found >= count:
            return offset + len(chunk) - len(chunk.split(b"\n", count)[-1])
        count -= found
        offset += len(chunk)
    return offset


def resolve(fields: Fields, payload: bytes) -> Frame:
    """A path as the journal of changes has it: absolute, with no links among its parents."""
    path = os.path.abspath(os.path.join(HOMES["agent"], fields["path"]))
    parent = path if os.path.isdir(path) else os.path.dirname(path)
    real = os.path.join(os.path.realpath(parent), "" if parent == path else os.path.basename(path))
    return Frame({"path": os.fsencode(real.rstrip("/")).decode(errors="backslashreplace")})


def patch(fields: Fields, payload: bytes) -> Frame:
    """A unified diff from the payload to the file.

    It is made here because some inputs take very long, and that time should be the guest's own.
    """
    path, new = fields["path"], None
    with (
        refusing(path),
        suppress(FileNotFoundError, NotADirectoryError),
        _reading(path) as (descriptor, _),
    ):
        new = _read(descriptor, fields["max_bytes"] + 1, 0)
    old_name = os.fsencode("a" + path if fields["existed"] else "/dev/null")
    new_name = os.fsencode("/dev/null" if new is None else "b" + path)
    new = new or b""
    if max(len(new), len(payload)) > fields["max_bytes"]:
        raise RefusedError("too_large")
    if new != payload and b"\0" in new + payload:
        return Frame({}, b"Binary files %s and %s differ\n" % (old_name, new_name))
    sides = (io.BytesIO(payload).readlines(), io.BytesIO(new).readlines())
    lines = difflib.diff_bytes(difflib.unified_diff, *sides, old_name, new_name)
    ending = b"\n\\ No newline at end of file\n"
    text = b"".join(line if line.endswith(b"\n") else line + ending for line in lines)
    return Frame({}, text[: fields["max_bytes"]])


def put_files(fields: Fields, payload: bytes) -> Frame:
    start = 0
    for part in fields["parts"]:
        data = memoryview(payload)[start : start + part["data_bytes"]]
        start += len(data)
        path = os.path.abspath(part["path"])
        with refusing(path):
            if part["kind"] == "directory":
                os.makedirs(path, exist_ok=True)
                continue
            with _draft(path, fields["upload"]) as draft:
                if part["kind"] == "link":
                    _with_parents(draft, lambda: os.symlink(part["target"], draft))  # noqa: B023
                else:
                    _write(draft, part["offset_bytes"], data, part["mode"], part["mtime_ns"])
                if part["last"]:
                    if part["replaces"] is not None:
                        _require_version(path, part["replaces"])
                    os.replace(draft, path)
    return Frame({})


def remove_files(fields: Fields, payload: bytes) -> Frame:
    """Also each directory that this leaves empty, up to the one that is to be kept."""
    for path, version in fields["versions"].items():
        with refusing(path):
            _require_version(path, version)
            os.unlink(path)
        with suppress(OSError):
            while (path := os.path.dirname(path)).startswith(fields["keep"] + "/"):
                os.rmdir(path)
    return Frame({})


def _require_version(path: str, version: str) -> None:
    """A listing gives the version of a link itself, and `stat_path` that of what it leads to."""
    for follow_symlinks in (False, True):
        status = _status(path, follow_symlinks=follow_symlinks)
        if (_version(status) if status else "") == version:
            return
    raise RefusedError("file_changed", path)


def write_file(fields: Fields, payload: bytes) -> Frame:
    """One part of a file that takes the place of another as an editor's would.

    A link is followed, and the mode and owner stay. With a `version`, the file must still have it.
    """
    with refusing(fields["path"]):
        if fields["path"].endswith("/"):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        path = os.path.realpath(fields["path"])
        with _draft(path, fields["upload"]) as draft:
            old = _replaceable(path, fields["version"])
            _write(draft, fields["offset_bytes"], memoryview(payload), 0o600, None)
            if fields["last"]:
                if old is not None:
                    with suppress(PermissionError):
                        os.chown(draft, old.st_uid, old.st_gid)
                os.chmod(draft, stat.S_IMODE(old.st_mode) if old else 0o644)
                _replace(draft, path)
    return Frame({})


def _replaceable(path: str, version: str | None) -> os.stat_result | None:
    status = _status(path)
    if version is not None and (status is None or _version(status) != version):
        raise RefusedError("file_changed")
    if status is not None:
        _require_file(status)
        # A rename needs no permission on the file, and must not be a way round it.
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _replace(draft: str, path: str) -> None:
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # It is a mount of its own, as /etc/hosts is, and can only be written in place.
        with open(draft, "rb") as source, open(path, "wb") as target:
            target.write(source.read())
        os.unlink(draft)


def discard_upload(fields: Fields, payload: bytes) -> Frame:
    for path in (os.path.abspath(fields["path"]), os.path.realpath(fields["path"])):
        with suppress(OSError):
            os.unlink(_draft_path(path, fields["upload"]))
    return Frame({})


def _draft_path(path: str, upload: str) -> str:
    return os.path.join(os.path.dirname(path), UPLOAD_PREFIX + upload)


@contextmanager
def _draft(path: str, upload: str) -> Iterator[str]:
    """Where a file is put together, so that nobody sees part of it."""
    draft = _draft_path(path, upload)
    try:
        yield draft
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _with_parents(path: str, create: Callable[[], _T]) -> _T:
    try:
        return create()
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return create()


def _write(draft: str, offset: int, data: memoryview, mode: int, mtime_ns: int | None) -> None:
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    if offset == 0:
        descriptor = _with_parents(
            draft, lambda: os.open(draft, flags | os.O_CREAT | os.O_EXCL, 0o600)
        )
    else:
        os.chmod(draft, 0o600)
        descriptor = os.open(draft, flags)
    try:
        # After a rollback in the middle of an upload, the draft is shorter than the host thinks.
        if offset and os.fstat(descriptor).st_size != offset:
            raise RefusedError("file_changed")
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
        os.fchmod(descriptor, mode)
        if mtime_ns is not None:
            os.utime(descriptor, ns=(mtime_ns, mtime_ns))
    finally:
        os.close(descriptor)
