import base64
from urllib.parse import quote, quote_plus

import pytest

from policies.output import REDACTED, Capture, Sanitizer, clean_line, show_file, show_streams
from tests.support.pages import show

# Capitals only, which nothing else in these pages has, so that any leaked character is noticed.
SECRET = "QWERTYUIOP/ASDFGHJKL+ZXCVBNM"
RAW = SECRET.encode()
COLOURED = RAW[:9] + b"\x1b[01;31m\x1b[K" + RAW[9:15] + b"\x1b[m" + RAW[15:]


def clean(data, *secrets):
    whole, bytewise = Sanitizer(secrets=secrets), Sanitizer(secrets=secrets)
    text = whole.feed(data) + whole.finish()
    assert "".join(bytewise.feed(bytes([byte])) for byte in data) + bytewise.finish() == text
    assert bytewise.report == whole.report
    return text


def page_of(data, offset=None, *, finished=True):
    capture = data if isinstance(data, Capture) else Capture(data, b"", len(data))
    return show(capture, offset_bytes=offset, budget_chars=256, finished=finished, secrets=[SECRET])


def file_page(data, **options):
    options = {"at_start": True, "at_end": True, "secrets": [SECRET]} | options
    return show_file(data, max_lines=None, budget_chars=256, **options)


def leaks(text):
    return bool(set(text) & set(SECRET))


@pytest.mark.parametrize(
    "form",
    [
        RAW,
        COLOURED,
        "\u200b".join(SECRET).encode(),
        base64.b64encode(RAW),
        base64.urlsafe_b64encode(RAW).rstrip(b"="),
        RAW.hex().encode(),
        RAW.hex().upper().encode(),
        quote(SECRET).encode(),
        quote_plus(SECRET).encode(),
        quote_plus(SECRET).replace("%2F", "%2f").replace("%2B", "%2b").encode(),
    ],
    ids=range(10),
)
def test_each_form_is_redacted(form):
    assert clean(b"a " + form + b" b", SECRET) == f"a {REDACTED} b"


@pytest.mark.parametrize("user", [b"x:", b"xy:", b"xyz:"])
def test_base64_is_found_inside_a_longer_text(user):
    before, after = clean(base64.b64encode(user + RAW + b"\n"), SECRET).split(REDACTED)
    assert len(before) <= 6
    assert len(after) <= 5


def test_wrapped_base64_and_secrets_of_several_lines_are_redacted():
    assert clean(base64.encodebytes(RAW * 3), SECRET * 3) == f"{REDACTED}\n" * 2
    key = "{\nfirst line\nsecond line\n}"
    assert clean(key.replace("\n", "\r\n").encode(), key) == f"{{\n{REDACTED}\n{REDACTED}\n}}"


def test_secrets_that_overlap_leave_nothing():
    assert clean(b"abcdefghi", "abcdef", "defghi") == REDACTED
    assert clean(b"a" * 2000, "aaaa") == REDACTED


def test_an_empty_secret_is_ignored_and_a_bare_string_is_refused():
    assert clean(b"abc", "") == "abc"
    with pytest.raises(TypeError, match="not one string"):
        Sanitizer(secrets=SECRET)


def test_every_way_in_redacts_and_reports():
    capture = Capture(RAW[:5], RAW[5:], len(RAW))
    offsets = {"stdout_offset_bytes": None, "stderr_offset_bytes": 0}
    streams = show_streams(capture, capture, **offsets, finished=True, secrets=[SECRET])
    results = [(page.text, page.report) for page in (*streams, page_of(RAW), file_page(RAW))]
    for text, report in (*results, clean_line(RAW, 12, secrets=[SECRET])):
        assert (text, report.as_dict()) == (REDACTED, {"secrets": 1})


@pytest.mark.parametrize("form", [RAW, COLOURED], ids=len)
def test_no_cut_of_a_stream_shows_a_piece(form):
    data = b"key: " + form + b" ok"
    for cut in range(len(data)):
        assert not leaks(page_of(data, cut).text)
        first = page_of(data[:cut], 0, finished=False)
        assert first.text + page_of(data, first.next_offset_bytes).text == f"key: {REDACTED} ok"
        assert not leaks(page_of(Capture(data[:cut], data[cut:], 10**6)).text)


@pytest.mark.parametrize("form", [RAW, COLOURED], ids=len)
def test_no_page_cut_shows_a_piece(form):
    for padding in range(60):
        data = b"." * padding + (form + b"...") * 40 + b"." * padding
        assert not leaks(page_of(data).text)
        assert not leaks(page_of(data, 0).text)


def test_a_guess_at_the_start_of_a_secret_is_treated_like_any_word():
    right, wrong = (page_of(b"key: " + guess, finished=False) for guess in (b"QWE", b"QWX"))
    assert right == wrong
    assert page_of(b"key: QWE").text == "key: QWE"


def test_no_cut_of_a_file_shows_a_piece():
    data = b"key: " + RAW + b" ok"
    for cut in range(1, len(data)):
        assert not leaks(file_page(data[:cut], at_end=False).text)
        assert not leaks(file_page(data[cut:], at_start=False, before=data[:cut]).text)
        assert not leaks(file_page(b"." * (230 + cut) + RAW + b"...").text)
    assert not leaks(file_page(b"\r" + RAW[:9], at_end=False).text)
    for cut in range(len(RAW) - 3):
        page = file_page(RAW[cut:] + b" ok", at_start=False, before=RAW[:cut])
        assert page.text == f"{REDACTED} ok"


def test_a_file_answers_no_guess_when_what_came_before_is_known():
    assert file_page(RAW[9:], at_start=False, before=b"").text == SECRET[9:]
