"""Tokens that are a segment of a mirror's path, and the aliases that guests see instead."""

import hashlib
import re

_MIN_TOKEN_CHARS = 16
# What people name a repository with: words, short numbers, the like of k8s, and a snapshot's time.
_WORD = re.compile(
    r"(?:[A-Z]?[a-z]{1,19}(?:[A-Z][a-z]{2,19})*|[A-Z]{1,8}|)\d{0,8}|[a-z]\d\d?[a-z]|\d{8}T\d{6}Z"
)


def tokens_in(path: str) -> tuple[str, ...]:
    """No setting says which segment is a secret, so any long one that is not words counts."""
    return tuple(
        segment
        for segment in path.split("/")
        if len(segment) >= _MIN_TOKEN_CHARS
        and not all(map(_WORD.fullmatch, re.split(r"[-_.@+]|%20|%40", segment)))
    )


def alias(token: str) -> str:
    """As long as the token, so that no offset moves, and the same in every daemon."""
    return f"hidden{hashlib.shake_128(token.encode()).hexdigest(len(token))}"[: len(token)]


def hide(text: str, tokens: tuple[str, ...]) -> str:
    for token in tokens:
        text = text.replace(token, alias(token))
    return text
