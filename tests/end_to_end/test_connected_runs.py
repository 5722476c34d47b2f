"""`--forward` and `--delegate`, from the command line down."""

import json
import socketserver
import threading
from contextlib import suppress

import pytest
from anyio import to_thread

from sandbox_core.daemon import warden
from tests.support import processes
from tests.support.clock import scaled
from tests.support.homes import open_home, until

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture
def is_held():
    return threading.Event()


@pytest.fixture
def port(is_held):
    """Its server greets, and then keeps the connection until the client's side has ended."""

    class Greeter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"from the host\n")
            with suppress(ConnectionError):
                while self.request.recv(100):
                    is_held.set()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_address[1]
        server.shutdown()


def test_a_run_reaches_a_port_and_makes_machines_only_when_asked(tmp_path, port):
    def run(name, *flags):
        script = (
            f"head -1 </dev/tcp/127.0.0.1/{port}; firecell machine new one >/dev/null && "
            "firecell machine exec $(firecell machine list | grep -o 'one-[0-9a-f]*') -- echo made"
        )
        words = ["run", "shell", str(tmp_path), "--name", name, *flags, "--", "-c", script]
        return home.cli(*words, input="", check=False)

    (tmp_path / "notes").write_text("first\n")
    with open_home() as home:
        isolated = run("isolated")
        assert (isolated.stdout, "Connection refused" in isolated.stderr) == ("", True)
        connected = run("connected", "--forward", str(port), "--delegate", "--keep")
        assert connected.stdout == "from the host\nmade\n", connected.stderr
        kinds = [line.split()[1] for line in home.cli("machine", "list").stdout.splitlines()[1:]]
        assert {"run", "delegated"} <= set(kinds)


async def test_a_run_that_expires_unattended_loses_its_connections_and_keeps_its_work(
    tmp_path, port, is_held
):
    def states():
        return dict(home.query("SELECT name, state FROM machines"))

    def in_run(command):
        return home.cli("machine", "exec", "away", "--", command, input="", check=False).stdout

    def keepers():
        return processes.with_argument("mcp_server.cli.run.keeper", home.path)

    probe = (
        f"head -1 </dev/tcp/127.0.0.1/{port}; firecell machine list >/dev/null && echo delegates"
    )
    script = "echo so far > notes; while :; do sleep 0.05; done"
    (tmp_path / "notes").write_text("first\n")
    with open_home() as home:
        flags = ["--name", "away", "--forward", str(port), "--delegate", "--keep", "--detach"]
        home.cli("run", "shell", str(tmp_path), *flags, "--", "-c", script, input="")
        (keeper,) = await until(keepers)
        keeper.kill()
        assert in_run(f"{probe}; firecell machine new own >&2") == "from the host\ndelegates\n"
        home.cli("machine", "fork", "away", "twin")
        assert len(states()) == 3

        holder = f"exec 3</dev/tcp/127.0.0.1/{port}; echo held >&3; cat <&3; touch /tmp/closed"
        in_run(f"setsid -f bash -c '{holder}' &>/dev/null")
        assert await to_thread.run_sync(is_held.wait, scaled(30))

        for name in sorted(states(), reverse=True):
            home.cli("machine", "extend", name, "1s")
        await until(lambda: list(states()) == ["away"])
        assert (
            in_run(f"{probe}; until [ -e /tmp/closed ]; do sleep 0.05; done; echo cut") == "cut\n"
        )
        await until(lambda: states() == {"away": "hibernated"}, 60)

        home.cli("daemon", "stop")
        assert list(warden._expiries(home.home, last_resort=4e9).values()) == [4e9]
        (listed,) = json.loads(home.cli("machine", "list", "--json").stdout)["machines"]
        assert (listed["machine"], listed["egress"]) == ("away", [])
        assert "It is kept until the work of its run" in listed["notes"][0]
        home.cli("runs", "stop", "away")
        assert (tmp_path / ".firecell/away/notes").read_text() == "so far\n"
        await until(lambda: not states())
