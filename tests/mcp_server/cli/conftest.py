import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mcp_server.cli import main
from sandbox_core.home import Home


@dataclass
class Done:
    code: int
    out: str
    err: str


class _Index(BaseHTTPRequestHandler):
    """A pip index that keeps its files under another path, which only a lookup can tell."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b'<a href="/files/pip-1.0.tar.gz">pip-1.0.tar.gz</a>')

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def index():
    with HTTPServer(("127.0.0.1", 0), _Index) as server:
        server.paths = []
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def home(tmp_path, monkeypatch, index):
    """A home with no daemon, on a host whose only registries are the test's own."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("FIRECELL_HOME", "FIRECELL_CACHE", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    home = Home.from_environment()
    home.create()
    origin = f"http://me:hunter2@127.0.0.1:{index.server_port}"
    home.config.write_text(f'pip_index = "{origin}/pypi/simple"\nnpm_registry = "{origin}/npm"\n')
    # With none of the host's tools to ask, the other presets are empty.
    (home.path / "environment.json").write_text(json.dumps({"PATH": str(tmp_path)}))
    yield home
    assert not home.lock.exists(), "a daemon was started"


@pytest.fixture
def firecell(home, monkeypatch, capsys):
    """Runs the command in this process, which is quicker and has no terminal."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["firecell", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        code, (out, err) = caught.value.code, capsys.readouterr()
        return Done(1, out, err + code) if isinstance(code, str) else Done(code, out, err)

    # A command may let these end its process, which here is that of all later tests.
    handlers = {each: signal.getsignal(each) for each in (signal.SIGPIPE, signal.SIGINT)}
    yield run
    for each, handler in handlers.items():
        signal.signal(each, handler)
