"""What of the user's own files comes along on a run, and how each agent is started."""

import json
import os
import tomllib

import pytest

from mcp_server.cli.run import agents
from mcp_server.cli.run.agents import personal

# In two parts, so that no scanner takes this file for a leak.
KEY = "sk-" + "ant-api03-7Hq2mZx9Lw4Tn8Vb1Kc6Rd"
PROJECT = "/home/agent/my project"


@pytest.fixture
def user(tmp_path, monkeypatch):
    """Writes files in the user's home."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)

    def write(path, content):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write


def gather(name, mcp_server=None):
    files = personal.PersonalFiles()
    agents.find(name).configure(files, agents.Project(PROJECT, mcp_server))
    return {path: file.content for path, file in files.files.items()}, files.notes


PRIVATE = {"env": {"A": "private"}, "hooks": {"Stop": "private"}, "mcpServers": {"a": "private"}}


@pytest.mark.parametrize(
    ("name", "wanted", "settings", "others"),
    [
        (
            "claude",
            ["CLAUDE.md", "commands/a/b.md", "agents/c.md", "rules/d.md", "skills/e/SKILL.md"],
            ("settings.json", json.dumps({"model": "chosen", "apiKeyHelper": "private"} | PRIVATE)),
            [".credentials.json", "history.jsonl", "projects/a/b.md", "commands/notes.txt"],
        ),
        (
            "codex",
            ["AGENTS.md", "prompts/a.md", "agents/b.toml", "skills/c/SKILL.md"],
            ("config.toml", 'model = "chosen"\nnotify = ["private"]\n[mcp_servers.private]\n'),
            ["auth.json", "history.jsonl", "skills/.system/SKILL.md", "skills/c/.env"],
        ),
        (
            "gemini",
            ["GEMINI.md", "commands/a/b.toml", "agents/c.md", "skills/d/SKILL.md"],
            ("settings.json", "// mine\n" + json.dumps({"model": {"name": "chosen"}} | PRIVATE)),
            [".env", "oauth_creds.json", "tmp/a/logs.json", "skills/no-skill/a.md"],
        ),
    ],
)
def test_only_instructions_and_harmless_settings_come_along(user, name, wanted, settings, others):
    for path in wanted:
        user(f".{name}/{path}", f"café {path}\r\n")
    for path in others:
        user(f".{name}/{path}", "private")
    user(f".{name}/{settings[0]}", "\N{BYTE ORDER MARK}" + settings[1])
    user(".claude.json", json.dumps({"primaryApiKey": "private"} | PRIVATE))
    files, notes = gather(name)
    assert notes == []
    for path in wanted:
        assert files[f".{name}/{path}"] == f"café {path}\r\n".encode()
    assert b'"chosen"' in files[f".{name}/{settings[0]}"]
    assert b"private" not in b"".join(files.values())


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", "CLAUDE.md"),
        ("codex", "CODEX_HOME", "AGENTS.md"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/GEMINI.md"),
    ],
)
def test_an_agents_variable_moves_its_files(user, monkeypatch, tmp_path, name, variable, path):
    usual = f".{name}/{path.split('/')[-1]}"
    user(usual, "usual")
    user(f"elsewhere/{path}", "moved")
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    assert gather(name)[0][usual] == b"moved"


@pytest.mark.parametrize("content", [b"{", b"[1]", b"\xff\xfe{\0}\0", b"a=" + b"[" * 2000])
@pytest.mark.parametrize(
    "path", [".claude/settings.json", ".codex/config.toml", ".gemini/settings.json"]
)
def test_settings_that_do_not_parse_cost_only_a_note(user, path, content):
    name = path.split("/")[0][1:]
    defaults, _ = gather(name)
    # As TOML, `[1]` is an empty table.
    file = user(path, b"[1" if (name, content) == ("codex", b"[1]") else content)
    files, (note,) = gather(name)
    assert note.startswith(f"Left out {file}: it does not ")
    assert files == defaults


def test_a_bad_value_costs_only_its_setting(user):
    user(".claude/settings.json", json.dumps({"model": 4, "language": KEY, "theme": "light"}))
    files, notes = gather("claude")
    settings = json.loads(files[".claude/settings.json"])
    assert (settings["theme"], {"model", "language"} & set(settings)) == ("light", set())
    assert [note.split()[2] for note in notes] == ["`model`", "`language`"]
    assert KEY not in str(notes)


def test_codex_leaves_behind_the_model_of_another_provider(user):
    user(".codex/config.toml", 'model = "llama"\nmodel_provider = "ollama"\npersonality = "none"')
    settings = tomllib.loads(gather("codex")[0][".codex/config.toml"].decode())
    assert ("model" in settings, settings["personality"]) == (False, "none")
    assert settings["projects"] == {PROJECT: {"trust_level": "trusted"}}


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("a.md", f"Use {KEY}."),
        ("a.md", f"Use {KEY}.".encode("utf-16")),
        ("a.md", "-----BEGIN OPENSSH " + "PRIVATE KEY-----"),
        ("a.py", 'API_TOKEN = "0f3a9c1d7e5b2a8c4d6e0f1a"'),
        ("a.md", "postgres://me:hunter22@db.example.com"),
        ("credentials.json", "{}"),
        ("a.md", "---\nname: a\nhooks:\n  Stop: b\n---\n"),
        ("a.md", "---\r\nmcpServers:\r\n  - b\r\n---\r\n"),
        ("a.toml", "[mcp_servers.b]\ncommand = 'c'"),
    ],
)
def test_a_file_with_a_secret_or_a_hook_is_left_out(user, path, content):
    harmless = "Set API_KEY=sk-your-key-goes-right-here, or task-1234567890-1234567890.\nhooks: no"
    user(".claude/skills/s/SKILL.md", harmless)
    file = user(f".claude/skills/s/{path}", content)
    files, (note,) = gather("claude")
    assert [each for each in files if "skills" in each] == [".claude/skills/s/SKILL.md"]
    assert str(file) in note


def test_links_lead_to_dotfiles_and_not_out_of_a_skill(user, tmp_path):
    private = user("diary.md", "private")
    skill = user("dotfiles/s/SKILL.md", "skill").parent
    (tmp_path / ".claude/skills").mkdir(parents=True)
    links = {
        ".claude/CLAUDE.md": user("dotfiles/AGENTS.md", "mine"),
        ".claude/skills/s": skill,
        ".claude/skills/home": tmp_path,
        ".claude/rules": user("dotfiles/rules/a.md", "rule").parent,
        "dotfiles/rules/b.md": user(".netrc", "private"),
        "dotfiles/rules/dangling.md": tmp_path / "absent.md",
        "dotfiles/s/same.md": "SKILL.md",
        "dotfiles/s/out.md": private,
        "dotfiles/s/up": "..",
        "dotfiles/s/hidden.md": user("dotfiles/s/.env", "private"),
        "dotfiles/s/loop": "loop",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    os.mkfifo(skill / "pipe")
    files, notes = gather("claude")
    assert {path: text for path, text in files.items() if not path.endswith(".json")} == {
        ".claude/CLAUDE.md": b"mine",
        ".claude/rules/a.md": b"rule",
        ".claude/skills/s/SKILL.md": b"skill",
        ".claude/skills/s/same.md": b"skill",
    }
    assert len(notes) == 6


def test_sizes_depths_and_counts_are_bounded(user, monkeypatch):
    monkeypatch.setattr(personal, "MAX_TOTAL_BYTES", 3 * 2**20)
    monkeypatch.setattr(personal, "MAX_ENTRIES", 50)
    user(".claude/CLAUDE.md", b"x" * (personal.MAX_FILE_BYTES + 1))
    for name in "ab":
        user(f".claude/rules/{name}.md", b"x" * personal.MAX_FILE_BYTES)
    (user(".claude/commands/c/d.md", "").parent / "again").symlink_to(".")
    for number in range(50):
        user(f".claude/agents/{number}.md", "")
    files, notes = gather("claude")
    assert ".claude/rules/a.md" in files
    assert [note.split(": ")[-1] for note in notes] == [
        "it is over 2 MiB.",
        "at most 3 MiB come along.",
        "it is nested too deeply.",
        "at most 50 files come along.",
    ]


@pytest.mark.parametrize(
    ("name", "headless", "interactive"),
    [
        ("claude", ["-p x", "--model m --print", "--version"], ["", "x", "-c", "-- -p"]),
        ("codex", ["exec x", "-m m e x", "review"], ["", "x exec", "-p exec", "resume --last"]),
        ("gemini", ["-p x", "--prompt=x"], ["", "x", "-i x", "--prompt-interactive x"]),
        ("shell", ["-c x", "-lc x", "-e a.sh"], ["", "-l", "-o vi"]),
    ],
)
def test_headless_arguments_are_told_apart_and_all_are_passed_on(name, headless, interactive):
    agent = agents.find(name)
    found = [each for each in headless + interactive if agent.is_headless(each.split())]
    assert found == headless
    assert not agent.is_headless(agent.continue_arguments)
    odd = ["", "a b", "$HOME", "--", "'\n"]
    assert agent.argv(odd)[-len(odd) :] == odd


@pytest.mark.parametrize(
    ("name", "own", "ours"),
    [
        ("claude", "--permission-mode=plan", "--dangerously-skip-permissions"),
        ("codex", "--yolo", "--dangerously-bypass-approvals-and-sandbox"),
        ("gemini", "--yolo", "--approval-mode=yolo"),
    ],
)
def test_the_users_own_choice_of_permissions_replaces_ours(name, own, ours):
    assert ours in agents.find(name).argv([])
    assert ours not in agents.find(name).argv([own])
