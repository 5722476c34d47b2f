"""Commands and terminals, through E2B's own SDK."""

import hashlib
import os

import e2b
import pytest

from tests.support.hosted import audit, eventually, serve

pytestmark = pytest.mark.slow


def test_a_command_runs_as_e2bs_user_and_gives_its_exact_output(box, served):
    run = box.commands.run
    assert (
        run("echo $USER $HOME $PWD $A", envs={"A": "b"}).stdout == "user /home/user /home/user b\n"
    )
    assert run("mkdir d; command -v python").stdout == "/opt/venv/bin/python\n"
    assert [run("pwd", cwd=cwd).stdout for cwd in ("d", "~/d")] == ["/home/user/d\n"] * 2
    assert run("id -un; pwd", user="root").stdout == "root\n/root\n"
    assert run("print(6 * 7)", shell=["python3", "-c"]).stdout == "42\n"
    assert run("seq 500000").stdout == "".join(f"{n}\n" for n in range(1, 500_001))
    with pytest.raises(e2b.CommandExitException) as failed:
        run(r"printf 'a\0\033[1m'; echo no >&2; exit 3")
    assert (failed.value.stdout, failed.value.stderr) == ("a\0\x1b[1m", "no\n")
    assert failed.value.exit_code == 3
    eventually(lambda: audit(served.sandbox, machine=box.sandbox_id, command="seq 500000"))
    for wrong in ({"cwd": "nowhere"}, {"user": "nobody-at-all"}, {"envs": {"a b": ""}}):
        with pytest.raises(e2b.InvalidArgumentException):
            run("true", **wrong)

    run("echo 'export INSTALLED=yes' >> ~/.profile")
    assert run("echo $INSTALLED").stdout == "yes\n"

    with pytest.raises(e2b.TimeoutException):
        run("sleep 1000", timeout=0.5)
    eventually(lambda: not box.commands.list())


def test_a_background_command_takes_input_and_is_found_by_another_server(box, served):
    data = os.urandom(700_000)
    started = box.commands.run("sha256sum", background=True, stdin=True, envs={"A": "b"})
    started.send_stdin(data)
    started.disconnect()
    with serve(served.sandbox) as other:
        again = e2b.Sandbox.connect(box.sandbox_id, api_url=other.url, sandbox_url=other.url)
        (listed,) = again.commands.list()
        assert (listed.pid, listed.args[-1], listed.envs) == (started.pid, "sha256sum", {"A": "b"})
        handle = again.commands.connect(listed.pid)
        again.commands.stream_input(listed.pid, [b"one", b"two"])
        handle.close_stdin()
        assert handle.wait().stdout.split()[0] == hashlib.sha256(data + b"onetwo").hexdigest()


def test_a_command_outlives_its_client_and_ends_when_it_or_its_sandbox_is_killed(box):
    flood = box.commands.run(
        "read; head -c 100M /dev/zero; touch done", background=True, stdin=True
    )
    flood.disconnect()
    box.commands.send_stdin(flood.pid, "\n")
    eventually(lambda: box.files.exists("done"))

    sleeper = box.commands.run("sleep 1000", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="takes no input"):
        sleeper.send_stdin("x")
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, sleeper.kill()) == (-1, False)

    sleeper = box.commands.run("sleep 1000", background=True)
    box.kill()
    with pytest.raises(e2b.SandboxException, match="sandbox was killed"):
        sleeper.wait()
    with pytest.raises(e2b.SandboxException, match="was not found"):
        box.files.exists("done")


def test_a_terminal_is_resized_and_typed_into(box):
    terminal, shown = box.pty.create(e2b.PtySize(rows=24, cols=80)), bytearray()
    box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=111))
    box.pty.send_stdin(terminal.pid, b"stty size; command -v python; exit\n")
    assert terminal.wait(on_pty=shown.extend).exit_code == 0
    assert b"30 111\r\n/opt/venv/bin/python\r\n" in shown
