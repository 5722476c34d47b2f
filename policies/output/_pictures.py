"""Whether bytes from a guest are a picture that a client can be handed.

A malformed or huge image can make a model's API refuse the whole conversation, so the container is
walked to its end. No pixel is looked at: a picture can still show words.
"""

import re
import struct
import zlib
from collections.abc import Iterator

MAX_SIDE_PIXELS = 8000
INFLATE_STEP_BYTES = 64 * 1024

_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_JPEG_MAGIC = b"\xff\xd8\xff"

# https://www.w3.org/TR/png-3/#11IHDR
_PNG_HEADER = struct.Struct(">IIBBBBB")
_PNG_CHUNK_START = struct.Struct(">I4s")
_PNG_CRC_BYTES = 4
_PNG_PALETTE = 3
_PNG_CHANNELS_AND_DEPTHS = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    _PNG_PALETTE: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
# By interlace method, the first column and row of each pass, and its steps.
_PNG_PASSES = {
    0: ((0, 0, 1, 1),),
    1: (
        (0, 0, 8, 8),
        (4, 0, 8, 8),
        (0, 4, 4, 8),
        (2, 0, 4, 4),
        (0, 2, 2, 4),
        (1, 0, 2, 2),
        (0, 1, 1, 2),
    ),
}

# ITU-T T.81, annex B.
_JPEG_FRAME = struct.Struct(">BHHB")
_JPEG_FRAMES = b"\xc0\xc1\xc2"  # Baseline, extended and progressive: what every decoder reads.
_JPEG_TABLES_AND_NOTES = b"\xc4\xdb\xdd\xfe" + bytes(range(0xE0, 0xF0))
_JPEG_QUANTIZATION, _JPEG_SCAN, _JPEG_END = 0xDB, 0xDA, 0xD9
_JPEG_MARKER = re.compile(rb"\xff++(.)", re.DOTALL)
_JPEG_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")


def looks_like_image(start: bytes) -> bool:
    """By the first eight bytes of a file."""
    return start.startswith((_PNG_MAGIC, _JPEG_MAGIC))


def image_type(data: bytes) -> str | None:
    """The media type of a whole, well-formed PNG or JPEG of a sane size, else None.

    A PNG is inflated, in bounded memory, which can take a second. Keep this off an event loop.
    """
    try:
        if data.startswith(_PNG_MAGIC):
            _check_png(data)
            return "image/png"
        if data.startswith(_JPEG_MAGIC):
            _check_jpeg(data)
            return "image/jpeg"
    except (ValueError, struct.error, zlib.error):
        pass
    return None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("a malformed picture")


def _check_size(width: int, height: int) -> None:
    _require(0 < width <= MAX_SIDE_PIXELS and 0 < height <= MAX_SIDE_PIXELS)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """All but IEND, which has to end the data."""
    start = len(_PNG_MAGIC)
    while True:
        size_bytes, name = _PNG_CHUNK_START.unpack_from(data, start)
        body_start = start + _PNG_CHUNK_START.size
        body = data[body_start : body_start + size_bytes]
        start = body_start + size_bytes + _PNG_CRC_BYTES
        crc = zlib.crc32(name + body).to_bytes(_PNG_CRC_BYTES)
        _require(name.isalpha() and data[start - _PNG_CRC_BYTES : start] == crc)
        if name == b"IEND":
            _require(start == len(data))
            return
        yield name, body


def _check_png(data: bytes) -> None:
    chunks = _png_chunks(data)
    name, header = next(chunks, (b"", b""))
    _require(name == b"IHDR")
    width, height, depth, colour, compression, filtering, interlace = _PNG_HEADER.unpack(header)
    _check_size(width, height)
    channels, depths = _PNG_CHANNELS_AND_DEPTHS.get(colour, (0, ()))
    _require(depth in depths and compression == filtering == 0 and interlace in _PNG_PASSES)

    missing_bytes = 0
    for left, top, across, down in _PNG_PASSES[interlace]:
        if columns := len(range(left, width, across)):
            row_bytes = 1 + (columns * channels * depth + 7) // 8
            missing_bytes += row_bytes * len(range(top, height, down))

    inflater, needs_palette = zlib.decompressobj(), colour == _PNG_PALETTE
    for name, body in chunks:
        if name == b"PLTE":
            needs_palette = False
        elif name == b"IDAT":
            _require(not needs_palette)
            missing_bytes -= _inflated_bytes(inflater, body, missing_bytes)
        else:
            _require(name[:1].islower())  # A capital says that a decoder must understand it.
    _require(inflater.eof and missing_bytes == 0)


def _inflated_bytes(inflater: "zlib._Decompress", body: bytes, max_bytes: int) -> int:
    total_bytes = 0
    for start in range(0, len(body), INFLATE_STEP_BYTES):
        _require(not inflater.eof)
        rest = body[start : start + INFLATE_STEP_BYTES]
        while piece := inflater.decompress(rest, INFLATE_STEP_BYTES):
            total_bytes, rest = total_bytes + len(piece), inflater.unconsumed_tail
            _require(total_bytes <= max_bytes)
    return total_bytes


def _check_jpeg(data: bytes) -> None:
    """What follows the end marker is allowed, since cameras put data there."""
    start, seen = len(b"\xff\xd8"), set[int]()
    while marker := _JPEG_MARKER.match(data, start):
        code, has_frame = ord(marker[1]), not seen.isdisjoint(_JPEG_FRAMES)
        if code == _JPEG_END:
            _require(_JPEG_SCAN in seen)
            return
        (size_bytes,) = struct.unpack_from(">H", data, marker.end())
        start = marker.end() + size_bytes
        body = data[marker.end() + 2 : start]
        _require(len(body) == size_bytes - 2)
        if code in _JPEG_FRAMES:
            precision, height, width, components = _JPEG_FRAME.unpack_from(body)
            _check_size(width, height)
            _require(not has_frame and precision == 8 and components in (1, 3, 4))
            _require(len(body) == _JPEG_FRAME.size + 3 * components)
        elif code == _JPEG_SCAN:
            _require(has_frame and _JPEG_QUANTIZATION in seen)
            _require(body and len(body) == 4 + 2 * body[0])
            end = _JPEG_END_OF_SCAN.search(data, start)
            _require(end and end.start() > start)
            start = end.start() if end else len(data)
        else:
            _require(code in _JPEG_TABLES_AND_NOTES)
        seen.add(code)
    raise ValueError("a malformed picture")
