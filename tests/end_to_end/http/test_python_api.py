"""The Python API, on this host and through `firecell serve`."""

import inspect
import os
import random
import signal
import subprocess
import sys

import anyio
import pytest

import sandbox_core
from sandbox_core import AsyncFirecell, AsyncMachine, Firecell, FirecellError, Machine
from tests.support.homes import until
from tests.support.hosted import SMALL, eventually

pytestmark = pytest.mark.anyio


def code_of(call, *arguments, **options):
    with pytest.raises(FirecellError) as caught:
        call(*arguments, **options)
    return caught.value.code


def test_a_fork_takes_the_place_of_its_parent(where):
    with Firecell(**where).create("one", **SMALL) as machine:
        with machine.fork() as winner:
            winner.write("file", "won")
            assert code_of(winner.replace_with, machine) == "invalid_argument"
            machine.replace_with(winner)
            assert code_of(machine.replace_with, winner) == "not_found"
        assert machine.read("file") == b"won"


@pytest.mark.slow
def test_a_script_does_the_whole_job(where, acme):
    firecell, data = Firecell(**where), random.Random(3).randbytes(2**20 + 1)
    with firecell.create("one", **SMALL) as machine:
        result = machine.exec(
            "cat; pwd; echo $A >&2; touch new; exit 3", stdin="in ", cwd="/tmp", env={"A": "a"}
        )
        assert (result.ok, result.exit_code, result.stdout, result.stderr) == (
            False,
            3,
            "in /tmp\n",
            "a\n",
        )
        assert (result.effects["files"]["added"], result.is_cut) == (["/tmp/new"], False)
        assert machine.exec("seq 100000").is_cut
        machine.write("a b/?#%é", data)
        assert machine.exec("rm -r a*; false", rollback="on_failure").rolled_back
        with machine.fork() as copy:
            copy.write("a b/?#%é", "é")
            assert (copy.read("a b/?#%é"), machine.read("a b/?#%é")) == ("é".encode(), data)
            assert {each.name for each in firecell.machines()} == {"one", copy.name}
        firecell.get("one").set_egress(("@github",))
        assert acme.ok("GET", "/v1/machines/one")["egress"] == ["@github"]
        assert code_of(machine.set_egress, ["example.com"]) == "policy_denied"
        assert code_of(machine.set_egress, "@github") == "invalid_argument"
        assert code_of(machine.read, "absent") == "not_found"
        assert code_of(machine.write, "", b"") == "invalid_argument"
        assert code_of(machine.write, "a b/?#%é", None) == "invalid_argument"
        machine.save_snapshot("start")
        machine.destroy()
    with pytest.raises(ZeroDivisionError), firecell.create(from_snapshot="start") as later:
        _ = len(later.read("a b/?#%é")) / 0
    firecell.delete_snapshot("start")
    assert (firecell.machines(), code_of(firecell.get, "one")) == ([], "not_found")


@pytest.mark.slow
async def test_cancelling_kills_the_command_and_still_destroys_the_machine(where, acme):
    firecell = AsyncFirecell(**where)
    with anyio.CancelScope() as whole:
        async with await firecell.create("one", **SMALL) as machine:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(machine.exec, "sleep 600")
                await until(lambda: acme.ok("GET", "/v1/machines/one")["jobs"])
                tasks.cancel_scope.cancel()
            await until(lambda: not acme.ok("GET", "/v1/machines/one")["jobs"])
            # The blocking twin works inside an event loop too, as in a notebook.
            assert Firecell(**where).get("one").exec("echo on").stdout == "on\n"
            whole.cancel()
    assert acme.names() == set()


@pytest.mark.slow
def test_ctrl_c_in_a_script_leaves_no_machine(where, acme):
    script = (
        "from sandbox_core import Firecell\n"
        f"with Firecell(**{where}).create('one', **{SMALL}) as machine: machine.exec('sleep 600')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: acme.get("/v1/machines/one").json().get("jobs"))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
    assert acme.names() == set()


def test_a_wrong_server_or_token_is_explained(served, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    assert code_of(Firecell(served.url, token="wrong").machines) == "policy_denied"
    assert code_of(Firecell(served.url.replace("http", "https")).machines) == "not_ready"
    for options in (
        {"url": f"{served.url}/mcp"},
        {"url": "http://example.com"},
        {"url": "https://example.com:99999"},
        {"tenant": ""},
        {"token": "a"},
        {"url": served.url, "tenant": "a"},
    ):
        assert code_of(Firecell, **options) == "invalid_argument"
    assert code_of(Firecell(served.url).get, "../usage") == "invalid_argument"


def test_the_surface_is_deliberate_and_the_twins_agree():
    def methods(kind):
        public = (name for name in dir(kind) if not name.startswith("_"))
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(Machine) == methods(AsyncMachine)
    assert methods(Firecell) == methods(AsyncFirecell)
    assert all(hasattr(sandbox_core, name) for name in sandbox_core.__all__)


def test_a_remote_client_imports_nothing_that_only_linux_has():
    script = "import sys, sandbox_core as s; s.Firecell('https://example.com'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [
        name for name in modules if name.startswith(("sandbox_core.system", "pyroute2", "mcp"))
    ]
