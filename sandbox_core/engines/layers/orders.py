"""What the daemon tells a layer server. A server outlives an upgrade, so orders can only be added.

Each is one message, of which the first byte is its kind. All but `UPDATE` get an `ANSWER`.
"""

import struct
from pathlib import Path

# These stand for the methods of `LayeredFile`. A failed `UPDATE` fails the next answered order.
UPDATE = b"u"
BEGIN_MERGE = b"b"
MERGE_STEP = b"m"
# To the directory that `outbox_of` names.
SAVE = b"s"
# Drop every page that a private mapping of the file has written, and the kernel's cache of it.
RELOAD = b"r"
PING = b"p"

# An `UPDATE` has any number of pieces: an offset, a length, and that many bytes.
PIECE = struct.Struct("<QI")
MAX_PIECE_BYTES = 64 * 1024
MAX_MESSAGE_BYTES = 1 + PIECE.size + MAX_PIECE_BYTES
# An errno or 0, and what the method returned.
ANSWER = struct.Struct("<I?")


def socket_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.socket")


def outbox_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.outbox")
