"""The format of records, and the hashes that chain them. No I/O.

A record is one line of ASCII JSON that ends with `prev`, the hash of the record before it, and
then `hash`. That is the SHA-256 of the line as it would be without its `hash` member.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Record = dict[str, Any]

PRUNED = "log_pruned"
_SEAL = re.compile(rb',"hash":"([0-9a-f]{64})"\}')
_SEAL_BYTES = len(',"hash":""}') + 64


class Head(NamedTuple):
    """A record's place in the chain."""

    seq: int
    hash: str


START = Head(0, "0" * 64)


class BrokenChainError(Exception):
    pass


def seal(fields: Mapping[str, Any], after: Head) -> tuple[bytes, Head]:
    record = {"seq": after.seq + 1, **fields, "prev": after.hash}
    body = json.dumps(record, separators=(",", ":")).encode()
    digest = hashlib.sha256(body).hexdigest()
    return body[:-1] + f',"hash":"{digest}"}}\n'.encode(), Head(after.seq + 1, digest)


def parse(line: bytes) -> Record | None:
    """None for a line that is no record. Its hash is not checked."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    shape = {"seq": int, "time": str, "event": str, "prev": str, "hash": str}
    if isinstance(record, dict) and all(type(record.get(k)) is kind for k, kind in shape.items()):
        return record
    return None


def head_of(record: Record) -> Head:
    return Head(record["seq"], record["hash"])


def verify(lines: Iterable[bytes], anchor: str | None = None) -> tuple[int, Head]:
    """Return how many records there are, and the last. Raises BrokenChainError.

    A chain alone cannot show that its end was cut off, or that all of it was written anew. An
    `anchor`, the hash of a record as it was noted elsewhere, shows both up to that record.
    """
    count, head, before_first = 0, START, START
    pruned: set[Head] = set()
    for line in lines:
        record = parse(line)
        if record is None:
            raise BrokenChainError(f"The line after record {head.seq} is not a record.")
        found = _SEAL.fullmatch(line[-_SEAL_BYTES:])
        digest = hashlib.sha256(line[:-_SEAL_BYTES] + b"}").hexdigest()
        if not found or found[1].decode() != digest:
            raise BrokenChainError(f"Record {record['seq']} has been changed.")
        before = Head(record["seq"] - 1, record["prev"])
        if not count:
            before_first = before
        elif before != head:
            raise BrokenChainError(f"Record {record['seq']} does not follow record {head.seq}.")
        if record["event"] == PRUNED:
            pruned.add(Head(int(record["through_seq"]), str(record["through_hash"])))
        if record["hash"] == anchor:
            anchor = None
        count, head = count + 1, head_of(record)
    if before_first != START and before_first not in pruned:
        raise BrokenChainError(
            f"The records up to {before_first.seq} are gone, and retention did not remove them."
        )
    if anchor is not None:
        raise BrokenChainError(
            "No record has that hash. The log has been cut short or rewritten, or retention has "
            "removed that record."
        )
    return count, head
