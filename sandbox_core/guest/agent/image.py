"""What an image says of itself, and what must be added to one that was made for containers."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from .protocol import HOMES, IMAGE_SETTINGS, TOOLS, USER_IDS

_BASH = "/bin/bash"


class Image(NamedTuple):
    env: dict[str, str]
    cwd: str | None
    systemd: bool


def read_settings(image_root: str) -> Image:
    try:
        with open(image_root + IMAGE_SETTINGS, "rb") as file:
            settings = json.load(file)
    except FileNotFoundError:
        settings = {}
    return Image(settings.get("env", {}), settings.get("cwd"), settings.get("systemd", False))


def find_bash() -> str:
    """In the user's root."""
    return _BASH if os.access(_BASH, os.X_OK) else f"{TOOLS}/bash"


def add_missing(image: Image) -> None:
    """In the user's root: the two users, their homes, and the usual directories."""
    for path, mode, user in (
        ("/etc", 0o755, "root"),
        ("/tmp", 0o1777, "root"),  # noqa: S108
        (HOMES["root"], 0o700, "root"),
        (HOMES["agent"], 0o700, "agent"),
        (image.cwd or "/", 0o755, "agent"),
    ):
        with suppress(OSError):  # Most often because it is there.
            os.makedirs(path)
            os.chmod(path, mode)
            os.chown(path, USER_IDS[user], USER_IDS[user])
    for user, uid in USER_IDS.items():
        _add_entry("/etc/passwd", user, f"*:{uid}:{uid}::{HOMES[user]}:{find_bash()}")
        _add_entry("/etc/group", user, f"x:{uid}:")


def _add_entry(path: str, name: str, fields: str) -> None:
    """First, since the image may have another name for the same id."""
    entries = b""
    with suppress(OSError), open(path, "rb") as file:
        entries = file.read()
    if f"\n{name}:".encode() not in b"\n" + entries:
        with suppress(OSError), open(path, "wb") as rewritten:
            rewritten.write(f"{name}:{fields}\n".encode() + entries)
