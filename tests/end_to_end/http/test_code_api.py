"""Cells for programs, by the Python API and by REST, and the tool over HTTP."""

import base64
import hashlib

import anyio
import pytest

from sandbox_core import AsyncFirecell, Firecell, FirecellError
from sandbox_core.api.code import MAX_CONTEXTS
from tests.support.hosted import SMALL, audit, eventually, new_token, refusal, set_policy
from tests.support.pictures import png

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

PNG = png(2, 2)
SHOW = f"from IPython.display import HTML, Image; png = {PNG!r}\n"


@pytest.fixture
def remote(served, acme, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return {"url": served.url, "token": acme.token}


def test_a_program_gets_everything_whole_and_in_order(where):
    with Firecell(**where).create(**SMALL) as machine:
        code = "import sys; sys.stdout.buffer.write(bytes(range(256)) * 12_000); '\\x1b' * 10**5"
        result = machine.run_code(code)
        assert (result.ok, result.execution_count, result.context_lost) == (True, 1, False)
        assert hashlib.sha256(result.stdout).digest() == (
            hashlib.sha256(bytes(range(256)) * 12_000).digest()
        )
        assert result.result == repr("\x1b" * 10**5)

        seen = []
        code = SHOW + "for n in range(30): print(n); display(n)\nHTML('<b>')"
        result = machine.run_code(code, on_stdout=seen.append, on_display=seen.append)
        *pairs, last = seen
        assert pairs[::2] == [b"%d\n" % n for n in range(30)]
        assert [each.text for each in pairs[1::2]] == [str(n) for n in range(30)]
        assert (last.html, last.is_result, result.stdout, result.displays) == ("<b>", True, b"", [])
        assert machine.run_code("Image(png)").images == [PNG]
        failed = machine.run_code("raise KeyError('k' * 50_000)")
        assert (failed.ok, failed.error.name, len(failed.error.value)) == (
            False,
            "KeyError",
            50_002,
        )
        assert machine.run_code(f"len('{'x' * 500_000}')").result == "500000"
        assert machine.run_code("").ok
        halved = machine.run_code("'😀😀'.slice(0, 3)", language="javascript")
        assert halved.result == "😀?"
        assert machine.run_code("HTML('😀\\udc80')").displays[0].html == "😀?"


def test_variables_last_for_a_cell_and_contexts_can_be_removed(remote, acme):
    acme.create("own", env={"A": "machine"})
    with Firecell(**remote).get("own") as machine:
        for language, code in {
            "python": "import os; print(os.getcwd(), os.environ['A'], os.getenv('B', 'no'))",
            "javascript": "console.log(process.cwd(), process.env.A, process.env.B ?? 'no')",
        }.items():
            first = machine.run_code(code, language=language, cwd="/tmp", env={"A": "a", "B": "b"})
            assert first.stdout == b"/tmp a b\n"
            assert machine.run_code(code, language=language).stdout == b"/tmp machine no\n"
        machine.run_code("const { env } = process", language="javascript")
        machine.run_code("function process() {}; var Buffer = 1", language="javascript")
        shadowed = machine.run_code("env.B", language="javascript", env={"B": "b"})
        after = machine.run_code("console.log('B' in env)", language="javascript")
        assert (shadowed.result, after.stdout) == ("b", b"false\n")
        with pytest.raises(FirecellError, match="cwd"):
            machine.run_code("1", context="astray", cwd="/nowhere")
        listed = [(each.language, each.context, each.cwd) for each in machine.contexts()]
        assert listed == [("python", "default", "/tmp"), ("javascript", "default", "/tmp")]
        machine.remove_context("default")
        fresh = machine.run_code("os")
        assert (fresh.error.name, fresh.context_lost) == ("NameError", False)


async def test_a_cell_that_nobody_reads_is_stopped_without_losing_its_context(remote):
    async with await AsyncFirecell(**remote).create(**SMALL) as machine:
        await machine.run_code("x = 1")
        flood = "while True: print('y' * 50_000); display('z' * 50_000)"

        async def until_it_has_ended(data):
            while await machine.jobs():
                pass

        result = await machine.run_code(flood, timeout_s=1, on_stdout=until_it_has_ended)
        assert (result.status, result.error.name) == ("timed_out", "KeyboardInterrupt")
        with anyio.CancelScope() as scope:
            await machine.run_code(flood, on_stdout=lambda _: scope.cancel())
        assert (await machine.run_code("x")).result == "1"


def test_contexts_by_rest_and_their_limit(acme):
    machine = acme.create()

    def run(code, **arguments):
        return acme.ok("POST", f"{machine}/code", code=code, **arguments)

    acme.ok("PUT", f"{machine}/contexts/python/one", cwd="/tmp")
    run("x = 1", context="one")
    busy = run("import time; time.sleep(600)", context="one", wait_s=0)["job"]
    acme.ok("POST", f"{machine}/contexts/python/one/restart")
    assert acme.ok("GET", f"{machine}/jobs/{busy}")["context_lost"]
    assert run("import os; 'x' in dir(), os.getcwd()", context="one")["result"] == "(False, '/tmp')"
    assert refusal(acme.delete(f"{machine}/contexts/python/two")) == (404, "not_found")

    for number in range(MAX_CONTEXTS - 1):
        acme.ok("PUT", f"{machine}/contexts/javascript/c{number}")
    refused = acme.post(f"{machine}/code", json={"code": "1"})
    assert (refusal(refused)[1], "os._exit(0)" in refused.text) == ("limit_reached", True)
    run("os._exit(0)", context="one")
    assert run("1")["result"] == "1"
    for body in ({"code": "1", "language": "r"}, {"code": "\0"}, {"code": "1" * 2_000_000}):
        assert refusal(acme.post(f"{machine}/cells", json=body))[0] in (400, 413)


async def test_tokens_policy_and_the_audit_log(served, acme):
    machine = acme.create()
    only_exec = served.rest(new_token(served.sandbox, "acme", tools=["exec", "read_job"]))
    for method, path, body in (
        ("POST", "code", {"code": "'never ran'"}),
        ("POST", "cells", {"code": "1"}),
        ("GET", "contexts", None),
        ("PUT", "contexts/python/a", {}),
        ("POST", "contexts/python/a/restart", {}),
        ("DELETE", "contexts/python/a", None),
    ):
        assert refusal(only_exec.request(method, f"{machine}/{path}", json=body))[0] == 403
    async with served.mcp(new_token(served.sandbox, "acme", tools=["run_code"])) as tools:
        arguments = {"machine": machine.rpartition("/")[2], "code": SHOW + "Image(png)"}
        picture = (await tools.client.call_tool("run_code", arguments)).content[-1]
    assert (picture.mime_type, base64.b64decode(picture.data)) == ("image/png", PNG)

    as_root = {"code": "import os; os.getuid()", "user": "root"}
    assert acme.post(f"{machine}/cells", json=as_root).status_code == 201
    set_policy(served.sandbox, "acme", "allow_root = false")
    eventually(lambda: acme.post(f"{machine}/cells", json=as_root).status_code == 403)
    eventually(lambda: audit(served.sandbox, command=SHOW + "Image(png)", language="python"))
    eventually(lambda: audit(served.sandbox, command="'never ran'", outcome="policy_denied"))
