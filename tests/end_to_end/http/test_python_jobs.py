"""Commands for programs: exact bytes, as they flow, on this host and through a server."""

import hashlib
import io
import os
import random
import signal
import subprocess
import sys
import threading

import anyio
import pytest

from sandbox_core import AsyncFirecell, Firecell, FirecellError
from sandbox_core.api.streams import MAX_COMMAND_BYTES, MAX_INPUT_BYTES
from sandbox_core.guest.agent.protocol import KEPT_HEAD_BYTES, KEPT_TAIL_BYTES
from tests.support.hosted import SMALL, audit, eventually, new_token, refusal, set_policy

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

NOISE = random.Random(20).randbytes(5 * 2**20)
COUNTED = b"".join(b"%d\n" % n for n in range(1, 1_000_001))
only_local = pytest.mark.parametrize("where", ["local"], indirect=True)


@pytest.fixture
def machine(where):
    return Firecell(**where).create("one", **SMALL)


def error_of(call, *arguments, **options):
    with pytest.raises(FirecellError) as caught:
        call(*arguments, **options)
    return caught.value


def test_bytes_go_in_and_out_whole_and_unchanged(machine):
    result = machine.run(
        r"tee copy; head -c 1500000 copy >&2; printf '\e\0\377'; exit 7", stdin=NOISE
    )
    assert (result.ok, result.status, result.exit_code) == (False, "exited", 7)
    assert (result.stdout == NOISE + b"\x1b\0\xff", result.stderr == NOISE[:1_500_000]) == (
        True,
        True,
    )
    assert result.effects["files"]["added"] == ["/home/agent/copy"]
    for stdin in ("é", io.BytesIO("é".encode()), iter([b"\xc3", b"", b"\xa9"])):
        assert machine.run("cat", stdin=stdin).stdout == "é".encode()
    assert machine.run("cat").ok
    assert machine.run("head -c 3", stdin=iter(lambda: NOISE, None)).stdout == NOISE[:3]
    assert error_of(machine.run, "cat", stdin=[1]).code == "invalid_argument"
    assert machine.jobs() == []


def test_arguments_stay_arguments_and_may_be_long(machine):
    words = ["a b", "$HOME", "'; touch x; '", "", "*", "-n", "é\n"]
    assert machine.run(["printf", r"%s\0", *words]).stdout.decode().split("\0")[:-1] == words
    assert machine.run(["no such program"]).exit_code == 127
    long = ["é" * 30_001] * 20
    assert machine.run(["printf", "%s", *long]).stdout.decode() == "".join(long)
    script = f"# {'x' * 200_000}\nv='a  b'; echo $# $v; cat"
    assert machine.run(script, stdin=b"in").stdout == b"0 a b\nin"
    for command in ("", [], "x" * (MAX_COMMAND_BYTES + 1), ["a\0"], 7):
        assert error_of(machine.run, command).code == "invalid_argument"


def test_a_slow_callback_holds_the_command_and_misses_nothing(machine):
    digest, was_done = hashlib.sha256(), []

    def take(data):
        digest.update(data)
        if not was_done:
            was_done.append(
                machine.run("timeout 1 sh -c 'until [ -e done ]; do sleep .1; done'").ok
            )

    result = machine.run("seq 1000000; touch done; echo last >&2", on_stdout=take)
    assert (was_done, result.stdout, result.stderr) == ([False], b"", b"last\n")
    assert digest.digest() == hashlib.sha256(COUNTED).digest()


@only_local
def test_output_outlives_a_rollback_and_a_timeout(machine):
    def dawdle(data):
        seen.append(data)
        machine.read("/etc/hostname")

    seen = []
    result = machine.run("touch new; seq 1000000; false", rollback="on_failure", on_stdout=dawdle)
    assert (result.rolled_back, b"".join(seen) == COUNTED) == (True, True)
    assert not machine.run("test -e new").ok
    seen = []
    result = machine.run("seq 1000000000", timeout_s=0.5, on_stdout=dawdle)
    assert (result.status, b"".join(seen)[: len(COUNTED)] in COUNTED) == ("timed_out", True)


def test_another_process_finds_a_job_and_talks_to_it(machine, where):
    job = machine.start(
        "echo ready; while read -r line; do echo got $line; done; exit 4", label="é"
    )
    assert job.read().stdout == b"ready\n"
    script = (
        f"from sandbox_core import Firecell; (job,) = Firecell(**{where}).get('one').jobs()\n"
        "job.write('two\\n'); print(job.name, job.pid, job.label)"
    )
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ, text=True)
    assert found.split() == [job.name, str(job.pid), "é"]
    with pytest.raises(TimeoutError):
        job.wait(timeout_s=0.2)
    job.write(b"three\n", close=True)
    result = job.wait()
    assert (result.exit_code, result.stdout) == (4, b"got two\ngot three\n")
    assert machine.job(job.name).wait().stdout == b"ready\ngot two\ngot three\n"
    with pytest.raises(BrokenPipeError):
        job.write(b"late")
    assert error_of(machine.job, "job-absent").code == "not_found"


def test_a_terminal_is_resized_and_signalled(machine):
    script = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size; while :; do sleep .05; done"
    job = machine.start(script, terminal=(30, 90))
    lines = (line for output in job.stream() for line in output.stdout.split())
    assert (next(lines), next(lines)) == (b"30", b"90")
    job.resize(40, 120)
    assert (next(lines), next(lines)) == (b"40", b"120")
    job.signal("INT")
    assert job.wait().exit_code == 9


@only_local
def test_unread_output_blocks_nothing_and_its_loss_is_told(machine):
    command = "read -r; seq 1000000; touch done"
    wait_until_done = "until [ -e done ]; do sleep .05; done; rm done"
    job = machine.start(command)
    with pytest.raises(TimeoutError):  # Its only reader comes and goes.
        job.wait(timeout_s=0.3)
    job.write("\n")
    assert machine.run(wait_until_done, timeout_s=20).ok
    assert "are gone" in error_of(job.wait).message
    assert job.wait(skip_gaps=True).stdout == COUNTED[:KEPT_HEAD_BYTES] + COUNTED[-KEPT_TAIL_BYTES:]
    assert job.missed_bytes == len(COUNTED) - KEPT_HEAD_BYTES - KEPT_TAIL_BYTES

    job = machine.start(command, wait_for_reader=True)
    with pytest.raises(TimeoutError):
        job.wait(timeout_s=0.3)
    job.write("\n")
    assert not machine.run(wait_until_done, timeout_s=1).ok
    assert machine.job(job.name).wait().stdout == COUNTED


@only_local
def test_a_job_goes_on_in_a_fork_and_after_hibernating(machine, acme):
    job = machine.start("echo before; read -r word; echo $word")
    assert job.read().stdout == b"before\n"
    with machine.fork() as fork:
        twin = fork.job(job.name)
        twin.write("fork\n")
        assert twin.wait().stdout == b"before\nfork\n"
    acme.ok("POST", "/v1/machines/one/suspend", hibernate=True)
    path = f"/v1/machines/one/jobs/{job.name}/output?stdout_offset=7&wait_s=0.1"
    assert acme.ok("GET", path)["end"] is None
    assert acme.ok("GET", "/v1/machines/one")["state"] == "hibernated"
    job.write("parent\n")
    assert job.wait().stdout == b"parent\n"


@only_local
def test_any_account_can_be_the_user_where_root_can(machine, served):
    assert machine.run("useradd -m -u 1500 -G adm bob", user="root").ok
    assert machine.run("id -Gn; pwd", user="bob").stdout == b"bob adm\n/home/bob\n"
    assert machine.exec("whoami", user="1500").stdout == "bob\n"
    assert machine.run("pwd", user="nobody").stdout == b"/\n"
    machine.write("note", "mine", user="bob")
    assert machine.run("stat -c %U /home/bob/note", user="bob").stdout == b"bob\n"
    assert machine.run("id -Gn").stdout == b"agent\n"
    for user in ("absent", "a b", "-x", ""):
        assert error_of(machine.run, "true", user=user).code == "invalid_argument"
        assert error_of(machine.read, "note", user=user).code == "invalid_argument"
    job = machine.start("cat", user="bob")
    set_policy(served.sandbox, "acme", "allow_root = false")
    for user in ("bob", "0"):
        assert error_of(machine.run, "true", user=user).code == "policy_denied"
        assert error_of(machine.read, "note", user=user).code == "policy_denied"
    assert error_of(job.write, "id\n").code == "policy_denied"
    assert machine.run("true").ok


async def test_cancelling_run_kills_it_and_cancelling_wait_does_not(where):
    machine = await AsyncFirecell(**where).create("one", **SMALL)

    async def cancel(data):
        scope.cancel()

    with anyio.CancelScope() as scope:
        await machine.run("trap '' HUP; echo up; sleep 600", on_stdout=cancel)
    job = await machine.start("echo up; sleep 600")
    with anyio.CancelScope() as scope:
        await job.wait(on_stdout=cancel)
    assert [each.name for each in await machine.jobs()] == [job.name]
    await job.kill()
    assert (await job.wait()).status == "killed"


@only_local
async def test_cancelling_loses_no_output_and_spoils_no_input(where):
    machine = await AsyncFirecell(**where).create("one", **SMALL)

    async def cancel(data):
        scope.cancel()
        await anyio.sleep_forever()

    job = await machine.start("echo out; echo err >&2")
    await (await machine.job(job.name)).wait()  # So that both streams come in one answer.
    with anyio.CancelScope() as scope:
        await job.wait(on_stdout=cancel)
    result = await job.wait()
    assert (result.stdout, result.stderr) == (b"", b"err\n")

    job = await machine.start("until [ -e go ]; do sleep .05; done; tr -d '\\0'")
    for data in (bytes(MAX_INPUT_BYTES), b"never sent"):
        with anyio.move_on_after(0.3) as scope:
            await job.write(data)
        assert scope.cancelled_caught
    await machine.write("go", "")
    await job.write("last", close=True)
    assert (await job.wait()).stdout == b"last"


@only_local
def test_a_fault_or_ctrl_c_in_the_caller_kills_the_command(machine):
    command, released, main = (
        "trap '' HUP; echo up; sleep 600",
        threading.Event(),
        threading.get_ident(),
    )

    def fail(data=None):
        raise LookupError

    def interrupt_and_block(data=None):
        signal.pthread_kill(main, signal.SIGINT)
        assert released.wait(60)

    for kind, options in [
        (LookupError, {"on_stdout": fail}),
        (LookupError, {"stdin": iter(fail, None)}),
        (KeyboardInterrupt, {"on_stdout": interrupt_and_block}),
        (KeyboardInterrupt, {"stdin": iter(interrupt_and_block, None)}),
    ]:
        with pytest.raises(kind):
            machine.run(command, **options)
        assert all(job.wait(timeout_s=30).status == "killed" for job in machine.jobs())
    released.set()
    threads = set()
    machine.run("echo", on_stdout=lambda _: threads.add(threading.get_ident()))
    assert threads == {main}


@only_local
def test_a_trickle_of_output_is_gathered(machine):
    pieces = []
    trickle = "import time\nfor n in range(1000): print(n); time.sleep(0.001)"
    result = machine.run(["python3", "-c", trickle], on_stdout=pieces.append)
    assert b"".join(pieces).split() == [b"%d" % n for n in range(1000)]
    assert len(pieces) <= 40 + 25 * result.duration_ms / 1000


def test_routes_need_their_tools_and_refuse_bad_input(served, acme):
    machine = acme.create("one")
    name = acme.ok("POST", f"{machine}/jobs", argv=["cat"], open_stdin=True)["job"]
    job = f"{machine}/jobs/{name}"
    calls = [
        ("exec", "POST", f"{machine}/jobs", {"json": {"command": "true"}}),
        ("read_job", "GET", f"{machine}/jobs", {}),
        ("read_job", "GET", f"{job}/output?wait_s=0", {}),
        ("send_to_job", "POST", f"{job}/input?writer=w", {"content": b"\xff"}),
        ("send_to_job", "PATCH", job, {"json": {"size": [1, 1]}}),
        ("send_to_job", "POST", f"{job}/signal", {"json": {"signal": "TERM"}}),
    ]
    for tool in ("list_machines", "exec", "read_job", "send_to_job"):
        client = served.rest(new_token(served.sandbox, "acme", tools=[tool]))
        for needed, method, path, options in calls[:-1] if tool == "send_to_job" else calls:
            status = client.request(method, path, **options).status_code
            assert (status < 300) if needed == tool else (status == 403), (tool, path)
    acme.post(f"{job}/input?writer=w", content=b"\xff")  # A repeat.
    too_much = acme.post(f"{job}/input?writer=w", content=bytes(MAX_INPUT_BYTES + 1))
    assert refusal(too_much) == (413, "invalid_argument")
    assert refusal(acme.post(f"{job}/input?writer=w&offset=9")) == (400, "invalid_argument")
    assert refusal(acme.get(f"{job}/output?stdout_offset=9")) == (404, "not_found")
    assert refusal(acme.get(f"{job}/output?wait_s=99")) == (400, "invalid_argument")
    assert acme.ok("GET", f"{job}/output")["stdout"] == "/w=="
    assert client.post(f"{job}/signal", json={"signal": "TERM"}).status_code == 200
    assert acme.ok("GET", f"{job}/output?stdout_offset=1")["end"]["status"] == "killed"
    (started,) = eventually(lambda: audit(served.sandbox, event="job_started", job=name))
    assert started["command"] == "exec -- cat"
