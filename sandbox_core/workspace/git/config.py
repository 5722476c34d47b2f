"""Git's own files: taking credentials out of them, and reading its settings.

A file with such a name may have come from a guest, and `re` cannot be interrupted, so every
expression here must take linear time.
"""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sandbox_core.workspace.paths import Parts, fold

# Any tool may keep a token in a section of its own, so the sections to keep are the ones listed.
_KEPT_SECTIONS = {
    *("core", "extensions", "index", "init", "sparse", "user"),
    *("remote", "branch", "submodule", "fetch", "pull", "push", "merge", "rebase"),
}
_DROPPED_KEY = re.compile(r"pass|token|secret|auth|key|header|cookie|proxy|command|helper")

_STATEMENT = re.compile(
    r"""
    [#;].*
    | (?P<header> \[ (?P<section> [\w-]++ ) (?: "(?:\\.|[^"\\\n])*" | [^]"\n] )* \] )
    | (?P<key> [A-Za-z][\w-]* ) [ \t]*
      (?: = (?P<value> (?: \\\r?\n | \\. | "(?:\\\r?\n|\\.|[^"\\\n])*" | [^"\\\n#;] )* ) )?
    | \S.*
    """,
    re.VERBOSE,
)
# A token may stand where the user's name does. Only ssh's, which is no secret, is kept.
_USERINFO = re.compile(r"(?<=://)(?:[^/\s:]*:\S*|(?<!ssh://)[^/\s]*)@")
# On this much of a word, `_USERINFO` never reads to the end only to fail.
_UP_TO_LAST_AT = re.compile(r"(?<!\S)\S*@")
# It matches a URL without a query too, so that none is read twice.
_QUERY = re.compile(r"(://[^\s?\"]*)(?:\?[^\s\"]*)?")
_FIRST_SECTION = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s++|[#;].*+)*+\[")
_ANY_SECTION = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[^\S\n]*+\[")
_FORMAT_VERSION = re.compile(rb"(?mi)^[^\S\n]*+repositoryformatversion\s*+=")

MAX_SCRUBBED_BYTES = 16 * 1024 * 1024

Scrubber = Callable[[bytes], bytes]


class Statement(NamedTuple):
    header: str
    section: str
    key: str
    value: str | None


def settings(config: bytes) -> Iterator[Statement]:
    """Values are as written, with their quotes. Sections and keys are in lower case."""
    header = section = ""
    for match in _STATEMENT.finditer(os.fsdecode(config.removeprefix(BOM_UTF8))):
        if match["header"]:
            header, section = match["header"], match["section"].lower()
        elif match["key"]:
            value = match["value"] and re.sub(r"\\\r?\n", "", match["value"]).strip()
            yield Statement(header, section, match["key"].lower(), value)


def scrubber_for(path: Parts, start: bytes) -> Scrubber | None:
    """What to pass a file through, if git may have put credentials in it."""
    *parents, name = map(fold, path)
    if name in (".gitconfig", "config.worktree"):
        return scrub_config
    # Source such as `config_test.go` may quote a repository's config, but does not begin as one.
    if name.startswith("config") and _FIRST_SECTION.match(start) and _FORMAT_VERSION.search(start):
        return scrub_config
    if name in (".gitmodules", ".lfsconfig", "fetch_head", "go.env"):
        return scrub_urls
    inside = next((parents[i:] for i, each in enumerate(parents) if each.endswith(".git")), None)
    if inside is None:
        return None
    if "config" in name and _ANY_SECTION.search(start):
        return scrub_config
    # A reflog records the arguments of `git pull URL`.
    return scrub_urls if "logs" in inside else None


def scrub_config(config: bytes) -> bytes:
    """Return `config` itself if there is nothing to take out. Comments may hold old tokens."""
    lines, header = [], ""
    changed = re.search(rb"[#;]", config) is not None
    for its_header, section, key, value in settings(config):
        if section not in _KEPT_SECTIONS or _DROPPED_KEY.search(key):
            changed = True
            continue
        if its_header != header:
            lines.append(header := its_header)
        lines.append(f"\t{key}" if value is None else f"\t{key} = {value}")
    kept = os.fsencode("\n".join(lines) + "\n")
    return scrub_urls(kept if changed or scrub_urls(kept) != kept else config)


def scrub_urls(content: bytes) -> bytes:
    text = _UP_TO_LAST_AT.sub(lambda word: _USERINFO.sub("", word[0]), os.fsdecode(content))
    return os.fsencode(_QUERY.sub(r"\1", text))
