"""`firecell run shell`, from pipes and from a real terminal."""

import json
import shlex
import signal
import subprocess
import tarfile
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import pytest

from tests.support.clock import scaled
from tests.support.homes import open_home, until
from tests.support.oci import needs

pytestmark = pytest.mark.anyio


def git(project, *arguments):
    identity = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    return subprocess.check_output(["git", "-C", project, *identity, *arguments], text=True)


@pytest.fixture(scope="module")
def home():
    with open_home() as home:
        yield home


@pytest.fixture
def project(tmp_path):
    path = tmp_path / "app"
    path.mkdir()
    (path / "notes").write_text("first\n")
    git(path, "init", "-q", "-b", "main")
    git(path, "add", ".")
    git(path, "commit", "-qm", "Begin")
    return path


def run(home, project, name, script, *flags, **options):
    words = ["run", "shell", str(project), "--name", name, *flags]
    words += ["--", "-c", script] if script else []
    return home.cli(*words, **{"check": False, "input": ""} | options)


@contextmanager
def started(home, project, name, script):
    words = ["run", "shell", project, "--name", name, *(["--", "-c", script] if script else [])]
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "text": True}
    with subprocess.Popen([*home.command, *words], env=home.environment, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


WAIT = "echo up; until [ -e /tmp/go ]; do sleep 0.05; done"


def release(home, name):
    # The run's end may take the machine away before this command has its own result.
    home.cli("machine", "exec", name, "--", "touch /tmp/go", input="", check=False)


def machines(home):
    return {name for (name,) in home.query("SELECT name FROM machines")}


def test_a_headless_run_has_the_callers_streams_and_leaves_a_branch(home, project):
    (project / "draft").write_text("not committed\n")
    script = "cat draft - >> notes; echo $WORD; echo aside >&2; curl -s no.example.com >&-; exit 3"
    done = run(home, project, "one", script, "--env", "WORD=out", input="piped\n")
    assert (done.returncode, done.stdout) == (3, "out\n"), done.stderr
    assert git(project, "show", "firecell/one:notes") == "first\nnot committed\npiped\n"
    assert (project / "notes").read_text() == "first\n"
    for text in ("aside", "Files changed: draft, notes", "Hosts refused: no.example.com"):
        assert text in done.stderr
    assert "one" not in machines(home)

    again = run(home, project, "one", None)
    assert (again.returncode, again.stdout) == (3, "out\n")
    assert "The work is on the branch firecell/one." in again.stderr
    assert "other arguments" in run(home, project, "one", "true").stderr
    assert "belongs to shell in" in run(home, project.parent, "one", None).stderr

    home.cli("runs", "remove", "one")
    before = git(project, "rev-parse", "firecell/one")
    assert run(home, project, "one", "echo new > notes").returncode == 0
    assert git(project, "show", "firecell/one-2:notes") == "new\n"
    assert git(project, "rev-parse", "firecell/one") == before


def test_work_that_no_branch_can_hold_is_archived(home, project):
    script = """git config user.name A; git config user.email a@example.com
        git checkout -qb side; echo side > notes; git commit -qam Side; git checkout -q main"""
    done = run(home, project, "aside", script)
    assert "Nothing changed" in done.stderr
    with tarfile.open(home.path / "runs/local/aside/work.tar.gz") as archive:
        assert "./.git/refs/heads/side" in archive.getnames()
    assert "Add --yes" in home.cli("runs", "remove", "aside", check=False, input="").stderr


@pytest.mark.slow
async def test_work_that_could_not_come_out_does_when_its_person_attaches_again(home, project):
    assert run(home, project, "stuck", f"{WAIT}; echo late > notes", "-d").returncode == 0
    directory = home.path / "runs/local/stuck"
    (directory / "work.tar.draft").symlink_to("/dev/full")
    (project / ".git").rename(project.parent / "away")
    release(home, "stuck")
    await until(lambda: json.loads((directory / "run.json").read_text())["ending"], 60)
    assert "To try again" in (directory / "run.json").read_text()

    (project.parent / "away").rename(project / ".git")
    done = run(home, project, "stuck", None)
    assert (done.returncode, done.stdout) == (0, "up\n"), done.stderr
    assert git(project, "show", "firecell/stuck:notes") == "late\n"
    assert "stuck" not in machines(home)


def test_what_could_not_come_out_is_archived_even_behind_many_caches(home, tmp_path):
    script = "for n in {10..50}; do mkdir -p $n/__pycache__; touch $n/{,__pycache__/}a; done"
    assert run(home, tmp_path, "caches", f"{script}; ln -s /etc/hosts link").returncode == 0
    with tarfile.open(home.path / "runs/local/caches/work.tar.gz") as archive:
        assert "./link" in archive.getnames()


def test_outside_git_the_changed_files_are_put_aside(home, tmp_path):
    for name in ("same", "edited", "gone"):
        (tmp_path / name).write_text("old\n")
    done = run(home, tmp_path, "plain", "echo new | tee edited > added; rm gone")
    assert done.returncode == 0, done.stderr
    work = {each.name: each.read_text() for each in (tmp_path / ".firecell/plain").iterdir()}
    assert work == {"edited": "new\n", "added": "new\n"}
    assert "Files deleted: gone" in done.stderr
    assert (tmp_path / "edited").read_text() == (tmp_path / "gone").read_text() == "old\n"


@pytest.mark.slow
def test_a_run_and_a_command_in_its_kept_machine_get_placeholders(home, project, tmp_path):
    (tmp_path / "token").write_text("the-real-secret")
    table = f'provider = "static"\nfrom_file = "{tmp_path}/token"\nenv = "KEY"'
    home.set_policy(more=f'[credentials.api]\n{table}\nhosts = ["api.example.com"]')
    flags, script = ("--credentials", "api", "--env", "WORD=given"), "echo $WORD ${KEY:?}"
    try:
        first = run(home, project, "kept", script, "--keep", *flags)
        flags += ("--env", "WORD=again")
        second = home.cli("machine", "exec", "kept", *flags, "--", script, input="")
    finally:
        home.set_policy()
    assert [each.stdout.split()[0] for each in (first, second)] == ["given", "again"]
    assert "the-real-secret" not in first.stdout + second.stdout
    home.cli("runs", "remove", "kept", "--yes")
    assert "kept" not in machines(home)


def test_without_a_terminal_nothing_goes_beyond_policy(home, project):
    done = run(home, project, "wide", "true", "--egress", "example.com")
    assert done.returncode == 1
    assert "firecell policy allow example.com" in done.stderr
    assert (
        "no credential `nope`" in run(home, project, "wide", "true", "--credentials", "nope").stderr
    )
    assert "wide" not in home.cli("runs").stdout
    assert "wide" not in machines(home)


@pytest.mark.slow
async def test_runs_go_on_side_by_side_when_a_client_and_the_daemon_end(home, project):
    with (
        started(home, project, "left", f"{WAIT}; echo left > notes") as left,
        started(home, project, "right", f"{WAIT}; echo right | tee notes; exit 4") as right,
    ):
        assert left.stdout.readline() == right.stdout.readline() == "up\n"
        left.send_signal(signal.SIGKILL)
        home.kill_daemon()
        home.cli("machine", "list")
        home.cli("daemon", "stop")
        assert home.daemon() is None
        release(home, "right")
        assert (right.stdout.read(), right.wait(scaled(60))) == ("right\n", 4)
    release(home, "left")
    await until(lambda: not machines(home) & {"left", "right"}, 60)
    for name in ("left", "right"):
        assert git(project, "show", f"firecell/{name}:notes") == f"{name}\n"
    states = {each["name"]: each["state"] for each in json.loads(home.cli("runs", "--json").stdout)}
    assert states["left"] == states["right"] == "ended"


@pytest.mark.slow
async def test_the_work_is_out_before_the_machine_expires(home, project):
    lifetime_s = int(scaled(12))
    home.set_policy(f"max_lifetime_s = {lifetime_s}\ndefault_lifetime_s = {lifetime_s}")
    try:
        assert run(home, project, "late", "echo so far > notes; sleep 999", "-d").returncode == 0
        await until(lambda: "late" not in machines(home), 60)
    finally:
        home.set_policy()
    assert git(project, "show", "firecell/late:notes") == "so far\n"
    assert "the end of its machine's lifetime" in run(home, project, "late", None).stderr


class Terminal:
    def __init__(self, home, project):
        self._home, self._project = home, project
        self.command = shlex.join([*home.command, "run", "shell", "--name"])

    def tmux(self, *arguments):
        command = ["tmux", "-f", "/dev/null", "-S", self._project.parent / "tmux", *arguments]
        return subprocess.check_output(command, env=self._home.environment, text=True)

    def open(self):
        self.tmux("new-session", "-d", "-x", "90", "-y", "30", "-c", self._project, "bash --norc")

    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    async def see(self, text, after=None):
        if after is not None:
            self.tmux("send-keys", after, "Enter")
        try:
            await until(lambda: text in self.screen())
        except TimeoutError:
            pytest.fail(f"{text!r} is not on the screen:\n{self.screen()}")


@pytest.fixture
def terminal(home, project):
    terminal = Terminal(home, project)
    terminal.open()
    terminal.tmux("set", "-s", "exit-empty", "off")
    yield terminal
    terminal.tmux("kill-server")


@pytest.mark.slow
@needs("tmux")
async def test_an_interactive_run_outlives_its_terminal(home, project, terminal):
    tmux, see = terminal.tmux, terminal.see
    (home.path / "runs/local/.agreed-shell.json").unlink(missing_ok=True)
    await see("Go ahead? [y/N]", f"{terminal.command} live")
    await see("agent@live:~/app$", "y")
    await see("30 90", "stty size")
    tmux("resize-window", "-x", "120", "-y", "40")
    await see("resized", "until [ $(tput cols) = 120 ]; do sleep 0.1; done; echo re''sized")
    await see("asleep", "(echo a''sleep; exec sleep 600)")
    tmux("send-keys", "C-c")
    await see("status 130", "echo status $?")

    await see("Refused: no.example.com", "curl -s no.example.com; seq 100")
    await see("39 120", "clear; stty size")
    assert "Refused: no.example.com" in terminal.screen().splitlines()[-1]
    # A guest that makes the terminal talk all the time neither opens the prompt nor answers it.
    await see("noisy", r"(while printf '\e[?1004h\035'; do sleep .1; done &) ; echo no''isy")
    tmux("send-keys", "C-]")
    await see("1  Allow no.example.com")
    await see("[y/N]", "1")
    assert "no.example.com" not in home.cli("machine", "egress", "live").stdout
    await see("Allowed no.example.com", "y")
    assert "no.example.com" in home.cli("machine", "egress", "live").stdout
    assert "example.com" not in home.home.policy("local").read_text()
    await see("noisy", "")

    await see("line 39", "seq -f 'line %g' 500 > notes; less notes")
    tmux("kill-session")
    terminal.open()
    await see("line 1\n", f'{terminal.command} live; echo "ended $?"; stty -a | grep -o .icanon')
    await until(lambda: tmux("display", "-p", "#{alternate_on}") == "1\n")
    await see("line 500", "G")
    tmux("send-keys", "q")
    await see("ready", "clear; echo re''ady")
    # Bracketed, its first line is not run before Enter is pressed.
    tmux("set-buffer", "echo one >> pasted\necho two >> pasted")
    tmux("paste-buffer", "-p")
    await see("echo two")
    assert home.cli("machine", "exec", "live", "--", "ls app", input="").stdout == "notes\n"
    tmux("send-keys", "Enter")
    await see("ended 5\n icanon", "exit 5")
    assert git(project, "show", "firecell/live:pasted") == "one\ntwo\n"


@pytest.mark.slow
@needs("tmux")
async def test_a_person_takes_over_a_headless_run(home, project, terminal):
    tmux, see = terminal.tmux, terminal.see
    script = "echo begun | tee notes; curl -s no.example.com; sleep 999"
    assert run(home, project, "over", script, "--detach").returncode == 0
    await see("firecell runs allow over no.example.com", f'{terminal.command} over; echo "left $?"')
    await see("begun")
    refusal = home.cli("runs", "allow", "over", "no.example.com", check=False, input="")
    assert "only a person may allow it" in refusal.stderr
    tmux("send-keys", "C-]")
    await see("Choose one")
    await see("left 0", "d")
    allow = shlex.join([*home.command, "runs", "allow", "over", "no.example.com"])
    await see("[y/N]", f"clear; {allow}")
    await see("Allowed.", "y")
    assert "no.example.com" in home.cli("machine", "egress", "over").stdout

    await see("agent@over:~/app$", f'{terminal.command} over --take-over; echo "ended $?"')
    await see("written", "echo by hand >> notes; echo writ''ten")
    assert "The work is on the branch" in home.cli("runs", "stop", "over").stderr
    await see("ended 129")
    assert git(project, "show", "firecell/over:notes") == "begun\nby hand\n"
