import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.shield import MAX_PARAMETER_CHARS, MAX_STRING_CHARS, Shield

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
both_modes = pytest.mark.parametrize("full_screen", [False, True])


def csi(names):
    return [f"\x1b[{name}" for name in names.split(",")]


def esc(names):
    return [f"\x1b{name}" for name in names.split(",")]


ALWAYS_ALLOWED = [
    *"é漢😀\n\r\t\b\a",
    *csi("m,0m,01;31m,;1m,38;5;8m,48;2;8;8;8m,38:2::1:2:3m,58:5:8m,4:3m,97;100m"),
    *csi("K,1K,2K,5C,D,12G,?25l,?25h"),
]
FULL_SCREEN_ONLY = [
    *"\x0b\x0c\x0e\x0f",
    *esc("7,8,D,E,H,M,=,>,(0,(B,)0"),
    *csi("A,2B,E,F,H,3;4H,;4f,5d,J,2J,2@,P,L,3M,4X,S,2T,1;24r,r,79b,I,Z,3g,s,u,4h,4l,2 q,6n"),
    *csi("?1h,?7l,?12;25h,?47h,?1049h,?1049l,?1006;1000h,?1004h,?2004h,?2026h"),
]
ALWAYS_DROPPED = [
    *"\x00\x05\x18\x7f\x84\x90\x9a\x9b\x9c\x9d",
    *esc("]52;c;aGk=\a,]0;title\x1b\\,]8;;x\x9c,]4;1;?\x18,P$qm\x1b\\,Pa\ab\nc\x1b\\"),
    *esc("_Gi=1\x1b\\,^x\x1b\\,Xx\x1b\\,Ptmux;\x1b\x1b]52;c;?\a\x1b\\"),
    *esc("c,Z,l,#8,%@, G,(A,\\"),
    *csi("21t,8;1;1t,i,5i,!p,c,>c,=c,>q,5n,?6n,6;5n,x,?1$p,1;1;1;1;1;1*y,?u"),
    *csi('>4;2m,?4m,>1u,0;59;1p,61"p,12l,2h,20h,?2l,?3h,?1001h,?2031h,?1049s,1;1;1;1;1T'),
    *csi("3J,03J,2;3J,?3J,99999b,8m,008m,8:1m,11m,38;8m,38;2;8m,58;5;8m"),
]


def shielded(data, full_screen):
    """The output for `data`, which must be the same when it arrives a byte at a time."""
    data = data.encode() if isinstance(data, str) else data
    whole = Shield(full_screen=full_screen).feed(data)
    shield = Shield(full_screen=full_screen)
    assert b"".join(shield.feed(bytes([byte])) for byte in data) == whole
    return whole.decode()


@both_modes
@pytest.mark.parametrize("control", ALWAYS_ALLOWED)
def test_allowed(control, full_screen):
    assert shielded(f"a{control}z", full_screen) == f"a{control}z"


@pytest.mark.parametrize("control", FULL_SCREEN_ONLY)
def test_allowed_only_on_a_full_screen(control):
    assert shielded(f"a{control}z", True) == f"a{control}z"
    assert shielded(f"a{control}z", False) == ("a\x1b[?25hz" if "25" in control else "az")


@both_modes
@pytest.mark.parametrize("control", ALWAYS_DROPPED)
def test_dropped(control, full_screen):
    assert shielded(f"a{control}z", full_screen) == "az"


@both_modes
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("\x1b[1;8;31mz", "\x1b[1;31mz"),
        ("\x1b[38;5;8;8mz", "\x1b[38;5;8mz"),
        ("\x1b[?3;25;1001lz", "\x1b[?25lz"),
        ("\x1b]0;unterminated\x1b[1mz", "\x1b[1mz"),
        ("a\x1b\x1b[21t]0;z", "a]0;z"),
        ("a\x1b[2\x051t", "a1t"),
        ("a\x1b[1\nz", "a\nz"),
        (b"a\x9b21t\xff", "a\ufffd21t\ufffd"),
        (b"a\xc2\x00\x9bz", "a\ufffd\ufffdz"),
        pytest.param("a\x1b]" + "x" * MAX_STRING_CHARS + "z", "az", id="endless string"),
        pytest.param("a\x1b[" + "1" * MAX_PARAMETER_CHARS + "2m", "a2m", id="endless CSI"),
    ],
)
def test_only_the_safe_part_is_kept(data, expected, full_screen):
    assert shielded(data, full_screen) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("plain\x1b[2J\x1b[?3h\x1b[8m\x1b[", ""),
        ("\x1b[31m\x1b[m\x1b[?25l\x1b[?25h\x1b[?1049h\x1b[?1049l\x1b[2;9r\x1b[r", ""),
        ("\x1b[38;5;0m", "\x1b[0m"),
        ("\x1b[?25l\x1b]unterminated", "\x1b[?25h"),
        ("\x1b[?1006;1000;2004h\x1b[?1006l", "\x1b[?1000l\x1b[?2004l"),
        ("\x1b)0\x0e\x1b=\x1b[4h\x1b[5 q", "\x0f\x1b)B\x1b>\x1b[0 q\x1b[4l"),
        ("\x1b[2;9r", "\x1b7\x1b[r\x1b8"),
        ("\x1b(0\x1b7\x1b(B\x1b8", "\x1b(B"),
        ("\x1b[31m\x1b[?1049h\x1b[m", "\x1b[?1049l\x1b[0m"),
    ],
)
def test_finish_undoes_what_was_left_changed(text, expected):
    shield = Shield(full_screen=True)
    shield.feed(text.encode())
    assert shield.finish() == expected.encode()
    assert shield.finish() == b""


def test_an_interlude_resets_the_modes_and_sets_them_again():
    shield = Shield(full_screen=True)
    shield.feed(b"\x1b[?1049;1000;2004h\x1b[?1000l\x1b[?25l")
    leaving, returning = shield.interlude()
    assert set(returning.split(b"\x1b")) == {b"", b"[?1049h", b"[?2004h", b"[?25l"}
    assert leaving == shield.finish() == b"\x1b[?1049l\x1b[?2004l\x1b[?25h"


@pytest.mark.parametrize(
    ("given", "kept"), [("", "1;23"), ("2;9", "2;9"), ("5", "5;23"), (";99", "1;23")]
)
def test_no_scrolling_region_passes_the_last_row(given, kept):
    shield = Shield(full_screen=True)
    shield.last_row = 23
    assert shield.feed(f"\x1b[{given}r".encode()) == f"\x1b[{kept}r".encode()


def test_finish_puts_tab_stops_back():
    shield = Shield(full_screen=True)
    shield.feed(b"\x1b[3g")
    assert shield.finish().startswith(b"\x1b7\x1b[3g\x1b[9G\x1bH\x1b[17G\x1bH")


PIECES = [*"\x1b[]P\\?;:01238mhlJnt ", "\x1b[", "\x1b[38;", "\x1b[?", "1" * MAX_PARAMETER_CHARS]
hostile = st.lists(
    st.sampled_from(ALWAYS_ALLOWED + FULL_SCREEN_ONLY + ALWAYS_DROPPED).map(str.encode)
    | st.sampled_from(PIECES).map(str.encode)
    | st.binary(max_size=3),
    min_size=5,
    max_size=40,
).map(b"".join)

HARMLESS = {
    False: re.compile(r"\x1b\[(?:[0-9:;]*[mCDGK`a]|\?25(?:;25)*[hl])"),
    True: re.compile(
        r"[\x0b\x0c\x0e\x0f]|\x1b(?:[78DEHM=>]|[()][0B])"
        r"|\x1b\[(?:[0-9:;]*[@A-IKLMPSTXZ`abdefgmrsu]|[012]?J|(?:4|\?[0-9;]+)[hl]|\d? q|6n)"
    ),
}


@both_modes
@seeded
@given(data=hostile, cuts=st.lists(st.integers(0, 200)))
def test_chunks_do_not_matter(data, cuts, full_screen):
    whole, cut = Shield(full_screen=full_screen), Shield(full_screen=full_screen)
    chunks = [data[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    assert b"".join(map(cut.feed, chunks)) == whole.feed(data)
    assert cut.finish() == whole.finish()


@both_modes
@seeded
@given(data=hostile)
def test_output_is_harmless_and_passes_again_unchanged(data, full_screen):
    shield = Shield(full_screen=full_screen)
    output = (shield.feed(data) + shield.finish()).decode()
    rest = HARMLESS[full_screen].sub("", output)
    assert not re.search(r"[\x00-\x06\x0b\x0c\x0e-\x1f\x7f-\x9f]", rest)
    assert shielded(output, full_screen) == output
