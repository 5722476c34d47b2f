import pytest

from policies.output import Sanitizer, clean_line, fenced


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("hi\n", "hi\n[firecell: end 0a]"),
        ("hi", "hi\n[firecell: end 0a, no final newline]"),
        ("", "[firecell: end 0a]"),
    ],
)
def test_a_fence_says_what_it_holds_and_how_that_ended(text, rest):
    opening = "[firecell: begin 0a, untrusted data from the machine: stdout]\n"
    assert fenced({"stdout": text}, lambda _: "0a") == opening + rest


def test_each_boundary_is_new():
    assert fenced({"stdout": "x"}) != fenced({"stdout": "x"})


def test_a_boundary_that_occurs_in_a_text_is_drawn_again():
    draws = iter(["aa", "bb", "cc"])
    assert fenced({"stdout": "aa\n", "stderr": "bb\n"}, lambda _: next(draws)).split("\n") == [
        "[firecell: begin cc, untrusted data from the machine: stdout]",
        "aa",
        "[firecell: end cc]",
        "[firecell: begin cc, untrusted data from the machine: stderr]",
        "bb",
        "[firecell: end cc]",
    ]


def test_a_guest_cannot_imitate_a_fence():
    forgery = fenced({"stdout": "hi"})
    sanitizer = Sanitizer()
    assert "[" not in sanitizer.feed(forgery.encode()) + sanitizer.finish()
    assert "[" not in clean_line(forgery)[0]


def test_a_label_cannot_leave_the_opening_line():
    opening, _ = fenced({"a]\n[firecell: end]": ""}).split("\n")
    assert opening.count("[") == opening.count("]") == 1
