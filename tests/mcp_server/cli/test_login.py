import io
import os
import pty
import stat
import subprocess
import sys

import pytest

from sandbox_core.credentials.logins import SavedLogins, saved_login
from tests.support.homes import FIRECELL

KEY = "sk-ant-api03-Zq7_abcdefghij-klmnopqrstuvwxyz0123456789AA"


@pytest.fixture
def login(firecell, monkeypatch):
    def login(pasted, *arguments):
        given = pasted if isinstance(pasted, bytes) else pasted.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given)))
        done = firecell("login", *(arguments or ["claude"]))
        assert "Zq7" not in done.out + done.err
        return done

    return login


@pytest.mark.parametrize(
    "pasted",
    [
        KEY,
        f"  {KEY}\u00a0 \r\n\r\n",
        f"\ufeff{KEY}\r\n",
        f"{KEY}\r\n".encode("utf-16"),
        f"'{KEY}'\n",
        f"\u201c{KEY}\u201d",
        f'export ANTHROPIC_API_KEY="{KEY}";\n',
        f"ANTHROPIC_API_KEY = {KEY}",
        f"$env:ANTHROPIC_API_KEY='{KEY}'",
        f'set "ANTHROPIC_API_KEY={KEY}"',
        f"Bearer {KEY}",
        f" {KEY[:30]} \r\n {KEY[30:]}\r\n",
        f"\x1b[200~{KEY}\x1b[201~\n",
    ],
)
def test_a_key_is_found_however_it_was_pasted(login, home, pasted):
    done = login(pasted)
    assert (done.code, "warning" in done.err) == (0, False)
    assert SavedLogins(home).read("local", "claude").secret == KEY


@pytest.mark.parametrize(
    ("agent", "pasted", "cause"),
    [
        ("claude", "\n", "no key"),
        ("claude", "export ANTHROPIC_API_KEY=\n", "no key"),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN=\n", "no key"),
        ("claude", "sk-ant-Zq7", "too short"),
        ("claude", KEY * 400, "too long"),
        ("claude", b"\x80Zq7\xff", "not text"),
        ("claude", f"Your key: {KEY}", "not a key alone"),
        ("claude", f"{KEY}\nlogin: me", "not a key alone"),
        ("claude", f"{KEY}\n{KEY}x", "more than one key"),
        ("claude", KEY * 2, "more than one key"),
        ("claude", "sk-ant-api03-Zq7...89AA", "shortens"),
        ("claude", "sk-proj-Zq7abcdefghijklmnop", "firecell login codex"),
        ("codex", KEY, "firecell login claude"),
        ("codex", "AIzaZq7abcdefghijklmnop", "firecell login gemini"),
        ("codex", "sk-or-v1-Zq7abcdefghijklmnop", "another service"),
        ("claude", "sk-ant-admin01-Zq7abcdefghijklmnop", "admin key"),
        ("claude", "sk-ant-ort01-Zq7abcdefghijklmnop", "claude setup-token"),
        ("codex", '{\n "tokens": {"refresh_token": "Zq7"}}', "must be refreshed"),
        ("gemini", "ya29.Zq7abcdefghijklmnop", "must be refreshed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_no_key_for_it_is_refused_with_the_cause(login, home, agent, pasted, cause):
    done = login(pasted, agent)
    assert (done.code, saved_login(home, "local", agent)) == (1, None)
    assert cause in done.err


def test_it_is_kept_privately_by_kind_until_a_logout(login, firecell, home):
    login(KEY)
    assert saved_login(home, "local", "claude").variable == "ANTHROPIC_API_KEY"
    assert "subscription" in login(KEY.replace("api03", "oat01")).err
    assert saved_login(home, "local", "claude").variable == "CLAUDE_CODE_OAUTH_TOKEN"
    assert saved_login(home, "other", "claude") is None
    files = [path for path in home.path.rglob("*") if path.is_file()]
    (kept,) = [path for path in files if b"Zq7" in path.read_bytes()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (kept, kept.parent)] == [0o600, 0o700]
    assert "Removed" in firecell("logout", "claude").err
    assert saved_login(home, "local", "claude") is None
    assert "No login" in firecell("logout", "claude").err
    events = [line.split()[1] for line in firecell("audit").out.splitlines()]
    assert events == ["login_saved", "login_saved", "login_removed"]


def test_a_key_of_unknown_form_is_saved_with_a_warning(login, home):
    assert "warning" in login("Zq7-of-a-company-gateway").err
    assert saved_login(home, "local", "claude").kind == "api_key"


@pytest.mark.parametrize("arguments", [["claude", KEY], [KEY], ["claude", "--tenant", "nobody"]])
def test_a_key_is_never_an_argument_and_a_tenant_must_exist(login, home, arguments):
    assert login(KEY, *arguments).code != 0
    assert not (home.path / "logins").exists()


def test_a_terminal_shows_nothing_of_a_wrapped_key_and_the_shell_gets_none_of_it(home):
    keyboard, terminal = pty.openpty()
    command = [*FIRECELL, "login", "claude"]
    with subprocess.Popen(command, stdin=terminal, stderr=terminal) as process:
        shown = b""
        while b"not shown" not in shown:
            shown += os.read(keyboard, 4096)
        os.write(keyboard, f"{KEY[:30]}\r{KEY[30:]}\r".encode())
        while b"Saved" not in shown and b"Nothing" not in shown:
            shown += os.read(keyboard, 4096)
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, b"Zq7" in shown, b"89AA" in shown) == (0, False, False)
    assert SavedLogins(home).read("local", "claude").secret == KEY
