"""Debian's Cargo, Go and Maven in a guest, on this host's own registries and the default policy."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest

from sandbox_core.network.host_settings.urls import basic
from tests.support.homes import open_home
from tests.support.mcp import Machine, connect

pytestmark = [pytest.mark.anyio, pytest.mark.soak]

LONG = {"wait_s": 600, "timeout_s": 600}
POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId>"
    "<version>1</version></project>"
)
FETCHES = {
    "@cargo": (
        "cargo_index",
        "cargo",
        "cargo init -q --vcs none --name a && cargo add itoa@1 && cargo fetch",
    ),
    "@go": ("go_proxy", "golang-go", "go mod init a && go get github.com/google/uuid@v1.6.0"),
    "@maven": ("maven_repository", "maven", f"echo '{POM}' >pom.xml && mvn -B -q clean"),
}


class PrivateMirror(BaseHTTPRequestHandler):
    """Wants a login, and then sends its client on to the real registry."""

    def do_GET(self):
        address, body = self.server.registry + self.path.removeprefix("/mirror/"), b""
        if self.headers["Authorization"] != basic(b"ci", b"hunter"):
            self.send_response(401)
        elif self.path == "/mirror/config.json":
            with urlopen(address) as answer:
                body = json.dumps(json.load(answer) | {"auth-required": True}).encode()
            self.send_response(200)
        else:
            self.server.served.append(self.path)
            self.send_response(302)
            self.send_header("Location", address)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def private_mirror(registry):
    with ThreadingHTTPServer(("127.0.0.1", 0), PrivateMirror) as server:
        server.registry, server.served = registry, []
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


async def fetch_afresh(machine, fetch):
    forget = "chmod -fR u+w ~/go; rm -rf ~/.cargo ~/go ~/.m2"
    return await machine.exec(f"{forget}; cd $(mktemp -d) && {fetch}", **LONG)


@pytest.mark.parametrize("preset", FETCHES)
async def test_a_tool_needs_just_its_preset_also_for_a_private_mirror(preset):
    key, package, fetch = FETCHES[preset]
    with open_home() as sandbox:
        sandbox.configure(mirror=None)
        async with connect(sandbox) as tools:
            machine = await tools.create(egress=["@apt"])
            install = f"apt-get update && apt-get install -y --no-install-recommends {package}"
            await machine.run(install, user="root", **LONG)
            refused = await fetch_afresh(machine, fetch)
            assert refused["exit_code"] != 0
            assert f'"{preset}"]' in refused["effects"]["denials"][0]["remedy"]

            await machine.call("set_egress", allow=[preset])
            result = await fetch_afresh(machine, fetch)
            assert (result["exit_code"], result["effects"].get("denials")) == (0, None), result

        sandbox.cli("daemon", "stop")
        explained = json.loads(sandbox.cli("policy", "explain", "--json").stdout)
        sources = [each.split()[0] for each in explained["presets"][preset]["sources"]]
        # Cargo's files are under a longer path than its index, and so come first.
        with private_mirror(sources[-1 if preset == "@cargo" else 0]) as mirror:
            url = f"http://ci:hunter@localhost:{mirror.server_port}/mirror/"
            sandbox.configure(mirror=None, more=f'{key} = "{url}"')
            async with connect(sandbox) as tools:
                result = await fetch_afresh(Machine(tools, machine.name), fetch)
            assert (result["exit_code"], result["effects"].get("denials")) == (0, None), result
            assert mirror.served
