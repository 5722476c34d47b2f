import hashlib
import random

import pytest

from policies.output import MIN_BUDGET_CHARS, Capture, PageGap, Sanitizer, show_streams
from tests.support.pages import show

KEPT_BYTES = 512 * 1024
NUMBERED = b"".join(b"line %d\n" % number for number in range(5000))
NOISE = random.Random(0).randbytes(5000)


def whole(data):
    return Capture(data[:7], data[7:], len(data))


def page_of(data, offset=None, budget=1000, finished=True):
    capture = data if isinstance(data, Capture) else whole(data)
    return show(capture, offset_bytes=offset, budget_chars=budget, finished=finished)


def pages_of(capture, budget=1000):
    pages = [page_of(capture, 0, budget)]
    while pages[-1].next_offset_bytes < capture.size_bytes:
        pages.append(page_of(capture, pages[-1].next_offset_bytes, budget))
    return pages


def test_a_long_stream_shows_both_ends_and_says_where_the_rest_is():
    page = page_of(NUMBERED)
    start, size = page.gap.offset_bytes, page.gap.size_bytes
    marker = f"[firecell: {size} bytes not shown; read from offset {start}]\n"
    head, tail = NUMBERED[:start].decode(), NUMBERED[start + size :].decode()
    assert page.text == head + marker + tail
    assert head.endswith("\n")
    assert tail.startswith("line ")
    assert min(len(head), len(tail)) > 450
    assert page.next_offset_bytes == len(NUMBERED)
    assert page.report.as_dict() == {"omitted_bytes": size}


def test_pages_end_at_line_ends():
    pages = pages_of(whole(NUMBERED))
    assert "".join(page.text for page in pages) == NUMBERED.decode()
    assert all(page.text.endswith("\n") and not page.report for page in pages)


def test_a_long_line_is_cut_between_characters_and_sequences():
    data = "\x1b[31mก😀\x1b]0;title\x1b\\".encode() * 2000
    assert "".join(page.text for page in pages_of(whole(data), 301)) == "ก😀" * 2000
    head, marker, tail = page_of(data).text.split("\n")
    assert set(head) == set(tail) == set("ก😀")
    assert marker.startswith("[firecell: ")


@pytest.mark.parametrize("unit", ["👨\u200d👩\u200d👧 ", "می\u200cخواهم", "❤\ufe0f.."], ids=len)
def test_a_page_cut_costs_no_joiner(unit):
    pages = pages_of(whole((unit * 900).encode()), 301)
    assert "".join(page.text for page in pages) == unit * 900


def test_paging_passes_a_sequence_longer_than_the_page():
    data = b"\x1b]" + b"p" * 5000 + b"\x07" + b"x" * 900
    assert "".join(page.text for page in pages_of(whole(data), 300)) == "x" * 900


def test_the_gap_says_how_much_was_not_kept():
    page = page_of(Capture(NUMBERED, NUMBERED, 10**10))
    gap = page.gap
    assert gap.dropped_bytes == 10**10 - 2 * len(NUMBERED)
    assert (
        f"\n[firecell: {gap.size_bytes} bytes not shown, of which {gap.dropped_bytes} were not "
        f"kept; read from offset {gap.offset_bytes}]\n"
    ) in page.text
    assert page.next_offset_bytes == 10**10


def test_paging_steps_over_what_was_not_kept():
    first, second = pages_of(Capture(b"start\n", b"end\n", 110))
    assert (first.text, first.gap) == ("start\n", None)
    assert second.text == "[firecell: 100 bytes at offset 6 were not kept]\nend\n"
    assert second.gap == PageGap(6, 100, 100)
    assert second.report.as_dict() == {"dropped_bytes": 100}


@pytest.mark.parametrize(
    ("offset", "text"), [(-5, "é!"), (1, "é!"), (6, "!"), (13, "!"), (15, ""), (10**30, "")]
)
def test_any_offset_is_safe(offset, text):
    page = page_of("é\x1b]0;hidden\x1b\\!".encode(), offset)
    assert (page.text, page.next_offset_bytes) == (text, 15)


@pytest.mark.parametrize("offset", [None, 0])
@pytest.mark.parametrize(
    "rest", [b"", b"\xe2\x82", b"\x1b", b"\x1b[3", b"\x1b]0;\xc3", b"\x1bPa\x1b"]
)
def test_a_running_stream_shows_its_prompt_and_holds_back_what_is_incomplete(offset, rest):
    page = page_of(b">>> " + rest, offset, finished=False)
    assert (page.text, page.next_offset_bytes, page.report.as_dict()) == (">>> ", 4, {})


def test_a_finished_stream_holds_nothing_back():
    page = page_of(b"a\x1b[")
    assert (page.text, page.next_offset_bytes) == ("a\\u001b[", 3)


def test_a_flood_of_one_line_is_folded():
    page = page_of(b"start\n" + b"y\n" * 400_000 + b"error\n")
    assert page.text == "start\ny\n[firecell: previous line repeated 399999 more times]\nerror\n"
    assert (page.report.as_dict(), page.gap) == ({"repeated_lines": 399_999}, None)


def test_a_run_in_the_tail_does_not_take_in_the_end_of_another_line():
    page = page_of(NUMBERED + b"why\n" + b"y\n" * 5000)
    assert page.text.endswith("\nwhy\ny\n[firecell: previous line repeated 4999 more times]\n")


def test_a_long_progress_bar_fits_as_its_last_frame():
    data = b"".join(b"\r%5d of 9999" % number for number in range(10_000)) + b"\n"
    page = page_of(data)
    assert (page.text, page.gap) == (" 9999 of 9999\n", None)


def test_binary_output_is_summarised():
    page = page_of(NOISE)
    assert page.text == (
        f"[firecell: 5000 bytes of binary output, sha256 {hashlib.sha256(NOISE).hexdigest()}; "
        "read from offset 0 to see it escaped]\n"
    )
    assert (page.report.as_dict(), page.gap) == ({"binary_bytes": 5000}, PageGap(0, 5000, 0))


def test_a_summary_says_when_its_hash_covers_only_the_head():
    page = page_of(Capture(NOISE, b"\0" * 99, 2**64), budget=MIN_BUDGET_CHARS)
    assert f"sha256 of the first 5000 {hashlib.sha256(NOISE).hexdigest()}" in page.text
    assert len(page.text) <= MIN_BUDGET_CHARS


def test_text_among_binary_output_can_be_read_by_offset():
    assert pages_of(whole(NOISE + b"\nerror\n"))[-1].text.endswith("error\n")


@pytest.mark.parametrize(
    "data",
    [b"./src/a.py\0" * 20, "déjà vu, café. ".encode("latin-1") * 20, "ที่".encode() * 9000, b"\0\1"],
    ids=["print0", "latin-1", "thai", "short"],
)
def test_text_is_not_taken_for_binary(data):
    assert "binary_bytes" not in page_of(data).report.as_dict()


@pytest.mark.parametrize("unit", [NUMBERED, b"x", b"\x1b[31mred\x1b[0m %d\r\n\n"], ids=len)
@pytest.mark.parametrize("offset", [None, 100_000])
def test_the_work_follows_the_budget(unit, offset, monkeypatch):
    assert bytes_cleaned(unit, offset, monkeypatch) < KEPT_BYTES // 8


@pytest.mark.parametrize("unit", [b"abcdefghijklmnop\r", b"\x1b]0;window title\x07"], ids=len)
def test_hostile_input_is_cleaned_about_once(unit, monkeypatch):
    assert bytes_cleaned(unit, None, monkeypatch, end=b"x" * 20_000) < 1.2 * KEPT_BYTES


def bytes_cleaned(unit, offset, monkeypatch, end=b""):
    sizes = []
    feed = Sanitizer.feed

    def counting(self, data, **options):
        sizes.append(len(data))
        return feed(self, data, **options)

    monkeypatch.setattr(Sanitizer, "feed", counting)
    page_of(unit * (KEPT_BYTES // len(unit)) + end, offset)
    return sum(sizes)


def both(stdout, stderr, **options):
    return show_streams(
        whole(stdout),
        whole(stderr),
        stdout_offset_bytes=None,
        stderr_offset_bytes=None,
        finished=True,
        **options,
    )


def test_two_long_streams_share_the_budget_evenly():
    assert all(4900 < len(page.text) < 5100 for page in both(NUMBERED, NUMBERED))


def test_a_short_stream_leaves_its_share_to_the_other():
    for short, long in (both(b"oops\n", NUMBERED), both(NUMBERED, b"oops\n")[::-1]):
        assert short.text == "oops\n"
        assert 9900 < len(long.text) <= 9995


def test_streams_that_fit_together_are_whole():
    for short, long in (
        both(b"\x1b[mok", NUMBERED[:9998]),
        both(NUMBERED[:9998], b"\x1b[mok")[::-1],
    ):
        assert (short.text, long.text) == ("ok", NUMBERED[:9998].decode())


def test_a_budget_too_small_for_a_marker_is_refused():
    with pytest.raises(ValueError, match="at least 512"):
        both(b"", b"", budget_chars=511)


def test_a_capture_cannot_overlap_itself():
    with pytest.raises(ValueError, match="cannot have a head"):
        Capture(b"ab", b"bc", 3)
