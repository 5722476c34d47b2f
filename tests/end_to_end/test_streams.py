"""`firecell machine exec`, `connect` and ssh, through real pipes, terminals and programs."""

import os
import pty
import random
import shlex
import signal
import subprocess
from contextlib import contextmanager
from subprocess import PIPE

import pytest

from sandbox_core.guest.agent.protocol import MAX_UNREAD_BYTES
from tests.support.clock import scaled
from tests.support.homes import until
from tests.support.oci import needs

pytestmark = pytest.mark.anyio

NOISE = random.Random(8).randbytes(5 * 2**20)


@pytest.fixture
def running(shared_home, machine):
    @contextmanager
    def run(command, **streams):
        argv = [*shared_home.command, "machine", "exec", machine.name, "--", command]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | streams
        with subprocess.Popen(argv, env=shared_home.environment, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    return run


async def test_piped_streams_are_byte_exact_and_the_code_is_the_commands(running):
    with running(r"tee copy; head -c 1500000 copy >&2; printf '\e]0;x\a\377'; exit 7") as process:
        stdout, stderr = process.communicate(NOISE, scaled(120))
    assert process.returncode == 7
    assert (stdout == NOISE + b"\x1b]0;x\a\xff", stderr == NOISE[:1_500_000]) == (True, True)


async def test_output_comes_as_it_is_made_and_ctrl_c_reaches_the_command(running):
    script = "trap 'echo caught; exit 9' INT; echo ready; read -r a; echo got $a; read -r never"
    with running(script) as process:
        assert process.stdout.readline() == b"ready\n"
        os.write(process.stdin.fileno(), b"word\n")
        assert process.stdout.readline() == b"got word\n"
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait(scaled(30))) == (b"caught\n", 9)


@pytest.mark.slow
async def test_a_command_does_not_outlive_its_caller(running, machine):
    with running("trap 'echo no' INT; echo up; while :; do read -r never; done") as process:
        for line in (b"up\n", b"no\n", b"no\n"):
            assert process.stdout.readline() == line
            process.send_signal(signal.SIGINT)
        assert process.wait(scaled(30)) == 130
    with running("yes") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert (process.wait(scaled(30)), process.stderr.read()) == (141, b"")
    assert (await machine.tools.listed())[machine.name]["jobs"] == []


@pytest.mark.slow
async def test_a_slow_reader_holds_the_command_and_loses_nothing_to_a_fork(running, machine):
    with running("seq 1500000; touch done") as process:
        assert process.stdout.readline() == b"1\n"
        await machine.fork()
        await machine.call("suspend_machine", hibernate=True)
        await machine.run("test ! -e done")
        rest = process.stdout.read()
    assert len(rest) > 10 * MAX_UNREAD_BYTES
    assert rest == b"".join(b"%d\n" % n for n in range(2, 1_500_001))


async def test_a_terminal_gets_colours_and_no_dangerous_escape(running):
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb", 0) as terminal:
        text = r"\e[31mred\e]52;c;aGk=\a\e[6n\e[2J\eP$q\e\\ end"
        with running(f"printf '{text}'", stdout=terminal) as process:
            assert process.wait(scaled(30)) == 0
        terminal.write(b"|")
        shown = b""
        while not shown.endswith(b"|"):
            shown += screen.read(1000)
    assert shown == b"\x1b[31mred end\x1b[0m|"


@pytest.fixture
def tmux(shared_home, tmp_path):
    def run(*arguments):
        command = ["tmux", "-f", "/dev/null", "-S", tmp_path / "tmux", *arguments]
        return subprocess.check_output(command, env=shared_home.environment, text=True)

    run("new-session", "-d", "-x", "90", "-y", "30", "bash --norc")
    yield run
    run("kill-server")


@pytest.mark.slow
@needs("tmux")
async def test_a_person_takes_over_in_a_real_terminal(tmux, shared_home, machine):
    async def see(text, after=None):
        if after is not None:
            tmux("send-keys", after, "Enter")
        await until(lambda: text in tmux("capture-pane", "-p", "-J"))

    await machine.run("seq -f 'line %g' 500 > notes")
    connect = shlex.join([*shared_home.command, "machine", "connect", machine.name])
    await see(f"agent@{machine.name}:~$", f'{connect}; echo "ended $?"; stty -a | grep -o .icanon')
    await see("30 90", "stty size")
    tmux("resize-window", "-x", "120", "-y", "40")
    await see("resized", "until [ $(tput cols) = 120 ]; do sleep 0.1; done; echo re''sized")

    await see("line 39", "less notes")
    assert tmux("display", "-p", "#{alternate_on}") == "1\n"
    await see("line 500", "G")
    tmux("send-keys", "q")
    await see("30 90")

    await see("asleep", "(echo a''sleep; exec sleep 600)")
    tmux("send-keys", "C-c")
    await see("status 130", "echo status $?")

    await see("titled", r"printf '\e]2;planted\a\e[?1000h'; echo ti''tled; echo mine > by-hand")
    assert tmux("display", "-p", "#{mouse_any_flag}") == "1\n"
    assert "planted" not in tmux("display", "-p", "#{pane_title}")
    await see("ended 5\n icanon", "exit 5")
    assert tmux("display", "-p", "#{mouse_any_flag}") == "0\n"
    assert await machine.run("cat by-hand") == "mine\n"

    await see("stuck", f"clear; {connect} -- 'trap : INT; echo st''uck; sleep 600'; echo left $?")
    tmux("send-keys", "Enter", "~", ".")
    await see("left 255")
    assert (await machine.tools.listed())[machine.name]["jobs"] == []


@pytest.mark.slow
@needs("ssh")
async def test_ssh_and_scp_work_with_the_printed_config(shared_home, machine, tmp_path):
    (tmp_path / "config").write_text(shared_home.cli("machine", "ssh-config").stdout)
    (tmp_path / "sent").write_bytes(NOISE)
    host = f"{machine.name}.firecell"

    def run(program, *arguments):
        command = [program, "-F", "config", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=scaled(120)
        )

    done = run("ssh", host, "whoami; which pip; exit 4")
    assert (done.returncode, done.stdout, done.stderr) == (4, "agent\n/opt/venv/bin/pip\n", "")
    assert run("ssh", "-tt", host, "tty").stdout.startswith("/dev/pts/")
    assert run("ssh", f"root@{host}", "whoami").stdout == "root\n"
    assert run("ssh", host, "setsid sleep 600 >/dev/null 2>&1 &").returncode == 0
    await machine.run("while ls /dev/shm/tmp.*; do sleep 0.1; done; pgrep -f '^sleep 600'")
    assert run("scp", "sent", f"{host}:there").returncode == 0
    assert run("scp", f"{host}:there", "back").returncode == 0
    assert (tmp_path / "back").read_bytes() == NOISE
    assert "There is no machine `absent`" in run("ssh", "absent.firecell", "true").stderr
    shared_home.set_policy("allow_root = false")
    try:
        assert "limits.allow_root" in run("ssh", f"root@{host}", "true").stderr
    finally:
        shared_home.set_policy()
