import codecs
import os
import pty
import select
import stat
import subprocess
import sys
import threading
import tomllib

import pytest

from mcp_server.cli.editing import documents
from sandbox_core.tenants.policy_file import load_policy, shipped_policy
from tests.support.homes import FIRECELL

INHERITED = shipped_policy("standard").egress.allow
OWN = '# Ours.\n[egress]\nallow = [\n  "@pip", # Builds.\n]\n'


def read_question(terminal):
    shown = b""
    while b"[y/N]" not in shown and select.select([terminal], [], [], 20)[0]:
        shown += os.read(terminal, 4096)
    return shown.decode()


@pytest.fixture
def path(home):
    return home.policy("local")


@pytest.fixture
def terminal():
    ours, theirs = pty.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


@pytest.fixture
def allow(firecell, terminal, monkeypatch):
    """Runs the command on a terminal, and answers once it asks."""

    def run(*arguments, answer=b"y\n", meanwhile=lambda: None):
        shown = []

        def person():
            shown.append(read_question(terminal[0]))
            meanwhile()
            os.write(terminal[0], answer)

        thread = threading.Thread(target=person)
        with (
            open(terminal[1], closefd=False) as stdin,
            open(terminal[1], "w", closefd=False) as stderr,
            monkeypatch.context() as patch,
        ):
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "stderr", stderr)
            thread.start()
            done = firecell("policy", "allow", *arguments)
            stderr.write("[y/N]")  # In case it never asked.
        thread.join()
        done.err = shown[0] + done.err
        return done

    return run


def test_piped_yes_is_refused_and_a_typed_one_is_taken(path, terminal):
    command = [*FIRECELL, "policy", "allow", "HTTPS://Example.com/"]
    piped = subprocess.run(command, input=b"y\n", stderr=terminal[1], timeout=60)
    assert (piped.returncode, path.exists()) == (1, False)
    assert b"in a terminal" in os.read(terminal[0], 4096)

    with subprocess.Popen(command, stdin=terminal[1], stderr=terminal[1]) as typed:
        read_question(terminal[0])
        os.write(terminal[0], b"yes\n")
    assert typed.returncode == 0
    assert load_policy(path).policy.egress.allow == (*INHERITED, "example.com")


@pytest.mark.parametrize("answer", [b"n\n", b"\n", b"yesterday\n", b"\xff\n", b"\x04"])
def test_anything_but_a_yes_changes_nothing(allow, path, terminal, answer):
    os.write(terminal[0], b"y\n")  # Typed ahead, so not an answer.
    select.select([terminal[1]], [], [], 5)
    done = allow("example.com", answer=answer)
    assert (done.code, path.exists()) == (1, False)
    assert "Nothing was changed" in done.err


@pytest.mark.parametrize(
    "text",
    [
        "",
        OWN,
        "# Ours.",
        'extends = "locked" # Ours.',
        "[egress] # Ours.\nask = false\n\n[limits]\nmachines = 1",
        "egress.ask = false\nlimits.machines = 1\n",
        "egress.ask = false\nlimits.machines = 1\negress.rules = []\n[ingress]",
        'egress.allow = ["@pip"]\negress.ask = false\n',
        "egress = { ask = false }\n",
        "egress = { allow = [] }\n",
        '[[egress.rules]] # Ours.\nhost = "example.com"\n',
        '[egress]\nask = false\n[limits]\n[[egress.rules]]\nhost = "example.com"\n',
        '[[egress.rules]]\nhost = "example.com"\n[limits]\n[egress]\nallow = ["A.example.com."]\n',
        '[egress]\nallow = [\n  "@pip" # Ours.\n]\n',
        "[egress]\r\nallow = []\n# Ours.\r\n",
    ],
)
def test_any_layout_gains_the_entries_and_nothing_else(allow, path, text):
    path.write_bytes(text.encode())
    expected = load_policy(path).policy.model_dump()
    expected["egress"]["allow"] += ("example.com", "example.org:22")
    done = allow("example.com", "example.org:22", "EXAMPLE.com")
    assert done.code == 0, done.err
    assert load_policy(path).policy.model_dump() == expected
    assert path.read_text().count("# Ours.") == text.count("# Ours.")


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_comments_encoding_and_line_ends_are_kept(allow, path, mark, encoding, line_end):
    def saved(text):
        return mark + text.replace("\n", line_end).encode(encoding)

    path.write_bytes(saved(OWN))
    allow("example.com")
    assert path.read_bytes() == saved(OWN.replace("\n]", '\n  "example.com",\n]'))


def test_new_file_of_another_tenant_gains_nothing_of_local(allow, home, path):
    assert allow("example.com", "--tenant", "acme").code == 0
    written = tomllib.loads(home.policy("acme").read_text())
    assert written == {"egress": {"allow": [*INHERITED, "example.com"]}}
    assert not path.exists()


def test_link_is_followed_and_mode_is_kept(allow, path, tmp_path):
    real = tmp_path / "real.toml"
    real.write_text(OWN)
    real.chmod(0o640)
    path.symlink_to(real)
    allow("example.com")
    assert path.is_symlink()
    assert load_policy(real).policy.egress.allow == ("@pip", "example.com")
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert not list(tmp_path.glob(".*"))


def test_edit_made_while_the_question_is_open_is_not_lost(allow, path):
    path.write_text(OWN)
    done = allow("example.com", meanwhile=lambda: path.write_text('extends = "locked"'))
    assert (done.code, path.read_text()) == (1, 'extends = "locked"')
    assert "changed while the question was open" in done.err


def test_only_new_warnings_come_before_the_question(allow, path):
    path.write_text('egress.allow = ["*.org"]')
    shown = allow("*.com", "example.net").err.partition("[y/N]")[0]
    assert "warning: egress.allow has *.com" in shown
    assert shown.count("warning:") == 1


def test_covered_entry_needs_no_question_and_no_file(firecell, path):
    done = firecell("policy", "allow", "@PIP")
    assert (done.code, done.out, path.exists()) == (0, "The ceiling already covers @pip.\n", False)


@pytest.mark.parametrize(
    ("text", "entry", "cause"),
    [
        ("egress.alow = []", "example.org", "line 1: egress.alow"),
        (OWN, "me:hunter2@example.org", "Entry 2 holds"),
    ],
)
def test_bad_file_or_entry_changes_nothing(allow, path, text, entry, cause):
    path.write_text(text)
    done = allow("example.com", entry)
    assert (done.code, path.read_text()) == (1, text)
    assert cause in done.err
    assert "hunter2" not in done.err


def test_edit_that_would_change_more_is_not_saved(allow, path, monkeypatch):
    path.write_text('extends = "locked"')
    monkeypatch.setattr(documents, "rewritten", lambda *_: 'egress.allow = ["example.com"]')
    assert "with an editor" in allow("example.com").err
    assert load_policy(path).policy == shipped_policy("locked")
