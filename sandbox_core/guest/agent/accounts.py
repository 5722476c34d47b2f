"""The machine's users."""

import os
from contextlib import suppress
from typing import NamedTuple

from .protocol import HOMES, USER_IDS, RefusedError
from .root import Root

_MAX_TABLE_BYTES = 4 * 1024 * 1024


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    groups: tuple[int, ...] = ()


# These work whatever has become of /etc/passwd.
BUILT_IN = {name: Account(name, uid, uid, HOMES[name]) for name, uid in USER_IDS.items()}


def look_up(root: Root, user: str) -> Account:
    """By name, or else by number."""
    if user in BUILT_IN:
        return BUILT_IN[user]
    with root:
        users, groups = _table("/etc/passwd", 7), _table("/etc/group", 4)
    found = [row for row in users if row[0] == user] or [row for row in users if row[2] == user]
    if not found or not found[0][3].isdecimal():
        raise RefusedError("unknown_user")
    name, _, uid, gid, _, home, _ = found[0]
    more = tuple(int(row[2]) for row in groups if name in row[3].split(","))
    return Account(name, int(uid), int(gid), home or "/", more)


def names_by_id() -> tuple[dict[int, str], dict[int, str]]:
    """Within the root. Of users, and of groups. The first name for an id counts."""
    users, groups = (
        {int(row[2]): row[0] for row in reversed(table)}
        for table in (_table("/etc/passwd", 7), _table("/etc/group", 4))
    )
    return users, groups


def _table(path: str, columns: int) -> list[list[str]]:
    data = b""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        data = file.read(_MAX_TABLE_BYTES) or b""
    rows = (line.split(":") for line in os.fsdecode(data).split("\n"))
    return [row for row in rows if len(row) == columns and row[2].isdecimal()]
