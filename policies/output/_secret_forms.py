"""The spellings in which a program is likely to print a secret by accident."""

import base64
import json
import re
from collections.abc import Iterator
from urllib.parse import quote_from_bytes

# A shorter piece of a secret, or of an encoding of it, would be found in innocent text.
MIN_PIECE_CHARS = 8

# Where `xxd -p`, `openssl base64` and `base64` break their lines.
_HEX_COLUMNS = (60,)
_BASE64_COLUMNS = (64, 76)
# What is left unencoded by most libraries, in paths, and by JavaScript.
_PERCENT_SAFE = ("", "/", "!*'()")
_PERCENT_ESCAPE = re.compile(r"%[0-9A-F]{2}")
_LINE_END = re.compile(r"[\r\n]+")


def forms_of(secret: str) -> set[str]:
    """None holds a line end, since output is cleaned a line at a time."""
    lines = {line for line in _LINE_END.split(secret) if line}
    data = secret.encode("utf-8", "surrogatepass")
    encoded = {*_hex(data), *_base64(data), *_percent(data), json.dumps(secret)[1:-1]}
    return (_long_enough(lines) or lines) | _long_enough(encoded)


def _long_enough(forms: set[str]) -> set[str]:
    return {form for form in forms if len(form) >= MIN_PIECE_CHARS}


def _with_lines(form: str, widths: tuple[int, ...]) -> Iterator[str]:
    yield form
    for width in widths:
        yield from (form[start : start + width] for start in range(0, len(form), width))


def _hex(data: bytes) -> Iterator[str]:
    yield data.hex().upper()
    yield from _with_lines(data.hex(), _HEX_COLUMNS)


def _base64(data: bytes) -> Iterator[str]:
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        whole = encode(data).decode()
        yield from (whole, whole.rstrip("="))
        # Inside a longer text, as in Basic auth, it can start at any of three bytes of a group.
        # The characters at its two ends then depend on its neighbours too, and are left out.
        for shift in range(3):
            first, last = (shift * 8 + 5) // 6, (shift + len(data)) * 8 // 6
            core = encode(bytes(shift) + data).decode()[first:last]
            yield from _with_lines(core, () if shift else _BASE64_COLUMNS)


def _percent(data: bytes) -> Iterator[str]:
    forms = [quote_from_bytes(data, safe) for safe in _PERCENT_SAFE]
    forms += [form.replace("%20", "+") for form in forms]
    forms.append("".join(f"%{byte:02X}" for byte in data))
    for form in set(forms):
        yield form
        yield _PERCENT_ESCAPE.sub(lambda found: found[0].lower(), form)
