"""A stand-in for GitHub's API for apps. It verifies the JWT, with PyJWT, and the scope."""

import json
import re
import secrets
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.issuing import in_file, serving

APP_ID = "Iv23example"
INSTALLATION_ID = 42
REPOSITORIES = ("widgets", "gadgets")
PERMISSIONS = {"contents": "write", "issues": "write"}
_LEVELS = (None, "read", "write", "admin")


def _covers(granted, name, level):
    return _LEVELS.index(granted.get(name)) >= _LEVELS.index(level)


@dataclass
class Grant:
    repositories: list
    permissions: dict
    expires_at: float
    revoked: bool = False
    # How many more of its requests reach a server that has not heard of it.
    unknown_for: int = 0


class GitHub:
    """`issued` has a `Grant` for each token, oldest first.

    `lifetime_s` may be changed, and so may `unknown_for`, which each new grant starts with.
    """

    def __init__(self):
        key = rsa.generate_private_key(65537, 2048)
        self._public_key = key.public_key()
        self.private_key = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        ).decode()
        self.url = None
        self.lifetime_s = 3600
        self.unknown_for = 0
        self.issued = {}

    def table(self, directory, **changes):
        """A credential for it, whose key is written to `directory`."""
        return {
            "provider": "github_app",
            "env": "GITHUB_TOKEN",
            "hosts": ["git.example.com"],
            "api_url": self.url,
            "app_id": APP_ID,
            "installation_id": INSTALLATION_ID,
            "private_key": in_file(directory, "app.pem", self.private_key),
            "repositories": ["widgets"],
            "permissions": {"contents": "read"},
        } | changes

    def is_live(self, token):
        grant = self.issued.get(token)
        return grant is not None and not grant.revoked and time.time() < grant.expires_at

    def _accepts(self, token):
        if self.is_live(token) and self.issued[token].unknown_for:
            self.issued[token].unknown_for -= 1
            return False
        return self.is_live(token)

    def allows(self, token, repository, permission, level):
        return (
            self._accepts(token)
            and repository in self.issued[token].repositories
            and _covers(self.issued[token].permissions, permission, level)
        )

    def answer(self, method, path, bearer, body):
        installation = re.fullmatch(r"/app/installations/(\d+)/access_tokens", path)
        if method == "POST" and installation:
            if not self._is_from_the_app(bearer):
                return 401, {"message": f"A JSON web token could not be decoded: {bearer}"}
            if int(installation[1]) == INSTALLATION_ID:
                return self._issue(json.loads(body or "{}"))
        elif not self._accepts(bearer):
            return 401, {"message": "Bad credentials"}
        elif (method, path) == ("GET", "/installation/repositories"):
            return 200, {"total_count": len(self.issued[bearer].repositories)}
        elif (method, path) == ("DELETE", "/installation/token"):
            self.issued[bearer].revoked = True
            return 204, None
        return 404, {"message": "Not Found"}

    def _is_from_the_app(self, bearer):
        required = {"require": ["iat", "exp", "iss"]}
        try:
            claims = jwt.decode(bearer, self._public_key, ["RS256"], required, issuer=APP_ID)
        except jwt.InvalidTokenError:
            return False
        return claims["exp"] <= time.time() + 600

    def _issue(self, asked):
        # As on GitHub, to ask for nothing is to ask for everything.
        repositories = asked.get("repositories") or list(REPOSITORIES)
        permissions = asked.get("permissions") or PERMISSIONS
        if set(repositories) - set(REPOSITORIES) or not all(
            _covers(PERMISSIONS, *each) for each in permissions.items()
        ):
            return 422, {"message": "That is not granted to this installation."}
        token, expires_at = f"ghs_{secrets.token_hex(18)}", time.time() + self.lifetime_s
        self.issued[token] = Grant(repositories, permissions, expires_at, False, self.unknown_for)
        when = datetime.fromtimestamp(expires_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return 201, {"token": token, "expires_at": when, "permissions": permissions}


class _Api(BaseHTTPRequestHandler):
    def do_POST(self):
        status, answer = self.server.github.answer(
            self.command,
            self.path.removeprefix("/api/v3").partition("?")[0],
            self.headers.get("Authorization", "").removeprefix("Bearer "),
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        body = json.dumps(answer).encode() if answer else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.do_POST()

    def do_DELETE(self):
        self.do_POST()

    def log_message(self, *_):
        pass


@contextmanager
def open_github(listener=None):
    """Serves plain HTTP on `listener`, a listening socket that it closes, or else on loopback."""
    server = ThreadingHTTPServer(None, _Api, bind_and_activate=False)
    server.socket.close()
    server.socket = listener or socket.create_server(("127.0.0.1", 0))
    server.github = github = GitHub()
    with serving(server) as github.url:
        yield github
