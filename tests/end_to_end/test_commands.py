"""Commands that never wedge."""

import re
import signal

import anyio
import pytest

from sandbox_core.guest.agent.protocol import KEPT_HEAD_BYTES, KEPT_TAIL_BYTES, MAX_RUNNING_JOBS

pytestmark = pytest.mark.anyio

SLEEPS = "pgrep -c -x sleep; true"
# A child in the background, one in a session of its own, and one that ignores a polite signal.
TREE = "sleep 300 & setsid sleep 300 & (trap '' TERM; sleep 300) & "


async def test_a_timeout_keeps_the_output_and_ends_the_whole_tree(machine):
    result = await machine.exec(f"echo a; {TREE} sleep 300; echo b", timeout_s=2)
    assert (result["status"], result["stdout"], result["effects"]) == ("timed_out", "a\n", {})
    assert result["duration_ms"] >= 2000
    assert await machine.run(SLEEPS) == "0\n"


async def test_a_background_child_lives_on_and_is_named(machine):
    result = await machine.exec(
        "(while :; do echo chatter; sleep 0.1; done) & sleep 300 & echo $! >&2"
    )
    pid = result["stderr"].strip()
    assert result["status"] == "exited"
    assert f"{pid} sleep 300" in result["effects"]["processes_left"]
    # The other would die of SIGPIPE if nobody read what it prints.
    assert (
        await machine.run(f"sleep 1; pgrep -f 'echo chatte[r]' >&2 && cat /proc/{pid}/comm")
        == "sleep\n"
    )

    await machine.call("send_to_job", job=result["job"], signal="kill")
    assert await machine.run(f"while [ -e /proc/{pid} ]; do :; done; {SLEEPS}") == "0\n"


async def test_the_streams_can_be_opened_by_name(machine):
    result = await machine.exec("echo one > /dev/stdout; echo two > /dev/stderr; echo three | cat")
    assert (result["stdout"], result["stderr"]) == ("one\nthree\n", "two\n")


async def test_stdin_is_closed_unless_given(machine):
    assert await machine.run("cat") == ""
    assert await machine.run("cat", stdin="é\n'$(x)") == "é\n'$(x)"
    assert await machine.run("wc -c", stdin="x" * 1_000_000) == "1000000\n"
    assert await machine.run("echo unread", stdin="x" * 1_000_000) == "unread\n"


async def test_cwd_and_env(machine):
    assert await machine.run('mkdir d; echo "$A"', env={"A": "a b\n$c"}) == "a b\n$c\n"
    assert await machine.run("pwd; echo ${A-unset}", cwd="d") == "/home/agent/d\nunset\n"
    error = await machine.error("exec", command="touch /tmp/ran", cwd="/nope")
    assert error.startswith("invalid_argument")
    assert "/nope" in error
    await machine.run("test ! -e /tmp/ran")


async def test_a_named_shell_carries_its_directory_and_variables(machine):
    await machine.run("cd /tmp; export A=1 B=$'two\\nlines'; local_only=3; unset PAGER", shell="s")
    look = 'pwd; echo "${A-}|${B-}|${local_only-}|${PAGER-}|$#"'
    assert await machine.run(look, shell="s") == "/tmp\n1|two\nlines|||0\n"
    for other in ({}, {"shell": "t"}):
        assert await machine.run(look, **other) == "/home/agent\n|||cat|0\n"
    assert await machine.run("echo ${A-}", shell="s", user="root") == "\n"

    endings = {"exit 7": 7, "set -eux; false": 1, "trap 'echo bye' EXIT; (exit 5)": 5}
    for ending, code in endings.items():
        result = await machine.exec(f"export A={code}; {ending}", shell="s")
        assert result["exit_code"] == code
        assert "firecell" not in result["stderr"]
        assert await machine.run("echo $A", shell="s") == f"{code}\n"
    await machine.exec("export A=killed; sleep 300", shell="s", timeout_s=1)
    assert (await machine.exec("if", shell="s"))["exit_code"] == 2
    assert await machine.run("echo $A", shell="s") == "5\n"

    slow = await machine.exec("mkfifo go; read <go; export SLOW=1", shell="s", wait_s=0)
    await machine.run("until [ -p go ]; do :; done; cd /usr; export A=newer", shell="s")
    await machine.run("echo >/tmp/go")
    await machine.call("read_job", job=slow["job"])
    assert await machine.run("echo $PWD $A $SLOW", shell="s") == "/usr newer 1\n"


async def test_a_long_command_returns_running_and_goes_on(machine):
    await machine.run("mkfifo go")
    messages = []

    async def note(progress, total, message):
        messages.append(message)

    arguments = {"machine": machine.name, "command": "echo first; read <go; echo last", "wait_s": 3}
    result = await machine.tools.client.call_tool("exec", arguments, progress_callback=note)
    first = result.structured_content
    assert (first["status"], first["exit_code"], first["stdout"]) == ("running", None, "first\n")
    assert first["job"] in messages[0]
    (listed,) = (await machine.tools.listed())[machine.name]["jobs"]
    assert listed == {"job": first["job"], "command": arguments["command"]}

    await machine.run("echo >go")
    rest = await machine.call(
        "read_job", job=first["job"], stdout_offset=first["next_stdout_offset"]
    )
    assert (rest["status"], rest["exit_code"], rest["stdout"]) == ("exited", 0, "last\n")
    assert (await machine.call("read_job", job=first["job"]))["stdout"] == "first\nlast\n"
    assert (await machine.error("read_job", job="job-0")).startswith("not_found")


async def test_signals(machine):
    job = (await machine.exec(f"{TREE} echo ready; wait", wait_s=1))["job"]
    assert "interactive" in await machine.error("send_to_job", job=job, stdin="x")
    result = await machine.call("send_to_job", job=job, signal="KILL")
    assert (result["status"], result["exit_code"]) == ("killed", 137)
    assert await machine.run(SLEEPS) == "0\n"

    job = (
        await machine.exec("trap 'echo tidy; exit 3' TERM; touch set; sleep 300 & wait", wait_s=0)
    )["job"]
    await machine.run("until [ -e set ] && pgrep -x sleep; do :; done")
    result = await machine.call("send_to_job", job=job, signal="SIGTERM")
    assert (result["status"], result["exit_code"], result["stdout"]) == ("exited", 3, "tidy\n")
    assert "already ended" in (await machine.call("send_to_job", job=job, stdin="x"))["notes"][0]


async def until_it_prints(machine, result, ending):
    text = result["stdout"]
    with anyio.fail_after(60):
        while not text.endswith(ending):
            offset = result["next_stdout_offset"]
            result = await machine.call("read_job", job=result["job"], stdout_offset=offset)
            text += result["stdout"]
    return text


@pytest.mark.lane
async def test_a_python_repl(machine):
    started = await machine.exec("python3 -q", interactive=True)
    job = started["job"]
    assert started["status"] == "running"
    assert await until_it_prints(machine, started, ">>> ") == ">>> "

    async def say(**arguments):
        return await until_it_prints(
            machine, await machine.call("send_to_job", job=job, **arguments), ">>> "
        )

    assert await say(stdin="6 * 7\n") == "6 * 7\n42\n>>> "
    assert "True" in await say(stdin="import os; os.isatty(os.open('/dev/tty', 0))\n")
    sleeping = await machine.call(
        "send_to_job", job=job, stdin="import time; print(1); time.sleep(300)\n"
    )
    await until_it_prints(machine, sleeping, "\n1\n")
    assert "KeyboardInterrupt" in await say(signal="INT")
    assert await say(stdin="time.__name__\n") == "time.__name__\n'time'\n>>> "
    await machine.call("send_to_job", job=job, close_stdin=True)
    assert (await machine.call("read_job", job=job))["exit_code"] == 0


async def test_a_terminal_takes_long_lines_and_an_end_in_mid_line(machine):
    command = "seq 50000; stty -echo; echo ready; wc -c"
    started = await machine.exec(command, interactive=True)
    await until_it_prints(machine, started, "ready\n")
    job = started["job"]
    await machine.call("send_to_job", job=job, stdin="x" * 9000 + "\nabc", close_stdin=True)
    assert (await machine.call("read_job", job=job))["stdout"].endswith("ready\n9004\n")


async def test_a_reply_is_not_hidden_behind_a_large_print(machine):
    job = (await machine.exec("read; seq 50000; echo done", interactive=True))["job"]
    result = await machine.call("send_to_job", job=job, stdin="\n")
    assert result["stdout"].endswith("50000\ndone\n")
    assert result["stdout_gap"]["offset"] == 0


async def test_all_that_a_terminal_holds_when_its_job_ends_is_kept(machine):
    # A terminal makes two bytes of each newline, and on gVisor takes all of these in one write.
    script = "import os; os.write(1, b'\\n' * 130000 + b'done'); os._exit(0)"
    job = (await machine.exec(f'read; exec python3 -c "{script}"', interactive=True))["job"]
    await machine.call("send_to_job", job=job, stdin="\n")
    ended = await machine.call("read_job", job=job)
    assert (ended["exit_code"], ended["stdout"][-5:]) == (0, "\ndone")


async def cancel_once_running(machine, **arguments):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: machine.exec(**arguments))
        await machine.run("until pgrep -x sleep; do :; done")
        tasks.cancel_scope.cancel()


async def test_cancelling_ends_the_tree(machine):
    await cancel_once_running(machine, command=f"{TREE} wait")
    await machine.run("while pgrep -x sleep; do :; done", timeout_s=30)


async def test_with_a_request_id_cancelling_only_detaches(machine):
    arguments = {"command": "echo ran >> log; sleep 300; echo woken", "request_id": "r1"}
    await cancel_once_running(machine, **arguments)
    assert (await machine.exec(**arguments, wait_s=1))["status"] == "running"
    await machine.run("pkill -x sleep")
    first = await machine.exec(**arguments)
    assert first["stdout"] == "woken\n"
    assert await machine.exec(**arguments) == first
    assert await machine.run("cat log") == "ran\n"
    assert "other arguments" in await machine.error("exec", command="true", request_id="r1")


async def test_repeats_that_arrive_together_do_nothing_twice(tools):
    names, jobs = set(), set()

    async def create_and_run():
        machine = await tools.create(request_id="make-one")
        names.add(machine.name)
        jobs.add((await machine.exec("echo ran >> log", request_id="run-once"))["job"])
        assert await machine.run("cat log") == "ran\n"

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(create_and_run)
    assert len(names) == len(jobs) == 1
    assert await tools.names() == names

    create = "create_isolated_machine"
    assert "other arguments" in await tools.error(create, request_id="make-one", vcpus=2)
    await tools.call("destroy_machine", machine=names.pop())
    assert "since been destroyed" in await tools.error(create, request_id="make-one")


async def test_jobs_and_request_ids_outlive_the_daemon(machine, shared_home):
    await machine.run("mkfifo go")
    done = await machine.exec("echo $SRANDOM", request_id="done")
    job = (await machine.exec("echo before; read <go; echo after", wait_s=0))["job"]
    await machine.call("read_job", job=done["job"])
    shared_home.kill_daemon()
    await machine.run("echo >go")
    assert (await machine.call("read_job", job=job))["stdout"] == "before\nafter\n"
    assert await machine.exec("echo $SRANDOM", request_id="done") == done


async def test_many_jobs_run_at_once(machine):
    command = "trap 'echo $N; exit' USR1; echo >> ready; read -t 300 <> <(:)"
    jobs = [
        (await machine.exec(command, env={"N": str(n)}, wait_s=0))["job"]
        for n in range(MAX_RUNNING_JOBS)
    ]
    assert (await machine.error("exec", command="true")).startswith("limit_reached")
    await machine.call("send_to_job", job=jobs.pop(), signal="KILL")
    await machine.run(f"until [ $(wc -l < ready) -ge {MAX_RUNNING_JOBS - 1} ]; do :; done")
    for n, job in enumerate(jobs):
        assert (await machine.call("send_to_job", job=job, signal="USR1"))["stdout"] == f"{n}\n"


async def test_long_output_can_be_paged_through_whole(machine):
    result = await machine.exec("seq 20000")
    expected = "".join(f"{n}\n" for n in range(1, 20001))
    head, marker, tail = re.split(r"(\[firecell: .*\]\n)", result["stdout"])
    gap = result["stdout_gap"]
    assert (head + expected[gap["offset"] :][: gap["size_bytes"]] + tail) == expected
    assert f"{gap['size_bytes']} bytes" in marker

    text = head
    while gap is not None:
        page = await machine.call("read_job", job=result["job"], stdout_offset=gap["offset"])
        assert len(page["stdout"]) <= 10_000
        text, gap = text + page["stdout"], page.get("stdout_gap")
    assert text == expected


@pytest.mark.slow
async def test_gigabytes_of_output_give_head_tail_and_the_count_dropped(machine):
    await machine.run("seq 1000000 | head -c 1000000 > block")
    flood = "import os; b = open('block', 'rb').read(); [os.write(1, b) for _ in range(2000)]"
    result = await machine.exec(f'echo start; python3 -c "{flood}"; echo end', wait_s=250)
    size_bytes = 2_000_000_000 + len("start\nend\n")
    assert result["stdout"].startswith("start\n1\n2\n")
    assert result["stdout"].endswith("end\n")
    assert len(result["stdout"]) <= 10_000
    assert result["next_stdout_offset"] == size_bytes
    assert result["stdout_gap"]["dropped_bytes"] == size_bytes - KEPT_HEAD_BYTES - KEPT_TAIL_BYTES


# Takes all but a sliver of the memory, then needs more of a file at once than fits in that.
THRASH = """
import mmap
def room():
    read = lambda name: open("/sys/fs/cgroup/jobs/memory." + name).read().split()
    return int(read("max")[0]) - int(read("stat")[1])
with open("/usr/bin/git", "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
held = [b"x" * (room() - 8 * 2**20)]
while room() > 2**21:
    held.append(b"x" * 2**18)
while True:
    sum(mapped[::4096])
"""


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (":(){ :|:& };:", "fork bomb"),
        (
            "python3 -c 'import os\nwhile True:\n try: os.fork()\n except OSError: pass'",
            "fork bomb",
        ),
        ("python3 -c 'x = []\nwhile True: x.append(b\"x\" * 2**20)'", "out of memory"),
        pytest.param(
            f"python3 -c '{THRASH}'", "out of memory", marks=pytest.mark.engine(runs_linux=True)
        ),
        ("fallocate -l 900M big; cat /dev/zero > rest", "disk is full"),
    ],
    ids=["fork bomb in the background", "fork bomb", "memory hog", "thrashing", "full disk"],
)
async def test_a_runaway_ends_in_a_result_that_says_so(tools, command, words):
    machine = await tools.create(memory_mib=256, disk_gib=1)
    result = await machine.exec(command, wait_s=90)
    assert words in " ".join(result["notes"])
    after = await machine.exec("rm -f big rest; echo alive; ps -e | grep -cE 'bash|python3$'")
    assert after["stdout"].startswith("alive\n")
    assert int(after["stdout"].split()[1]) <= 2
    assert "notes" not in after


@pytest.mark.slow
async def test_a_hung_machine_fails_by_a_deadline_and_delays_nobody(tools, shared_home):
    hung, other = await tools.create(), await tools.create()
    vmm = shared_home.kernel(hung.name)
    vmm.send_signal(signal.SIGSTOP)
    errors = []

    async def wait_in_vain():
        errors.append(await hung.error("exec", command="sleep 5; touch late"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait_in_vain)
        while not (await tools.listed())[hung.name]["jobs"]:
            pass
        assert await other.run("echo free") == "free\n"
        assert errors == []
    assert errors[0].startswith("machine_failed")
    assert await hung.state() == "failed"

    vmm.send_signal(signal.SIGCONT)
    assert await hung.run("sleep 6; ls") == ""
    assert await hung.state() == "running"


async def test_destroying_a_machine_ends_the_calls_that_wait_on_it(machine):
    async def destroy_once_running():
        await machine.run("until pgrep -x sleep; do :; done")
        await machine.call("destroy_machine")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(destroy_once_running)
        assert "has been destroyed" in await machine.error("exec", command="sleep 300")
