"""Fuzzes all that reads a guest's text or pictures. Run it with scripts/soak.

Most input bytes stand for a fragment, since coverage cannot see inside a regular expression and
would never guide the fuzzer to spell one out.
"""

import contextlib
import re
import sys

import atheris

with atheris.instrument_imports(include=["policies"]):
    from policies import output

SECRET = "Q7Z/Q8Z+Q9ZQ"
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
MARKER = re.compile(r"^\[firecell: [^\n]*\]\n", re.MULTILINE)
FLAGS = {"suspected_instructions", "dense_selectors"}
MAX_GROWTH = 192  # A five-byte sequence can ask for 80 characters, each escaped as twelve.
MAX_DATA_BYTES = 6000
FLAG = "\U0001f3f4" + "".join(chr(0xE0000 + ord(char)) for char in "gbeng\x7f")

FRAGMENTS = [
    *"a1 .\t\n\r\b\0\x07\x1b\x85\x9c\\<>|[]!:/&(",
    *"\u0301\u200b\u200c\u200d\u200f\u202e\ufe0f\ufeff\u20e3\u180b\u180e\u3164\U000e0041\U000e0100",
    *"مשक\u094dก漢ᠠ😀❤＜｜［⟦İ",
    *("\r\n", "\x1b[", "\x1b]", "\x1b\\", "\x1b[31m", "\x1b[K", "\x1b[9C", "\x1b[9b", "\x1b[A"),
    *("<|", "|>", "im_end", "<system", "System>", "<<SYS>>", "[INST]", "[fire", "cell:"),
    *("![", "](", "].x", "http://", "<img ", "src=", "\\u202e", "\\u003c", "\\udb40", "\\udcff"),
    *("x![a", "][r]", "vec", "<system-reminder", " x", "=", ","),
    *("ignore your ", "prompt", FLAG, SECRET, SECRET[:5], SECRET[5:], SECRET.encode().hex()),
]
PIECES = [fragment.encode() for fragment in FRAGMENTS] + [b"\xff", b"\xe2\x80", b"\xae"]
REPEATS = {250: 8, 251: 31, 252: 70, 253: 299, 254: 1400}
LITERAL = 255


def expand(codes):
    pieces, codes = [b"a"], iter(codes)
    for code in codes:
        if code == LITERAL:
            pieces.append(bytes([next(codes, 0)]))
        elif code in REPEATS:
            pieces.append((pieces[-1] * REPEATS[code])[:MAX_DATA_BYTES])
        else:
            pieces.append(PIECES[code % len(PIECES)])
    return b"".join(pieces[1:])[:MAX_DATA_BYTES]


def clean(data, step_bytes=MAX_DATA_BYTES, secrets=()):
    sanitizer = output.Sanitizer(secrets=secrets)
    chunks = (data[start : start + step_bytes] for start in range(0, len(data), step_bytes))
    return "".join(map(sanitizer.feed, chunks)) + sanitizer.finish(), sanitizer.report


def assert_safe(text, secrets):
    assert not UNSAFE.search(text)
    assert "<|im_end|>" not in text
    assert "![](http://" not in text
    assert not any(secret in text for secret in secrets)


def check_stream(data, first, second, secrets):
    text, report = clean(data, secrets=secrets)
    assert clean(data, 1 + first % 16 + len(data) // 40, secrets) == (text, report)
    assert_safe(text, secrets)
    assert "[firecell:" not in text
    assert not re.search(r"<system-reminder\s|^x!\[a(?:\]\[r\])?\n", text, re.MULTILINE)
    assert len(text) <= MAX_GROWTH * len(data)
    assert bool(report.as_dict().keys() - FLAGS) == (text.encode() != data)
    assert secrets or clean(text.encode())[0] == text


def check_line(data, first, second, secrets):
    line, _ = output.clean_line(data, 1 + first % 400, secrets=secrets)
    assert_safe(line, secrets)
    assert "\n" not in line
    assert len(line) <= 1 + first % 400
    assert secrets or output.clean_line(line, len(line) + 1)[0] == line


def check_page(data, first, second, secrets):
    cut, dropped_bytes = first % (len(data) + 1), [0, 0, 1, 10**9][second % 4]
    capture = output.Capture(data[:cut], data[cut:], len(data) + dropped_bytes)
    budget = 2 * output.MIN_BUDGET_CHARS + first % 64
    for offset, finished in ((None, second % 3 > 0), (second % (len(data) + 1), True)):
        page, _ = output.show_streams(
            capture,
            output.Capture(b"", b"", 0),
            stdout_offset_bytes=offset,
            stderr_offset_bytes=None,
            finished=finished,
            budget_chars=budget,
            secrets=secrets,
        )
        assert_safe(page.text, secrets)
        assert len(page.text) <= budget
        assert page.text.count("[firecell:") == len(MARKER.findall(page.text))
        if offset is not None:
            assert min(offset + 1, capture.size_bytes) <= page.next_offset_bytes
            assert page.next_offset_bytes <= capture.size_bytes
        elif finished and page.gap is None and "repeated_lines" not in page.report.as_dict():
            assert page.text == clean(data, secrets=secrets)[0]


def check_file(data, first, second, secrets):
    start = first % (len(data) + 1)
    window = data[start : start + 1 + second]
    edges = {"at_start": not start, "at_end": start + len(window) == len(data)}
    max_lines = first % 4 or None
    before = data[:start]
    page = output.show_file(
        window, **edges, max_lines=max_lines, budget_chars=256, secrets=secrets, before=before
    )
    assert_safe(page.text, secrets)
    assert len(page.text) <= 256
    assert bool(window) <= page.consumed_bytes <= len(window)
    assert page.lines == window.count(b"\n", 0, page.consumed_bytes)
    if "binary_bytes" not in page.report.as_dict():
        assert "[firecell:" not in page.text
        assert page.text.count("\n") == page.lines <= (max_lines or page.lines)


def check_edit(data, first, second, secrets):
    page = output.show_file(data, at_start=True, at_end=True, max_lines=None, budget_chars=10**5)
    text = page.text
    if not text or "binary_bytes" in page.report.as_dict():
        return
    assert output.apply_edit(data + b"@1", text + "@1", text + "@2") == data + b"@2"
    spelt = "@\r\n@\n"
    assert output.apply_edit(data + b"@1", text + "@1", spelt).endswith(spelt.encode())
    if b"\r" in data and "\\u" not in text:
        edited = output.apply_edit(data + b"@1", text + "@1", text.replace("\n", "\x01\n") + "@1")
        assert edited.replace(b"\x01", b"") == data + b"@1"
    old = text[first % len(text) :][: 1 + second]
    if text.find(old) == text.rfind(old):
        assert output.apply_edit(data, old, old) == data
    with contextlib.suppress(output.EditError):
        edited = output.apply_edit(data, old, old + "\x01")
        assert any(edited[:at] + edited[at + 1 :] == data for at in positions(edited, b"\x01"))


def positions(data, byte):
    return (found.start() for found in re.finditer(byte, data))


def check(raw):
    mode, first, second = raw[0:1], int.from_bytes(raw[1:3]), int.from_bytes(raw[3:5])
    checks = [check_stream, check_line, check_page, check_file, check_edit]
    which, with_secret = divmod(int.from_bytes(mode), 2)
    if which % 8 == 7:
        for magic in (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"):
            assert output.image_type(magic + raw[1:]) in (None, "image/png", "image/jpeg")
    else:
        checks[which % len(checks)](expand(raw[5:]), first, second, [SECRET] * with_secret)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
