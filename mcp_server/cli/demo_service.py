"""A small API on the loopback for the demo, with an OAuth server of its own."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import tomlkit

from policies.names import LOCAL_TENANT
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority

HOST = "api.example.com"
_MAX_FORM_BYTES = 4096

_POLICY = """\
[egress]
allow = ["@pip", "{host}"]

[upstream]
ca_file = {ca_file}
pin = {{ "{host}:443" = "127.0.0.1:{api_port}" }}

[credentials.example]
provider = "oauth2"
token_url = "http://127.0.0.1:{oauth_port}/token"
revocation_url = "http://127.0.0.1:{oauth_port}/revoke"
client_id = "demo"
client_secret = {{ from_file = {secret_file} }}
env = "API_TOKEN"
hosts = ["{host}"]
"""


@dataclass
class ExampleApi:
    """Its tokens open nothing but itself, so it gives one to whoever asks."""

    live: set[str] = field(default_factory=set)
    seen: list[str] = field(default_factory=list)
    revoked: threading.Event = field(default_factory=threading.Event)


def _handler(service: ExampleApi) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            service.seen.append(token)
            status = HTTPStatus.OK if token in service.live else HTTPStatus.UNAUTHORIZED
            self._answer(status, f'{{"status": {status.value}, "you_sent": "{token}"}}\n')

        def do_POST(self) -> None:
            size_bytes = min(int(self.headers.get("Content-Length", 0)), _MAX_FORM_BYTES)
            form = parse_qs(self.rfile.read(size_bytes).decode(errors="replace"))
            if self.path == "/revoke":
                service.live.difference_update(form.get("token", ()))
                self._answer(HTTPStatus.OK, "{}")
                service.revoked.set()
            else:
                service.live.add(token := f"real-{secrets.token_hex(12)}")
                answer = f'{{"access_token": "{token}", "token_type": "Bearer", "expires_in": 600}}'
                self._answer(HTTPStatus.OK, answer)

        def _answer(self, status: HTTPStatus, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments: object) -> None:
            pass

    return Handler


@contextmanager
def _serving(service: ExampleApi, authority: Authority | None) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _handler(service)) as server:
        if authority is not None:
            server.socket = authority.context_for(HOST).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def open_service(home: Home) -> Iterator[ExampleApi]:
    """It also writes the policy that grants `home` the credential `example`."""
    service, authority = ExampleApi(), Authority.open(home.path / "service.pem")
    ca_file, secret_file = home.path / "service.crt", home.path / "service.secret"
    ca_file.write_text(authority.certificate_pem, encoding="ascii")
    secret_file.write_text(secrets.token_hex(16), encoding="ascii")
    with _serving(service, authority) as api_port, _serving(service, None) as oauth_port:
        paths = {"ca_file": _quoted(ca_file), "secret_file": _quoted(secret_file)}
        policy = _POLICY.format(host=HOST, api_port=api_port, oauth_port=oauth_port, **paths)
        home.policy(LOCAL_TENANT).write_text(policy, encoding="utf-8")
        yield service


def _quoted(path: Path) -> str:
    return tomlkit.string(str(path)).as_string()
