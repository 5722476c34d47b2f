"""A stand-in for an OAuth authorization server: its metadata, its keys and its tokens."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from joserfc import jwk, jwt

AUDIENCE = "https://firecell.example.com/mcp"


class FakeIssuer:
    """It signs with another library than the one that firecell verifies with."""

    def __init__(self, url):
        self.url = url
        self.keys = {"first": jwk.ECKey.generate_key("P-256", {"kid": "first"})}
        self.metadata_path = "/.well-known/oauth-authorization-server/realm"
        self.metadata = {"issuer": url, "jwks_uri": f"{url}/keys"}
        self.fetches = 0
        self.is_down = False

    def token(self, key=None, algorithm="ES256", **changes):
        key = key or self.keys["first"]
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "agent-7", "tenant": "acme"}
        claims = claims | {"exp": int(time.time()) + 600} | changes
        given = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": algorithm, "kid": key.kid}, given, key, [algorithm])

    def document(self, path):
        if path == "/realm/keys" and not self.is_down:
            self.fetches += 1
            return {"keys": [key.as_dict(private=False) for key in self.keys.values()]}
        return self.metadata if path == self.metadata_path else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        document = self.server.issuer.document(self.path)
        self.send_response(200 if document else 404)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def open_issuer():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.issuer = FakeIssuer(f"http://127.0.0.1:{server.server_port}/realm")
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server.issuer
        finally:
            server.shutdown()
            thread.join()
