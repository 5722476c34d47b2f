import struct
import zlib

import pytest

from policies.output import image_type, looks_like_image


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + zlib.crc32(name + body).to_bytes(4)


def png(width=2, height=2, *, colour=0, interlace=0, pixel_bytes=None, extra=b""):
    header = struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, interlace)
    pixels = zlib.compress(bytes(pixel_bytes or (width + 1) * height))
    data = chunk(b"IDAT", pixels[:5]) + chunk(b"IDAT", pixels[5:])
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + extra + data + chunk(b"IEND")


def segment(code, body):
    return struct.pack(">BBH", 0xFF, code, len(body) + 2) + body


def jpeg(width=8, height=8, *, frames=1, scan=b"\x12\xff\x00\xff\xd0\x34"):
    frame = segment(0xC0, struct.pack(">BHHB", 8, height, width, 1) + b"\1\x11\0")
    tables = segment(0xDB, b"\0" + b"\1" * 64)
    start = segment(0xDA, b"\1\1\0\0\x3f\0")
    return b"\xff\xd8" + tables + frame * frames + start + scan + b"\xff\xd9"


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (png(), "image/png"),
        (png(8000, 20), "image/png"),
        (png(interlace=1, pixel_bytes=7), "image/png"),
        (png(colour=3, extra=chunk(b"PLTE", bytes(3)) + chunk(b"tEXt", b"a\0b")), "image/png"),
        (jpeg(8000, 8000), "image/jpeg"),
        (jpeg() + b"camera data", "image/jpeg"),
    ],
    ids=len,
)
def test_pictures_are_recognised(data, media_type):
    assert looks_like_image(data[:8])
    assert image_type(data) == media_type


MALFORMED = {
    "wide png": png(8001, 1),
    "empty png": png(0, 1),
    "too few pixels": png(pixel_bytes=5),
    "inflates too far": png(pixel_bytes=10**6),
    "no palette": png(colour=3),
    "unknown colour": png(colour=5),
    "unknown critical chunk": png(extra=chunk(b"EVIL")),
    "wrong checksum": png()[:-1] + b"\0",
    "data after the end": png() + b"x",
    "tall jpeg": jpeg(1, 8001),
    "no frame": jpeg(frames=0),
    "two frames": jpeg(frames=2),
    "empty scan": jpeg(scan=b""),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_magic_is_not_enough(name):
    assert looks_like_image(MALFORMED[name])
    assert image_type(MALFORMED[name]) is None


@pytest.mark.parametrize("data", [png(), jpeg()], ids=len)
def test_no_part_of_a_picture_is_one(data):
    assert not any(image_type(data[:end]) for end in range(len(data)))


def test_other_files_are_not_pictures():
    assert not looks_like_image(b"GIF89a")
    assert image_type(b"<svg/>") is None
