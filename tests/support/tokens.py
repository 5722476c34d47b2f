"""A token server for the island, and what its tokens open: an echo, and git repositories."""

import base64
import gzip
import json
import os
import secrets
import subprocess
import time
from urllib.parse import parse_qs


class Tokens:
    def __init__(self, directory):
        self.repositories = directory / "repositories"
        self.reset()

    def reset(self):
        self.lifetime_s = 600
        self.can_mint = self.can_revoke = True
        self.issued = []
        self._expiry = {}

    def live(self):
        return [token for token, end in self._expiry.copy().items() if time.monotonic() < end]

    def answer(self, request, body):
        """The status, headers and body, or None if the request is not for this."""
        if request.path == "/oauth/token":
            if not self.can_mint:
                return 503, {}, b""
            self.issued.append(token := f"real-{secrets.token_hex(16)}")
            self._expiry[token] = time.monotonic() + self.lifetime_s
            fields = {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime_s}
            return 200, {"Content-Type": "application/json"}, json.dumps(fields).encode()
        if request.path == "/oauth/revoke":
            if not self.can_revoke:
                return 503, {}, b""
            self._expiry.pop(parse_qs(body.decode())["token"][0], None)
            return 200, {}, b""
        if not request.path.startswith(("/private", "/git/")):
            return None
        if _token(request) not in self.live():
            return 401, {"WWW-Authenticate": 'Basic realm="private"'}, b"who are you?"
        if request.path.startswith("/git/"):
            return self._git(request, body)
        echo = b"welcome %s %s" % (_token(request).encode(), body)
        return 200, {"Content-Encoding": "gzip"}, gzip.compress(echo)

    def git(self, *arguments, **options):
        self.repositories.mkdir(exist_ok=True)
        clean = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", **options.pop("env", {})}
        done = subprocess.run(
            ["git", *arguments], cwd=self.repositories, env=clean, capture_output=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _git(self, request, body):
        path, _, query = request.path.removeprefix("/git").partition("?")
        environment = {
            "GIT_PROJECT_ROOT": str(self.repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": request.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "HTTP_GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        output = self.git("http-backend", input=body, env=environment)
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200").split()[0]), headers, content


def _token(request):
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    return base64.b64decode(value).decode().partition(":")[2] if scheme == "Basic" else value
