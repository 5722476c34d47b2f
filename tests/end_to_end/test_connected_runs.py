"""`--forward` and `--delegate`, from the command line down."""

import socket
import threading

import pytest

from tests.support.homes import open_home

pytestmark = pytest.mark.slow


def test_a_run_reaches_a_port_and_makes_machines_only_when_asked(tmp_path):
    def greet():
        with server.accept()[0] as client:
            client.sendall(b"from the host\n")

    def run(name, *flags):
        script = (
            f"cat </dev/tcp/127.0.0.1/{port}; firecell machine new one >/dev/null && "
            "firecell machine exec $(firecell machine list | grep -o 'one-[0-9a-f]*') -- echo made"
        )
        words = ["run", "shell", str(tmp_path), "--name", name, *flags, "--", "-c", script]
        return home.cli(*words, input="", check=False)

    (tmp_path / "notes").write_text("first\n")
    with open_home() as home, socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        threading.Thread(target=greet, daemon=True).start()
        isolated = run("isolated")
        assert (isolated.stdout, "Connection refused" in isolated.stderr) == ("", True)
        connected = run("connected", "--forward", str(port), "--delegate", "--keep")
        assert connected.stdout == "from the host\nmade\n", connected.stderr
        kinds = [line.split()[1] for line in home.cli("machine", "list").stdout.splitlines()[1:]]
        assert {"run", "delegated"} <= set(kinds)
