"""Outside services, on an island's loopback. Each keeps a record of what it was asked."""

import hashlib
import io
import socket
import socketserver
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from sandbox_core.network.authority import Authority
from tests.support import s3
from tests.support.tokens import Tokens

ECHO_PORT = 5432
PROXY_PORT = 3128


@dataclass(frozen=True)
class Seen:
    method: str
    host: str
    path: str
    headers: dict


class Servers:
    def __init__(self, directory):
        self.authority = Authority.open(directory / "servers.pem")
        self.ca_file = directory / "servers.crt"
        self.ca_file.write_text(self.authority.certificate_pem)
        self.requests = []
        self.proxied = []
        self.lookups = []
        self.echoes = set()
        # These resolve to the loopback, and no other name resolves.
        self.names = set()
        self.mirror_login = None
        self.tokens = Tokens(directory)
        self.aws = s3.Aws()

    def tls(self):
        def choose(connection, name, _):
            connection.context = self.authority.context_for(name or "unnamed.test")

        context = self.authority.context_for("default.test")
        context.sni_callback = choose
        return context


def _wheel():
    info, archive = "tiny-1.dist-info", io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return archive.getvalue()


class _Web(BaseHTTPRequestHandler):
    """A package index under /mirror/, a git repository under /repo/, and otherwise an echo."""

    protocol_version = "HTTP/1.1"

    def _handle(self):
        servers, path = self.server.servers, self.path
        servers.requests.append(Seen(self.command, self.headers["Host"], path, dict(self.headers)))
        body = s3.read_body(self)
        is_aws = self.headers.get("Authorization", "").startswith("AWS4-")
        if answer := (servers.aws if is_aws else servers.tokens).answer(self, body):
            self._answer(answer[2], *answer[:2])
        elif path.startswith("/mirror/") and self.headers["Authorization"] != servers.mirror_login:
            self._answer(b"", 401)
        elif path.startswith("/mirror/simple/"):
            link = "https://files.example.com/files/tiny-1-py3-none-any.whl"
            page = f'<a href="{link}">tiny-1-py3-none-any.whl</a>'.encode()
            self._answer(page, headers={"Content-Type": "text/html"})
        elif path.startswith("/files/"):
            self._answer(_wheel())
        elif path.startswith("/repo/"):
            self._answer(b"%s\trefs/heads/main\n" % (b"1" * 40) if "/info/" in path else b"")
        elif body:
            self._answer(hashlib.sha256(body).hexdigest().encode())
        else:
            self._answer(f"hello from {self.headers['Host']}\n".encode())

    do_GET = do_POST = do_PUT = do_HEAD = _handle  # noqa: N815

    def _answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in (headers or {"Content-Type": "text/plain"}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class _SecureWeb(_Web):
    def setup(self):
        self.request = self.server.servers.tls().wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        with self.request:
            super().finish()


class _CompanyProxy(_Web):
    """It is itself the server at the end of each tunnel."""

    def do_CONNECT(self):
        self.server.servers.proxied.append(Seen("CONNECT", self.path, "", dict(self.headers)))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.close_connection = True
        _SecureWeb(self.request, self.client_address, self.server)


class _Echo(socketserver.StreamRequestHandler):
    """It speaks first, as SSH does, and last, after the client has closed its half."""

    def handle(self):
        self.server.servers.echoes.add(self)
        try:
            self.wfile.write(b"ready\n")
            for line in self.rfile:
                self.wfile.write(line)
            self.wfile.write(b"bye\n")
        finally:
            self.server.servers.echoes.remove(self)


class _Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        packet, listener = self.request
        reply = dns.message.make_response(dns.message.from_wire(packet), recursion_available=True)
        (question,) = reply.question
        name = question.name.to_text(omit_final_dot=True)
        self.server.servers.lookups.append(name)
        if name not in self.server.servers.names:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", "127.0.0.1"))
        listener.sendto(reply.to_wire(), self.client_address)


@contextmanager
def _serving(listener, handler, servers):
    is_stream = listener.type == socket.SOCK_STREAM
    kind = socketserver.ThreadingTCPServer if is_stream else socketserver.UDPServer
    with kind(None, handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket, server.servers, server.daemon_threads = listener, servers, True
        server.handle_error = lambda *_: None  # Connections are cut on purpose.
        threading.Thread(target=server.serve_forever, args=(0.2,)).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def open_servers(island, directory):
    servers = Servers(directory)
    handlers = {80: _Web, 443: _SecureWeb, ECHO_PORT: _Echo, PROXY_PORT: _CompanyProxy}
    with ExitStack() as stack:
        for port, handler in handlers.items():
            stack.enter_context(_serving(island.listen(port), handler, servers))
        stack.enter_context(_serving(island.listen(53, socket.SOCK_DGRAM), _Resolver, servers))
        yield servers
