import os
import signal

import anyio
import pytest

from sandbox_core.errors import FirecellError
from sandbox_core.system import programs
from sandbox_core.system.process import Process
from sandbox_core.system.programs import find_program, run_program

pytestmark = pytest.mark.anyio

WAIT_S = 10
END_WAIT_S = 3


class Family:
    """Runs a script that prints pids, and holds on to those processes."""

    def __init__(self, gate):
        self.members = []
        self.scope = anyio.CancelScope()
        self._gate = gate

    async def run(self, script, *, timeout_s=WAIT_S, cancel=False):
        async def hold(line):
            for pid in map(int, line.split()):
                self.members.append(Process(pid, os.pidfd_open(pid)))
            if cancel:
                self.scope.cancel()
            os.write(gate, b"\n")

        # The script can `read` from this, so as to go on only once its pids are held.
        os.mkfifo(self._gate)
        gate = os.open(self._gate, os.O_RDWR)
        try:
            with self.scope:
                await run_program(
                    ["sh", "-c", script], timeout_s=timeout_s, stdin=self._gate, on_line=hold
                )
        finally:
            os.close(gate)

    async def survivors(self):
        assert self.members
        with anyio.move_on_after(END_WAIT_S):
            for member in self.members:
                await member.wait()
        return [member.pid for member in self.members if member.alive]


@pytest.fixture
async def family(tmp_path):
    family = Family(tmp_path / "gate")
    yield family
    for member in family.members:
        member.send(signal.SIGKILL)
        member.close()


async def test_both_streams_are_reported_and_the_last_lines_returned():
    seen = []

    async def on_line(line):
        seen.append(line)

    output = await run_program(
        ["sh", "-c", "seq 19; echo 20 >&2; printf unfinished"], timeout_s=WAIT_S, on_line=on_line
    )
    assert seen == [str(number) for number in range(1, 21)]
    assert output.splitlines() == [*seen[-11:], "unfinished"]


async def test_a_long_line_is_cut():
    command = ["sh", "-c", "head -c 1000000 /dev/zero | tr '\\0' x; echo; echo end"]
    assert await run_program(command, timeout_s=WAIT_S) == "x" * 500 + "\nend"


async def test_input_and_environment_reach_the_program(tmp_path):
    (tmp_path / "input").write_text("from a file\n")
    output = await run_program(
        ["sh", "-c", 'cat; echo "$WORD"'],
        timeout_s=WAIT_S,
        stdin=tmp_path / "input",
        environment={"WORD": "from a variable"},
    )
    assert output == "from a file\nfrom a variable"


async def test_system_programs_are_found_without_a_path_and_others_are_not_ready(monkeypatch):
    monkeypatch.delenv("PATH")
    assert find_program("sh").name == "sh"
    with pytest.raises(FirecellError, match="not_ready: `no-such-program` is not installed"):
        await run_program(["no-such-program"], timeout_s=WAIT_S)


async def test_a_failure_quotes_the_status_and_output():
    with pytest.raises(FirecellError) as caught:
        await run_program(["sh", "-c", "echo broken >&2; exit 3"], timeout_s=WAIT_S)
    assert (caught.value.code, caught.value.message) == ("not_ready", "`sh` failed (3):\nbroken")


async def test_a_failure_ends_the_children(family):
    with pytest.raises(FirecellError, match=r"failed \(3\)"):
        await family.run("sleep 60 >/dev/null 2>&1 & echo $$ $!; read go; exit 3")
    assert await family.survivors() == []


async def test_a_timeout_ends_the_children(family):
    with pytest.raises(FirecellError, match="`sh` took over 1 s"):
        await family.run("sleep 60 & echo $$ $!; wait", timeout_s=1)
    assert await family.survivors() == []


async def test_a_timeout_ends_a_child_that_outlived_the_program(family):
    with pytest.raises(FirecellError, match="`sh` took over 1 s"):
        await family.run("sleep 60 & echo $$ $!; read go", timeout_s=1)
    assert await family.survivors() == []


async def test_cancellation_lets_the_program_clean_up_and_ends_the_children(family, tmp_path):
    trap = f"trap 'echo tidy > \"{tmp_path}/note\"; exit' TERM"
    await family.run(f"sleep 60 & {trap}; echo $$ $!; wait", cancel=True)
    assert family.scope.cancelled_caught
    assert await family.survivors() == []
    assert (tmp_path / "note").read_text() == "tidy\n"


async def test_a_program_that_ignores_the_request_is_killed(family, monkeypatch):
    monkeypatch.setattr(programs, "CLEAN_UP_S", 0.2)
    await family.run("trap '' TERM; sleep 60 & echo $$ $!; wait", cancel=True)
    assert await family.survivors() == []


async def test_a_child_that_ignores_the_request_is_killed(family, monkeypatch):
    monkeypatch.setattr(programs, "CLEAN_UP_S", 0.2)
    await family.run("trap '' TERM; sleep 60 & trap - TERM; echo $$ $!; wait", cancel=True)
    assert await family.survivors() == []
