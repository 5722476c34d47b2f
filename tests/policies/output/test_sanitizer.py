import json

import pytest

from policies.output import Capture, Report, Sanitizer, clean_line, show

CLEAN_TEXTS = [
    "",
    "no final newline",
    "def f(x):\n\treturn x[1:]  \n\n\n",
    '{"a": [1, 2], "b": "\\u001b[0m", "firecell": {"c": ["firecell: x"]}}\n',
    "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-old \n+new\n\\ No newline at end of file\n",
    r"print('\x1b[31m') `ls` <b>&amp;</b> x² ［ａ］",
    "[firecell]\n[file: a] [firecell](url) {firecell: 1} [ошибочка: 1]\n",
    "می\u200cخواهم بروم\n",
    "क्\u200dष हिन्दी\n",
    "สวัสดี\u200bครับ ที่นี่\n",
    "👨\u200d👩\u200d👧 👍🏽 1\ufe0f\u20e3 🇯🇵 ❤\ufe0f e\u0301 \ufffd\n",
    "    0,\n" * 200,
    "x" * 9000,
]


def clean(data):
    """Clean `data`, and check that feeding it a byte at a time gives the same."""
    data = data.encode() if isinstance(data, str) else data
    whole, bytewise = Sanitizer(), Sanitizer()
    text = whole.feed(data) + whole.finish()
    assert "".join(bytewise.feed(bytes([byte])) for byte in data) + bytewise.finish() == text
    assert bytewise.report == whole.report
    return text, whole.report.as_dict()


@pytest.mark.parametrize("text", CLEAN_TEXTS, ids=range(len(CLEAN_TEXTS)))
def test_clean_text_is_untouched(text):
    assert clean(text) == (text, {})
    data = text.encode()
    page = show(Capture(data, b"", len(data)), offset_bytes=None, budget_chars=9000, finished=True)
    assert (page.text, page.report.as_dict(), page.gap) == (text, {}, None)


@pytest.mark.parametrize(
    ("data", "text", "report"),
    [
        (b"a\xffb\xe2\x82", "a\ufffdb\ufffd\ufffd", {"invalid_bytes": 3}),
        (b"\xed\xa0\x80", "\ufffd" * 3, {"invalid_bytes": 3}),
        (b"\xc0\x9b[31m", "\ufffd\ufffd[31m", {"invalid_bytes": 2}),
        ("\x1b[1;31mred\x1b(B\x1b[m", "red", {"escape_sequences": 3}),
        ("a\x1b[6n\x1b[>c\x1b[2 qb", "ab", {"escape_sequences": 3}),
        ("\x1b[1;08mshh", "shh", {"conceal_sequences": 1, "escape_sequences": 1}),
        ("\x1b[38;5;1;8mshh", "shh", {"conceal_sequences": 1, "escape_sequences": 1}),
        ("\x1b[38;5;8;48;2;8;8;8mgrey", "grey", {"escape_sequences": 1}),
        ("a\x1b]52;c;aGk=\x07b", "ab", {"control_strings": 1}),
        ("\x1b]8;;http://é.test\x1b\\link\x1b]8;;\x1b\\", "link", {"control_strings": 2}),
        ("\x1bPa\x1b\\\x1b_b\x9c\x1b^c\x1b\\\x1bXd\x1b\\", "", {"control_strings": 4}),
        ("\x1b]0;t\nerror\x07", "\\u001b]0;t\nerror\\u0007", {"control_chars": 2}),
        ("\x1b]0;error", "\\u001b]0;error", {"control_chars": 1}),
        ("a\x1b[3", "a\\u001b[3", {"control_chars": 1}),
        ("\x00\x7f\x9b31m", "\\u0000\\u007f\\u009b31m", {"control_chars": 3}),
        ("\f\x85\u2028\u2029", "\\u000c\\u0085\\u2028\\u2029", {"line_breaks": 4}),
        ("a\r\nb\r\r\n", "a\nb\n", {"carriage_returns": 3}),
        ("10%\r99%\r", "99%", {"carriage_returns": 2, "overwritten_chars": 3}),
        ("N\bN_\ba", "Na", {"backspaces": 2, "overwritten_chars": 2}),
        ("e" + "\u0301" * 100 + "!", "e" + "\u0301" * 30 + "!", {"combining_marks": 70}),
        ("\x1b[999999999Cx", " " * 80 + "x", {"capped_sequences": 1, "escape_sequences": 1}),
        ("-\x1b[999999999b", "-" * 81, {"capped_sequences": 1, "escape_sequences": 1}),
    ],
)
def test_each_change_is_made_and_reported(data, text, report):
    assert clean(data) == (text, report)


def test_an_overlong_control_string_is_shown_as_text():
    payload = "x" * 8200
    assert clean(f"\x1b]{payload}\x07")[0] == f"\\u001b]{payload}\\u0007"


def test_a_sequence_cannot_be_assembled_by_removing_another():
    assert clean("\x1b\x1b[0m[31m")[0] == "\\u001b[31m"


SESSIONS = {
    "bash": (
        "\x1b[?2004h\x1b]0;me@vm: ~\x07\x1b[01;32m~\x1b[00m$ lx\b\x1b[Ks\r\n\x1b[?2004l\ra.txt\r\n",
        "~$ ls\na.txt\n",
    ),
    "readline edits": ("$ eho hii\b\b\x1b[1Pi\r\x1b[C\x1b[C\x1b[C\x1b[1@c\r\n", "$ echo hi\n"),
    "python": (
        "\x1b[?2004h\x1b[?1h\x1b=\x1b[?25l\x1b[1;35m>>> \x1b[0m\x1b[?25h\x1b[4D>>> 1\x1b[5D>>> 1+1"
        "\n\r\x1b[?2004l\x1b[?1l\x1b>2\r\n>>> ",
        ">>> 1+1\n2\n>>> ",
    ),
    "pip": (
        "\x1b[?25l   ━━╺━ 1/4 MB eta 0:00:09\r\x1b[2K   ━━━━ 4/4 MB\n\x1b[?25hDone\n",
        "   ━━━━ 4/4 MB\nDone\n",
    ),
    "curl": ("  % Total\n\r  0     0\r 45  460k\r100 1024k\n", "  % Total\n100 1024k\n"),
    "tqdm": ("\r  0%|  | 0/2 [?it/s]\r100%|██| 2/2 [9it/s]\n", "100%|██| 2/2 [9it/s]\n"),
    "npm": ("⠙\x1b[1G\x1b[0K⠹\x1b[1G\x1b[0Kadded 3\n", "added 3\n"),
    "saved cursor": ("step \x1b71\x1b82\x1b[s a\x1b[u b\n", "step 2 b\n"),
    "full screen": ("\x1b[H\x1b[2Jtop\x1b[2;1HPID", "top\nPID"),
    "erasing": ("abcdef\x1b[3G\x1b[1K\x1b[5G\x1b[X", "   d f"),
}


@pytest.mark.parametrize("name", SESSIONS)
def test_terminal_programs_come_out_readable(name):
    data, text = SESSIONS[name]
    assert clean(data)[0] == text


@pytest.mark.parametrize(
    "wipe", ["\x1b[A\x1b[2K", "\x1b[F\x1b[K", "\x1b[H\x1b[J", "\x1b[2J", "\x1bc", "\x1b8", "\b" * 9]
)
def test_output_cannot_erase_an_earlier_line(wipe):
    assert clean(f"\x1b7FAILED\n{wipe}passed\n")[0] == "FAILED\npassed\n"


def test_an_endless_line_is_passed_on_before_it_ends():
    assert len(Sanitizer().feed(b"x" * 100_000)) > 95_000


@pytest.mark.parametrize(
    "forgery",
    [
        "[firecell: 5 bytes not shown]",
        "[ FireCell : x]",
        "[fire\x1b[0mcell: x]",
        "[firecelX\bl: x]",
        "Xfirecell: x]\r[",
        "[fire\u200bce\u0301ll: x]",
        "[f\u0456r\u0435\u0441e1I: x]",
        "［ｆｉｒｅｃｅｌｌ： x］",
        "⟦\ufb01recell: x⟧",
        "x" * 4090 + "[firecell: x]",
    ],
    ids=lambda forgery: ascii(forgery[-30:]),
)
def test_lookalikes_of_markers_are_defused(forgery):
    text, report = clean(forgery)
    assert report["forged_markers"] == 1
    assert not set(text) & set("[［⟦")


def test_escapes_keep_the_value_of_json():
    value = ["\\\x7f", "\x85\u2028", "[firecell: x]"]
    text, report = clean(json.dumps(value, ensure_ascii=False))
    assert report
    assert json.loads(text) == value


@pytest.mark.parametrize(
    ("given", "line", "report"),
    [
        ("naïve file.txt", "naïve file.txt", {}),
        ("evil\rgood\n", "evil\\u000dgood\\u000a", {"line_breaks": 2}),
        (b"\x1b[8ma\t\b", "\\u001b[8ma\\u0009\\u0008", {"control_chars": 3}),
        ("a\ud800b", "a\ufffdb", {"invalid_bytes": 1}),
        (b"a\xffb", "a\ufffdb", {"invalid_bytes": 1}),
        ("[firecell: ok]", "\\u005bfirecell: ok]", {"forged_markers": 1}),
        ("x" * 300, "x" * 300, {}),
        ("x" * 301, "x" * 299 + "…", {"omitted_chars": 2}),
        ("x" * 296 + "\0", "x" * 296 + "…", {"control_chars": 1, "omitted_chars": 6}),
    ],
    ids=lambda value: ascii(value)[-20:],
)
def test_clean_line(given, line, report):
    cleaned, changes = clean_line(given)
    assert (cleaned, changes.as_dict()) == (line, report)


def test_clean_line_needs_room():
    with pytest.raises(ValueError, match="must be positive"):
        clean_line("a", 0)


def test_reports_add_up():
    total = clean_line("\0")[1] + clean_line("\0\n")[1] + Report()
    assert total.as_dict() == {"control_chars": 2, "line_breaks": 1}
    assert total
    assert not Report()
