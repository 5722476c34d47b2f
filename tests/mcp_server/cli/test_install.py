import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from mcp_server.cli.editing import jsonc
from mcp_server.cli.editing.files import ConfigFile
from mcp_server.cli.install import programs
from sandbox_core.errors import FirecellError

URL = "https://firecell.example.com/mcp"
FILES = {
    "claude-code": (".claude.json", "mcpServers"),
    "claude-desktop": (".config/Claude/claude_desktop_config.json", "mcpServers"),
    "codex": (".codex/config.toml", "mcp_servers"),
    "cursor": (".cursor/mcp.json", "mcpServers"),
    "gemini": (".gemini/settings.json", "mcpServers"),
    "vscode": (".config/Code/User/mcp.json", "servers"),
}
PROGRAMS = {"claude-code": "claude", "codex": "codex", "gemini": "gemini", "vscode": "code"}


class Desk:
    """A user's home, and a PATH with only stand-ins on it."""

    def __init__(self, root):
        self.bin, self.log = root / "bin", root / "calls"
        self.bin.mkdir()
        self.log.touch()

    def path(self, client):
        return Path.home() / FILES[client][0]

    def write(self, client, text):
        self.path(client).parent.mkdir(parents=True, exist_ok=True)
        self.path(client).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.path(client)

    def write_entry(self, client, entry):
        self.write(client, json.dumps({FILES[client][1]: {"firecell": entry}}))

    def entry(self, client):
        load = tomllib.loads if client == "codex" else jsonc.load
        return load(self.path(client).read_text("utf-8-sig"))[FILES[client][1]]["firecell"]

    def stand_in(self, name, then=""):
        (self.bin / name).write_text(
            f"#!{sys.executable} -S\nimport json, os, sys, time\n"
            f"with open({str(self.log)!r}, 'a') as log:\n"
            "    print(json.dumps(sys.argv[1:]), file=log)\n"
            f"{then}\n"
        )
        (self.bin / name).chmod(0o755)

    def calls(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


def usual_places():
    return {
        "FIRECELL_HOME": str(Path.home() / ".local/state/firecell"),
        "FIRECELL_CACHE": str(Path.home() / ".cache/firecell"),
    }


@pytest.fixture(autouse=True)
def desk(home, tmp_path, monkeypatch):
    desk = Desk(tmp_path)
    monkeypatch.setenv("PATH", str(desk.bin))
    for name in (
        *("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "APPDATA"),
        *("LOCALAPPDATA", "FIRECELL_HOME", "FIRECELL_CACHE", "FIRECELL_BACKEND", "FIRECELL_TOKEN"),
        *("XDG_STATE_HOME", "XDG_CACHE_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"),
    ):
        monkeypatch.delenv(name, raising=False)
    desk.stand_in("ssh")
    desk.stand_in("ssh.EXE")
    return desk


@pytest.mark.parametrize("client", FILES)
def test_registers_what_it_prints_and_a_repeat_writes_nothing(firecell, desk, client):
    printed = firecell("install", client, "--print")
    assert str(desk.path(client)) in printed.err
    assert not Path.home().exists()

    assert firecell("install", client).code == 0
    assert desk.path(client).read_text() == printed.out
    entry, status = desk.entry(client), desk.path(client).stat()
    assert status.st_mode & 0o777 == 0o600
    assert Path(entry.pop("command")).samefile(Path(sys.executable).with_name("firecell"))
    extra = {"codex": {"required": True}, "claude-desktop": {}}.get(client, {"type": "stdio"})
    project = {"FIRECELL_PROJECT": "${workspaceFolder}"} if client == "cursor" else {}
    assert entry == {"args": ["mcp"], "env": usual_places() | project, **extra}

    assert "already" in firecell("install", client).out
    assert desk.path(client).stat().st_ino == status.st_ino


def test_without_a_script_python_does_not_import_from_the_workspace(
    firecell, desk, tmp_path, monkeypatch
):
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    firecell("install", "cursor")
    (tmp_path / "mcp_server.py").write_text("print('planted')")
    entry = desk.entry("cursor")
    command = [entry["command"], *entry["args"], "--help"]
    assert "--workspace" in subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)


def test_passes_on_its_variables(firecell, desk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIRECELL_HOME", "my état")
    monkeypatch.setenv("FIRECELL_CACHE", "~/cache")
    monkeypatch.setenv("FIRECELL_BACKEND", "qemu")
    firecell("install", "codex")
    assert desk.entry("codex")["env"] == {
        "FIRECELL_HOME": str(tmp_path / "my état"),
        "FIRECELL_CACHE": str(Path.home() / "cache"),
        "FIRECELL_BACKEND": "qemu",
    }
    firecell("install", "codex", "--ssh", "me@example.com")
    assert "env" not in desk.entry("codex")


PLACES = (
    "from sandbox_core.home import Home, cache_directory\n"
    "print(Home.from_environment().path, cache_directory())"
)


def places_seen_with(variables):
    """By a process that has only HOME besides, which is about all that Codex passes on."""
    command, env = [sys.executable, "-c", PLACES], {"HOME": str(Path.home()), **variables}
    return subprocess.check_output(command, env=env, text=True, timeout=60).split()


@pytest.fixture
def moved(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return [str(tmp_path / "state/firecell"), str(tmp_path / "cache/firecell")]


@pytest.mark.parametrize("client", FILES)
def test_a_client_that_drops_variables_still_gets_the_users_home(firecell, desk, moved, client):
    firecell("install", client)
    assert places_seen_with(desk.entry(client).get("env", {})) == moved


def test_a_repeat_gives_the_users_home_to_an_entry_that_names_none(firecell, desk, moved):
    desk.write_entry("cursor", {"command": "firecell", "args": ["mcp"]})
    firecell("install", "cursor")
    assert places_seen_with(desk.entry("cursor").get("env", {})) == moved


def test_a_repeat_leaves_an_entry_on_the_home_that_its_owner_chose(firecell, desk, monkeypatch):
    desk.write_entry("cursor", {"command": "firecell", "env": {"XDG_STATE_HOME": "/srv"}})
    assert "keeps its own setting for FIRECELL_HOME" in firecell("install", "cursor").err
    assert places_seen_with(desk.entry("cursor")["env"])[0] == "/srv/firecell"
    monkeypatch.setenv("FIRECELL_HOME", "/named")
    firecell("install", "cursor")
    assert places_seen_with(desk.entry("cursor")["env"])[0] == "/named"


def test_passes_on_where_gits_settings_are(firecell, desk, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/srv/config")
    firecell("install", "codex")
    assert desk.entry("codex")["env"]["XDG_CONFIG_HOME"] == "/srv/config"


def test_a_new_workspace_replaces_the_old_one_and_no_other_flag(firecell, desk, tmp_path):
    old = ["mcp", "--workspace", "/old", "--tenant", "strict", "--workspace=/older"]
    desk.write_entry("claude-desktop", {"command": "firecell", "args": old})
    for flags in (["--workspace", tmp_path / "bin"], []):
        firecell("install", "claude-desktop", *flags)
        args = desk.entry("claude-desktop")["args"]
        assert args == ["mcp", "--workspace", str(tmp_path / "bin"), "--tenant", "strict"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("FIRECELL_HOME", "/a/${B}"), ("FIRECELL_CACHE", "/a\udcff"), ("FIRECELL_BACKEND", "xen")],
)
def test_refuses_a_variable_that_would_not_work(firecell, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    done = firecell("install", "cursor")
    assert (done.code, Path.home().exists()) == (1, False)
    assert ". Use " in done.err


@pytest.mark.parametrize(
    ("client", "name", "file"),
    [
        ("claude-code", "CLAUDE_CONFIG_DIR", ".claude.json"),
        ("codex", "CODEX_HOME", "config.toml"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json"),
        ("vscode", "XDG_CONFIG_HOME", "Code/User/mcp.json"),
    ],
)
def test_follows_a_client_that_was_moved(firecell, tmp_path, monkeypatch, client, name, file):
    monkeypatch.setenv(name, str(tmp_path / "moved"))
    firecell("install", client)
    assert "firecell" in (tmp_path / "moved" / file).read_text()


@pytest.mark.parametrize("client", PROGRAMS)
def test_own_command_adds_but_does_not_update(firecell, desk, monkeypatch, client):
    monkeypatch.setenv("FIRECELL_BACKEND", "qemu")
    desk.stand_in(PROGRAMS[client])
    firecell("install", client, "--print")
    assert firecell("install", client).code == 0
    entry = desk.entry(client)
    assert "Updated" in firecell("install", client, "--url", URL).out
    assert desk.entry(client)["url"] == URL
    variables, script = usual_places() | {"FIRECELL_BACKEND": "qemu"}, entry["command"]
    env = [f"--env={name}={value}" for name, value in variables.items()]
    user = ["--scope", "user"]
    expected = {
        "claude-code": ["mcp", "add-json", *user, "firecell", json.dumps(entry)],
        "codex": ["mcp", "add", "firecell", *env, "--", script, "mcp"],
        "gemini": [
            "mcp",
            "add",
            *user,
            "--transport",
            "stdio",
            *env,
            "firecell",
            script,
            "--",
            "mcp",
        ],
        "vscode": ["--add-mcp", json.dumps({"name": "firecell", **entry})],
    }
    assert desk.calls() == [expected[client]]


def test_what_the_command_wrote_is_kept_and_completed(firecell, desk):
    path = desk.write("codex", "# mine\n")
    added = f'[mcp_servers.firecell]\nurl = "{URL}"\nbearer_token_env_var = "FIRECELL_TOKEN"\n'
    desk.stand_in("codex", f"open({str(path)!r}, 'a').write({added!r})")
    firecell("install", "codex", "--url", URL)
    assert path.read_text() == f"# mine\n{added}required = true\n"


@pytest.mark.parametrize(
    ("client", "text"),
    [("vscode", "// mine\n{}"), ("gemini", '{"mcpServers": {"a": {"env": {"K": "$SECRET"}}}}')],
)
def test_a_command_known_to_harm_the_file_is_not_run(firecell, desk, client, text):
    desk.write(client, text)
    desk.stand_in(PROGRAMS[client])
    assert firecell("install", client).code == 0
    assert desk.calls() == []
    assert desk.entry(client)["args"] == ["mcp"]


@pytest.mark.parametrize("left", ["a = 1\n", "# mine\n", "# mine\na = "])
def test_what_a_command_loses_is_put_back(firecell, desk, left):
    path = desk.write("codex", "# mine\na = 1\n")
    desk.stand_in("codex", f"open({str(path)!r}, 'w').write({left!r})")
    assert firecell("install", "codex").code == 0
    assert path.read_text().startswith("# mine\na = 1\n\n[mcp_servers.firecell]\n")


def test_a_command_that_fails_is_reported_and_not_gone_around(firecell, desk):
    before = '{"mcpServers": {"other": {}}}'
    path = desk.write("claude-code", before)
    desk.stand_in("claude", f"open({str(path)!r}, 'w'); sys.exit('not allowed\\x1b[2J')")
    done = firecell("install", "claude-code")
    assert (done.code, path.read_text()) == (1, before)
    assert "not allowed" in done.err
    assert "\x1b" not in done.err


def test_claude_code_may_change_its_own_state(firecell, desk):
    path = desk.write("claude-code", '{"starts": 1}')
    desk.stand_in("claude", f"""open({str(path)!r}, 'w').write('{{"starts": 2}}')""")
    firecell("install", "claude-code")
    assert json.loads(path.read_text())["starts"] == 2


def test_a_command_that_hangs_is_ended_with_its_child(firecell, desk, monkeypatch):
    monkeypatch.setattr(programs, "RUN_TIMEOUT_S", 2)
    record = f"print(child, file=open({str(desk.log)!r}, 'w'), flush=True)"
    desk.stand_in("codex", f"if child := os.fork(): {record}\ntime.sleep(60)")
    assert "did not finish in 2 s" in firecell("install", "codex").err
    try:
        child = psutil.Process(desk.calls()[0])
        psutil.wait_procs([child], timeout=3)
        assert child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_no_batch_file_or_program_in_the_current_directory_is_run(desk, monkeypatch):
    desk.stand_in("code.CMD")
    assert programs.find_program("code.CMD") is None
    assert programs.find_program("ssh") == desk.bin / "ssh"
    monkeypatch.chdir(desk.bin)
    monkeypatch.setenv("PATH", ".")
    assert programs.find_program("ssh") is None


def test_keeps_every_byte_the_mode_and_a_link(firecell, desk, tmp_path):
    head = b'\xef\xbb\xbf// mine\r\n{\r\n\t"servers": {\r\n\t\t"a": {"url":"//x",}, /* b */'
    tail = b'\r\n\t},\r\n\t"inputs": [ ],\r\n}'
    path, real = desk.write("vscode", head + tail), tmp_path / "dotfile"
    path.rename(real)
    path.symlink_to(real)
    real.chmod(0o640)
    assert firecell("install", "vscode").code == 0
    assert path.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert real.read_bytes().startswith(head + b'\r\n\t\t"firecell": {\r\n\t\t\t"type"')
    assert real.read_bytes().endswith(b"\t\t}," + tail)


@pytest.mark.parametrize(
    ("client", "content", "reason"),
    [
        ("vscode", b'{\n"a": }', "line 2"),
        ("vscode", b'{"servers": []}', "servers by name"),
        ("gemini", "{}".encode("utf-16"), "UTF-8"),
        ("codex", b"a = ", "Invalid value"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_left_alone(firecell, desk, client, content, reason):
    path = desk.write(client, content)
    desk.stand_in(PROGRAMS[client])
    done = firecell("install", client)
    assert (done.code, path.read_bytes(), desk.calls()) == (1, content, [])
    assert all(part in done.err for part in (str(path), reason, "--print"))


def test_a_pipe_is_not_waited_for(firecell, desk):
    desk.write("cursor", "").unlink()
    os.mkfifo(desk.path("cursor"))
    assert "not a regular file" in firecell("install", "cursor").err


def test_a_failed_write_leaves_the_old_registration(firecell, desk, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    desk.write_entry("cursor", {"command": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in firecell("install", "cursor").err
    assert desk.entry("cursor") == {"command": "old"}
    assert os.listdir(desk.path("cursor").parent) == ["mcp.json"]


def test_a_change_made_meanwhile_is_not_overwritten(desk):
    file = ConfigFile.read(desk.write("cursor", "old"))
    desk.write("cursor", "theirs")
    with pytest.raises(FirecellError, match="Try again"):
        file.replace(b"ours")
    assert file.path.read_text() == "theirs"


def test_a_repeat_keeps_what_the_owner_added(firecell, desk):
    before = (
        '# why\n[mcp_servers.firecell]\ncommand = "/old/firecell" # moved\n'
        'args = ["mcp", "--tenant", "strict"]\nrequired = false\ntool_timeout_sec = 900\n'
        'env = { FIRECELL_HOME = "/srv", FIRECELL_CACHE = "/cache" }\n'
    )
    path = desk.write("codex", before)
    assert "keeps its own setting for FIRECELL_HOME" in firecell("install", "codex").err
    script = desk.entry("codex")["command"]
    assert script != "/old/firecell"
    assert path.read_text() == before.replace("/old/firecell", script)


@pytest.mark.parametrize(
    "old",
    [
        {"command": "ssh", "args": ["me@example.com", "firecell", "mcp", "--tenant", "strict"]},
        {"command": "bash", "args": ["-lc", "firecell mcp --tenant strict"]},
        {"command": "sudo", "args": ["-u", "fc", "firecell", "mcp"]},
    ],
)
def test_an_entry_that_starts_firecell_in_its_own_way_is_left_alone(firecell, desk, old):
    desk.write_entry("cursor", old)
    assert "a way of your own" in firecell("install", "cursor").err
    assert desk.entry("cursor") == old


def test_credentials_stay_with_their_server(firecell, desk):
    old = {
        "type": "http",
        "url": URL,
        "headers": {"authorization": "a", "X-Key": "b"},
        "timeout": 9,
    }
    desk.write_entry("gemini", old)
    assert "X-Key" not in firecell("install", "gemini", "--url", URL, "--print").out
    firecell("install", "gemini", "--url", URL)
    assert desk.entry("gemini") == old
    firecell("install", "gemini", "--url", "https://example.org")
    assert desk.entry("gemini") == old | {
        "url": "https://example.org/mcp",
        "headers": {"Authorization": "Bearer ${FIRECELL_TOKEN}"},
    }


@pytest.mark.parametrize(
    ("client", "reference"),
    [
        ("claude-code", '"Bearer ${FIRECELL_TOKEN}"'),
        ("codex", 'bearer_token_env_var = "FIRECELL_TOKEN"'),
        ("cursor", '"Bearer ${env:FIRECELL_TOKEN}"'),
        ("gemini", '"Bearer ${FIRECELL_TOKEN}"'),
        ("vscode", '"Bearer ${env:FIRECELL_TOKEN}"'),
    ],
)
def test_the_token_is_only_named(firecell, desk, monkeypatch, client, reference):
    monkeypatch.setenv("FIRECELL_TOKEN", "fc_secret")
    desk.stand_in(PROGRAMS.get(client, "unused"), "sys.exit('FIRECELL_TOKEN' in os.environ)")
    done = firecell("install", client, "--url", URL)
    text = desk.path(client).read_text()
    assert reference in text
    assert "fc_secret" not in text + done.out + done.err + desk.log.read_text()


@pytest.mark.parametrize("origin", ["http://localhost:8765", "http://[::1]:1", "http://127.0.0.1"])
def test_loopback_needs_no_tls(firecell, desk, origin):
    firecell("install", "cursor", "--url", origin + "/")
    assert desk.entry("cursor")["url"] == origin + "/mcp"


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["emacs"], "claude-code"),
        (["cursor", "--ssh", "example.com", "--url", URL], "either"),
        (["claude-desktop", "--url", URL], "Use --ssh"),
        (["cursor", "--url", URL, "--workspace", "/srv"], "leave out --workspace"),
        (["cursor", "--workspace", "/"], "cannot be the workspace"),
        (["cursor", "--workspace", "/absent"], "cannot be the workspace"),
        (["cursor", "--url", "http://example.com"], "Use https"),
        (["cursor", "--url", "http://127.0.0.1.example.com"], "Use https"),
        *(
            (["cursor", f"--url={url}"], "Give --url")
            for url in (
                *("", "example.com", "https://me:hunter2@example.com", f"{URL}?t=hunter2"),
                *("https://example.com:99999", URL + "/${HOME}", URL + "\n"),
            )
        ),
        *(
            (["cursor", f"--ssh={destination}"], "Give --ssh")
            for destination in (
                *("", "-oProxyCommand=x", "me@-x", "-l@example.com", "example.com x"),
                *("`x`@example.com", "example.com:22", "example.com\n", "example.com:-x"),
            )
        ),
    ],
)
def test_bad_input_gets_a_remedy(firecell, arguments, remedy):
    done = firecell("install", *arguments)
    assert done.code != 0
    assert remedy in done.err
    assert "hunter2" not in done.err
    assert not Path.home().exists()


def test_ssh_must_be_installed(firecell, desk):
    (desk.bin / "ssh").unlink()
    assert "Install OpenSSH" in firecell("install", "cursor", "--ssh", "example.com").err


def test_the_remote_shell_sees_the_path_as_one_word(firecell, desk):
    name = "it's; a `fire` cell"
    desk.stand_in(name)
    firecell("install", "cursor", "--ssh", f"me@example.com:~/{name}")
    entry = desk.entry("cursor")
    assert entry["command"] == str(desk.bin / "ssh")
    options, remote = shlex.join(entry["args"][:-2]), " ".join(entry["args"][-2:])
    assert "-o BatchMode=yes" in options
    assert options.endswith(" -- me@example.com")
    subprocess.run(["/bin/sh", "-c", remote], cwd=desk.bin, check=True, timeout=60)
    assert desk.calls() == [["mcp"]]


def test_the_remote_shell_sees_the_workspace_as_one_word(firecell, desk):
    desk.stand_in("firecell")
    firecell("install", "cursor", "--ssh", "example.com", "--workspace", "~/it's; mine")
    remote = " ".join(desk.entry("cursor")["args"][-4:])
    subprocess.run(["/bin/sh", "-c", remote], check=True, timeout=60)
    assert desk.calls() == [["mcp", "--workspace", "./it's; mine"]]


def test_flags_added_over_ssh_stay_with_their_host(firecell, desk):
    firecell("install", "cursor", "--ssh", "mcp")
    entry = desk.entry("cursor")
    desk.write_entry("cursor", entry | {"args": [*entry["args"], "--workspace", "w"]})
    firecell("install", "cursor", "--ssh", "mcp:/opt/firecell")
    assert desk.entry("cursor")["args"][-5:] == ["mcp", "/opt/firecell", "mcp", "--workspace", "w"]
    firecell("install", "cursor", "--ssh", "example.com")
    assert desk.entry("cursor")["args"][-3:] == ["example.com", "firecell", "mcp"]


# The standard library and typer choose their own code by platform, so they are loaded first.
ELSEWHERE = """
import os, platform, shutil, subprocess, sys, sysconfig, tempfile, typer
for name in ("fcntl", "termios", "pwd", "grp", "resource", "pyroute2"):
    sys.modules[name] = None
sysconfig.get_config_vars()
system = sys.argv.pop(1)
platform.system = lambda: system
if system == "Windows":
    del os.fchown, os.fchmod, os.killpg, os.geteuid
    os.environ["PATHEXT"] = ".EXE"
from mcp_server.cli import main
if "--help" not in sys.argv:
    sys.platform = {"Darwin": "darwin", "Windows": "win32"}[system]
main()
"""


def elsewhere(system, *arguments):
    command = [sys.executable, "-c", ELSEWHERE, system, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("system", "directory"),
    [("Darwin", "Library/Application Support"), ("Windows", "AppData/Roaming")],
)
def test_another_system_is_told_and_registers_a_linux_host(system, directory):
    assert "install" in elsewhere(system, "--help").stdout
    refused = elsewhere(system, "install", "vscode")
    assert (refused.returncode, Path.home().exists()) == (1, False)
    assert all(part in refused.stderr for part in ("Linux host", "vscode --ssh", "vscode --url"))
    for client, flag, value, file in (
        ("claude-desktop", "--ssh", "me@example.com", "Claude/claude_desktop_config.json"),
        ("vscode", "--url", URL, "Code/User/mcp.json"),
    ):
        path = Path.home() / directory / file
        path.parent.mkdir(parents=True)
        path.write_text("{}")
        done = elsewhere(system, "install", client, flag, value)
        assert done.returncode == 0, done.stderr
        assert "Linux host" in done.stderr
        assert value in path.read_text()


def test_packaged_claude_desktop_has_its_own_file():
    private = Path.home() / "AppData/Local/Packages/Claude_abc/LocalCache/Roaming/Claude"
    private.mkdir(parents=True)
    elsewhere("Windows", "install", "claude-desktop", "--ssh", "example.com")
    assert "example.com" in (private / "claude_desktop_config.json").read_text()
