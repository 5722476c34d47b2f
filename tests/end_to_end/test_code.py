"""The tool run_code, through a real MCP client."""

import base64

import anyio
import pytest

from sandbox_core.guest.agent.protocol import MAX_PICTURES
from tests.support.homes import until
from tests.support.mcp import connect
from tests.support.pictures import png

pytestmark = pytest.mark.anyio

PNG = png(2, 2)
JS = {"language": "javascript"}
SHOW = f"from IPython.display import Image; png = {PNG!r}\n"


async def cell(machine, code, **arguments):
    return await machine.call("run_code", code=code, **arguments)


async def value(machine, code, **arguments):
    result = await cell(machine, code, **arguments)
    assert (result["status"], result["error"]) == ("exited", None), result
    return result["result"]


async def begun(machine, code, **arguments):
    """The job of a cell that prints, once it has."""
    job = (await cell(machine, code, wait_s=0, **arguments))["job"]
    while not (await machine.call("read_job", job=job, wait_s=0.1))["stdout"]:
        pass
    return job


async def images(machine, tool="run_code", **arguments):
    result = await machine.tools.client.call_tool(tool, {"machine": machine.name, **arguments})
    shown = [(c.mime_type, base64.b64decode(c.data)) for c in result.content if c.type == "image"]
    return shown, result.content[0].text


async def test_python_keeps_state_and_is_no_noise(machine):
    result = await cell(
        machine, "import os, sys\nx = 20\nprint('a')\nos.system('echo b >&2')\nx + 1"
    )
    assert (result["stdout"], result["stderr"], result["result"]) == ("a\n", "b\n", "21")
    assert (result["exit_code"], result["effects"], result.get("notes")) == (0, {}, None)
    assert await value(machine, "import asyncio\nawait asyncio.sleep(0, x * 2)") == "40"
    assert await value(machine, "asyncio.run(asyncio.sleep(0, 'own loop'))") == "'own loop'"
    assert await value(machine, "x;") is None
    assert await value(machine, "sys.prefix") == "'/opt/venv'"
    assert (await cell(machine, "!echo {x}\ndisplay([x])"))["stdout"] == "20\n[20]\n"
    assert (await cell(machine, "x", context="other"))["error"]["name"] == "NameError"
    written = await cell(machine, "open('mine.py', 'w').write('y = 7')")
    assert written["effects"] == {"files": {"added": ["/home/agent/mine.py"]}}
    assert await value(machine, "import mine; mine.y") == "7"
    pool = "import multiprocessing\ndef f(n): return n + x\n"
    assert (
        await value(machine, pool + "with multiprocessing.Pool(2) as p: r = p.map(f, [1])\nr")
        == "[21]"
    )
    assert (await machine.exec("true"))["effects"] == {}
    assert not (await machine.tools.listed())[machine.name]["jobs"]


async def test_python_errors_keep_the_context(machine):
    await cell(machine, "def f():\n    return 1 / 0")
    result = await cell(machine, "f()")
    error = result["error"]
    assert (result["exit_code"], error["name"]) == (1, "ZeroDivisionError")
    assert error["value"] == "division by zero"
    assert '"<cell 1>", line 2, in f\n    return 1 / 0' in error["traceback"]
    assert "IPython" not in error["traceback"]
    for code, name in {
        "def (": "SyntaxError",
        "input('name? ')": "EOFError",
        "exit(3)": "SystemExit",
        "%no_such_magic": "UsageError",
        "display('text', raw=True)": "TypeError",
        "class A:\n    def __repr__(self): raise KeyError\nA()": "KeyError",
    }.items():
        assert (await cell(machine, code))["error"]["name"] == name
    assert (await cell(machine, "ff"))["error"]["value"] == "name 'ff' is not defined"
    assert "pip install" in (await cell(machine, "import pandas"))["notes"][0]
    await cell(machine, "import sys\nwith open('log', 'w') as sys.stdout: print('aside')")
    assert (await cell(machine, "print('back')"))["stdout"] == "back\n"
    assert await value(machine, "f.__name__") == "'f'"


async def test_javascript_is_as_in_a_notebook(machine):
    result = await cell(machine, "const a = 1; class B {}; console.log('hi'); ({a})", **JS)
    assert (result["stdout"], result["result"], result["effects"]) == ("hi\n", "{ a: 1 }", {})
    again = "const a = await Promise.resolve(2); class B {}; a"
    assert await value(machine, again, **JS) == "2"
    imports = "import os, {\n EOL as e } from 'os'; import * as p from 'path'\n"
    text = "`\nimport x from 'y'; import('z')`"
    assert await value(machine, f"{imports}os.type() + e + p.sep + {text}", **JS) == (
        "Linux\n/\nimport x from 'y'; import('z')"
    )
    child = "void require('child_process').execSync('echo child', {stdio: 'inherit'})"
    assert (await cell(machine, child, **JS))["stdout"] == "child\n"
    error = (await cell(machine, "function f() { null.x }\nf()", **JS))["error"]
    assert (error["name"], "at f (cell-5:1" in error["traceback"]) == ("TypeError", True)
    assert "same keyword" in (await cell(machine, "let a", **JS))["notes"][0]
    assert await value(machine, "{a, b: 1}", **JS) == "{ a: 2, b: 1 }"
    assert (await cell(machine, "let (", **JS))["error"]["name"] == "SyntaxError"
    assert (await cell(machine, "display('a', {raw: true})", **JS))["error"]["name"] == "TypeError"
    unreadable = "throw Object.assign(new Error(), {message: Object.create(null)})"
    assert "cannot be shown" in (await cell(machine, unreadable, **JS))["error"]["value"]
    stray = "Promise.reject(new Error('stray')); await new Promise(r => setTimeout(r, 1)); a"
    result = await cell(machine, stray, **JS)
    assert (result["result"], "stray" in result["stderr"]) == ("2", True)
    shown, _ = await images(machine, code=f"Buffer.from('{PNG.hex()}', 'hex')", **JS)
    assert shown == [("image/png", PNG)]


@pytest.mark.slow
async def test_a_runaway_cell_is_interrupted_and_the_context_kept(machine):
    runaways = {
        "python": [
            "while True: print(x)",
            "import asyncio\ntry: await asyncio.sleep(600)\nfinally: x += 0",
            "!sleep 600",
            "import os\nwhile True: os.system('sleep 600')",
        ],
        "javascript": [
            "while (true) console.log(x)",
            "await new Promise(r => setTimeout(r, 1)); while (true) {}",
            "await new Promise(() => {})",
            "require('child_process').execSync('sleep 600')",
        ],
    }
    for language, codes in runaways.items():
        await cell(machine, "x = 5", language=language)
        for code in codes:
            result = await cell(machine, code, language=language, timeout_s=0.5)
            assert (result["status"], result.get("context_lost")) == ("timed_out", None), code
            after = "print(x)" if language == "python" else "console.log(x)"
            assert (await cell(machine, after, language=language))["stdout"] == "5\n", code
    await machine.run("! pgrep -x sleep")


async def test_a_cell_is_followed_signalled_queued_and_cancelled(machine):
    forever = "import time; x = 5; print('begun'); open('begun', 'w'); time.sleep(600)"
    for signal in ("INT", "KILL"):
        job = await begun(machine, forever)
        queued = await cell(machine, "x + 1", wait_s=0)
        withdrawn = await cell(machine, "x = 0", timeout_s=0.1)
        assert (queued["status"], withdrawn["status"]) == ("running", "timed_out")
        assert withdrawn["notes"] == ["This cell did not run."]
        result = await machine.call("send_to_job", job=job, signal=signal)
        assert (result["status"], result["error"]["name"]) == ("killed", "KeyboardInterrupt")
        assert (await machine.call("read_job", job=queued["job"]))["result"] == "6"

    await machine.run("rm begun")
    async with anyio.create_task_group() as calls:
        calls.start_soon(cell, machine, forever)
        await machine.run("until [ -e begun ]; do sleep 0.05; done")
        calls.cancel_scope.cancel()
    assert await value(machine, "x") == "5"


@pytest.mark.slow
async def test_a_lost_context_is_reported_and_replaced(machine):
    await cell(machine, "import time; x = 1")
    code = "while True:\n    try: time.sleep(600)\n    except KeyboardInterrupt: pass"
    deaf = await cell(machine, code, timeout_s=0.5)
    assert (deaf["status"], deaf["context_lost"]) == ("timed_out", True)
    assert "LOST" in deaf["notes"][0]
    assert (await cell(machine, "x"))["error"]["name"] == "NameError"

    ended = await cell(machine, "import os; print('last'); os._exit(7)")
    assert (ended["exit_code"], ended["stdout"], ended["context_lost"]) == (7, "last\n", True)
    garbled = await cell(machine, "import os, time; os.write(5, b'E[1]\\n'); time.sleep(600)")
    assert garbled["context_lost"]
    full = await cell(machine, "a = []\nwhile True: a.append(b'x' * 2**24)")
    assert full["context_lost"]
    assert any("out of memory" in note for note in full["notes"])

    ended = await cell(machine, "process.exit(3)", **JS)
    assert (ended["exit_code"], ended["stderr"], ended["context_lost"]) == (3, "", True)
    pid = await value(machine, "process.pid", **JS)
    await machine.run(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.05; done")
    after = await cell(machine, "1 + 1", **JS)
    assert (after["result"], after["context_lost"]) == ("2", True)
    assert "context_lost" not in await cell(machine, "1 + 1", **JS)


async def test_what_a_cell_leaves_running_is_listed_once_and_outlives_an_interrupt(machine):
    result = await cell(machine, "import subprocess, time; p = subprocess.Popen(['sleep', '600'])")
    assert [each.split(" ", 1)[1] for each in result["effects"]["processes_left"]] == ["sleep 600"]
    assert (await cell(machine, "time.sleep(600)", timeout_s=0.3))["effects"] == {}
    assert await value(machine, "p.poll() is None") == "True"


async def test_what_a_model_sees_is_sanitized_and_bounded(machine):
    hostile = r"t = '\x1b[2Jred\u202e' + 'line\n' * 3 + ''.join(map(str, range(10**5))) + 'end'"
    shown = "class A:\n    def __repr__(self): return t\nA()"
    result = await cell(machine, f"{hostile}\n{shown}")
    error = (await cell(machine, r"raise type('E\x1b[2J', (Exception,), {})(t + '\ud800')"))[
        "error"
    ]
    for text in (result["result"], *error.values()):
        assert not set(text) & {"\x1b", "\u202e"}
        assert len(text) <= 5000
    assert result["result"].startswith("red")
    assert result["result"].endswith("99999end")
    assert "[firecell: the middle is not shown" in result["result"]
    assert "result" in result["untrusted"]
    mostly_escapes = r"t = 'a' + '\x1b[0m' * 5000 + 'lost' + '\x1b[0m' * 5000; A()"
    assert "The middle is left out" in await value(machine, mostly_escapes)
    assert "too many to show" in await value(machine, "'x' * 10**7")


async def test_pictures_are_checked_counted_and_can_be_read_again(machine):
    shown, text = await images(machine, code=SHOW + "Image(png)")
    assert shown == [("image/png", PNG)]
    assert base64.b64encode(PNG).decode() not in text
    job = text.partition('"job":"')[2].partition('"')[0]
    assert (await images(machine, "read_job", job=job))[0] == shown
    for code, count in {
        "display(Image(png[:-5]), Image(png))": 1,
        "display({'image/png': 'not base64'}, raw=True)": 0,
        "for _ in range(20): display(Image(png))": MAX_PICTURES,
    }.items():
        shown, text = await images(machine, code=code)
        assert (len(shown), "Some images are not shown" in text) == (count, True)


async def test_contexts_fork_restore_and_roll_back_with_their_machine(machine):
    async def both(machine, code):
        return [await value(machine, code), await value(machine, code, **JS)]

    await both(machine, "x = 1")
    await machine.call("checkpoint", name="one")
    fork = await machine.fork()
    await both(fork, "x = 2")
    assert (await both(machine, "x"), await both(fork, "x")) == (["1", "1"], ["2", "2"])
    await both(machine, "x = 3")
    undone = await machine.exec("pkill -9 'python3|node'", rollback="always")
    assert (undone["exit_code"], undone["rolled_back"]) == (0, True)
    assert await both(machine, "x") == ["3", "3"]
    await machine.call("restore_checkpoint", name="one")
    assert await both(machine, "x") == ["1", "1"]


async def test_an_image_without_ipython_or_node(machine):
    await machine.run("rm -r /usr/lib/python3/dist-packages/IPython /usr/bin/node", user="root")
    assert await value(machine, "import asyncio; x = await asyncio.sleep(0, 4)\nx") == "4"
    assert "1 / (x - 4)" in (await cell(machine, "1 / (x - 4)"))["error"]["traceback"]
    assert (await cell(machine, "while True: pass", timeout_s=0.3))["status"] == "timed_out"
    assert await value(machine, "x") == "4"
    missing = await cell(machine, "1", **JS)
    assert missing["exit_code"] == 127
    assert any("To get Node.js" in note for note in missing["notes"])


async def test_bad_input(machine):
    assert "'python' or 'javascript'" in await machine.error("run_code", code="1", language="r")
    assert "put it in a file" in await machine.error("run_code", code="1" * 100_001)
    assert "`context`" in await machine.error("run_code", code="1", context="../x")


@pytest.mark.slow
async def test_an_idle_context_hibernates_and_outlives_the_daemon(home):
    async with connect(home) as tools:
        machine = await tools.create()
        await cell(machine, "x = 1")
        await cell(machine, "x = 2", **JS)
        home.set_policy("idle_hibernate_s = 1")
        await until(lambda: not home.vmms())
        assert await machine.state() == "hibernated"
        waiting = "import os, time; print(x)\nwhile not os.path.exists('go'): time.sleep(0.05)\nx"
        job = await begun(machine, waiting)
        home.kill_daemon()
        await machine.run("touch go")
        assert (await machine.call("read_job", job=job))["result"] == "1"
        assert await value(machine, "x", **JS) == "2"
