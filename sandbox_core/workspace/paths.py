"""Paths, and the names that they are made of."""

import unicodedata
from functools import lru_cache

import regex

Parts = tuple[str, ...]
"""A relative path, as its names. The empty one is the root."""

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095

# Controls, line breaks, undecodable bytes and invisible characters, which would let one name pass
# for another in a terminal or a review. Persian, Hindi and emoji need the two joiners.
_UNSAFE = regex.compile(r"[/\ufffd\p{Cc}\p{Cs}\p{Zl}\p{Zp}]|(?![\u200c\u200d])\p{Cf}")
_IGNORABLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")


def joined(path: Parts) -> str:
    return "/".join(path)


def below(root: str, path: Parts) -> str:
    return f"{root.rstrip('/')}/{joined(path)}" if path else root


def can_name(path: str) -> bool:
    return is_utf8(path) and "\0" not in path and len(path.encode()) <= MAX_PATH_BYTES


def is_safe(name: str) -> bool:
    """Whether `name` names one entry of a directory, and reads as what it is."""
    if name in ("", ".", "..") or _UNSAFE.search(name):
        return False
    return len(name.encode()) <= MAX_NAME_BYTES


def is_utf8(text: str) -> bool:
    """Python gives undecodable bytes in a file's name as surrogates, which JSON cannot carry."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """One spelling for all the names that some filesystem would take for the same.

    A workspace may be a mount of a macOS or Windows disk. Those ignore case, some invisible
    characters, trailing dots and spaces, and a stream's name after a colon.
    """
    visible = _IGNORABLE.sub("", unicodedata.normalize("NFKC", name))
    return visible.upper().casefold().partition(":")[0].rstrip(". ")


def is_within(path: Parts, directory: Parts) -> bool:
    """On any filesystem, so use it to refuse and never to allow."""
    return len(path) >= len(directory) and all(
        fold(ours) == fold(theirs) for ours, theirs in zip(path, directory, strict=False)
    )
