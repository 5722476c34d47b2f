import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.output import last_screen
from policies.output._screen import MAX_COLUMNS, MAX_ROWS, MAX_SCROLLED_LINES

CASES = {
    "lines": ("one\r\ntwo\r\n", "one\ntwo"),
    "colours and queries": ("\x1b[1;38;5;8mred\x1b[0m\x1b[>1u\x1b[6n\x1b]0;title\x07", "red"),
    "a frame that is drawn again": ("done\r\n|\r\nwait\x1b[2K\x1b[1A\x1b[2K\x1b[Gok", "done\nok"),
    "cells in any order": ("\x1b[2;3Hb\x1b[1;1Ha\x1b[2;1Hc", "a\nc b"),
    "spaces by moving": ("a\x1b[2Cb\tc", "a  b    c"),
    "a wide character": ("日本x\x1b[5Gy", "日本y"),
    "the other screen": ("shell\r\n\x1b[?1049hfull", "full"),
    "erasing below": ("a\r\nbc\r\nd\x1b[2;2H\x1b[J", "a\nb"),
    "history above a prompt": ("\x1b[3;1H>\x1b[1;2r\x1b[1;1Ha\r\nb\r\nc\x1b[r", "a\nb\nc\n>"),
    "making room above": ("a\x1b[1;1H\x1bMb", "b\na"),
    "deleting a line": ("a\r\nb\r\nc\x1b[2;1H\x1b[M", "a\nc"),
    "a saved cursor": ("a\x1b7\r\nb\x1b8c", "ac\nb"),
}


@pytest.mark.parametrize(("printed", "shown"), CASES.values(), ids=CASES)
def test_a_screen_has_what_a_terminal_would(printed, shown):
    assert last_screen(printed.encode()) == shown


def test_a_flood_leaves_its_last_lines():
    lines = last_screen(b"".join(b"%d\r\n" % each for each in range(5000))).split("\n")
    assert lines[-1] == "4999"
    assert MAX_SCROLLED_LINES < len(lines) <= MAX_SCROLLED_LINES + MAX_ROWS


NUMBERS = st.sampled_from(["", "0", "1", "2", "3", "30", "999", "9" * 9, "9" * 200])
SEQUENCES = st.builds(
    "\x1b[{};{}{}".format, NUMBERS, NUMBERS, st.sampled_from("@ABCDEFGHJKLMPSTXdr")
)


@given(st.lists(SEQUENCES | st.text(max_size=5) | st.sampled_from(["\n", "\x1bM", "\x1b8"])))
def test_any_output_gives_a_bounded_screen_with_no_escape(parts):
    lines = last_screen("".join(parts).encode()).split("\n")
    assert len(lines) <= MAX_SCROLLED_LINES + MAX_ROWS
    assert all(len(line) <= MAX_COLUMNS and "\x1b" not in line for line in lines)
