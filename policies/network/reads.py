"""Reads that use POST, and how each is told from the write that looks like it."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal

Api = Literal["git", "graphql", "npm"]
"""What a source serves beside plain downloads."""

BodyCheck = Callable[[bytes], bool]

# A batch of a hundred LFS objects takes about 10 KiB.
MAX_JUDGED_BYTES = 256 * 1024

_REPOSITORY = r"[\w.-]+/[\w.-]+"
# From the source's prefix. Nothing can be written at these, whatever the body says.
_ONLY_READ = {
    "git": re.compile(rf"{_REPOSITORY}/git-upload-pack"),
    "npm": re.compile(r"-/npm/v1/security/(advisories/bulk|audits(/quick)?)"),
}
# No name in GraphQL can be escaped, so a document without these words has only queries, whichever
# parser reads it. A text that has one can be passed as a variable.
_OTHER_OPERATIONS = re.compile(r"(?<![A-Za-z_])(mutation|subscription)(?![A-Za-z0-9_])")
_JSON = re.compile(rb"application/([\w.-]+\+)?json(; ?charset=utf-8)?", re.IGNORECASE)


def only_reads(api: Api | None, path: str) -> bool:
    """Whether any POST to `path`, which is from the source's prefix, is a read."""
    pattern = _ONLY_READ.get(api or "")
    return pattern is not None and pattern.fullmatch(path) is not None


def body_check(api: Api | None, path: str) -> BodyCheck | None:
    """For a path at which the body of a POST says whether it reads or writes."""
    if api == "git" and re.fullmatch(rf"{_REPOSITORY}/info/lfs/objects/batch", path):
        return _is_lfs_download
    return _is_query if api == "graphql" and path == "graphql" else None


def is_json(content_types: list[bytes], encodings: list[bytes]) -> bool:
    """By a request's headers. Taken for a form, a JSON text can say something else."""
    return len(content_types) == 1 and not encodings and bool(_JSON.fullmatch(content_types[0]))


def _is_lfs_download(body: bytes) -> bool:
    fields = _fields(body, {"operation", "transfers", "ref", "objects", "hash_algo"})
    return fields.get("operation") == "download"


def _is_query(body: bytes) -> bool:
    query = _fields(body, {"query", "variables", "operationName"}).get("query")
    return isinstance(query, str) and not _OTHER_OPERATIONS.search(query)


def _fields(body: bytes, known: set[str]) -> dict[str, Any]:
    """Empty unless every server would read it as this does."""
    if len(body) > MAX_JUDGED_BYTES:
        return {}
    try:
        pairs = json.loads(body.decode(), object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return {}
    fields = dict(pairs) if isinstance(pairs, tuple) else {}
    return fields if fields.keys() <= known and fields and len(fields) == len(pairs) else {}
