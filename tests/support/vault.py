"""A real Vault in dev mode, on loopback.

Its RabbitMQ engine gives real leases and needs no more than a small HTTP API behind it. So a
stand-in for that API sees each user that Vault makes, with its rights, and sees it deleted.
"""

import json
import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.issuing import ask, in_file, serving

# The least that the provider needs, as docs/providers.md gives it.
_POLICY = """
path "rabbitmq/creds/reader" { capabilities = ["read"] }
path "sys/leases/revoke" { capabilities = ["update"] }
path "secret/data/*" { capabilities = ["read"] }
path "kv1/*" { capabilities = ["read"] }
path "auth/token/create" { capabilities = ["update"] }
path "auth/token/revoke-accessor" { capabilities = ["update"] }
"""


class _Broker(BaseHTTPRequestHandler):
    def do_PUT(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        kind, *_, name = self.path.split("/")[2:]
        self.server.users.setdefault(name, {})[kind] = body
        self._done()

    def do_DELETE(self):
        self.server.users.pop(self.path.rpartition("/")[2], None)
        self._done()

    def _done(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class Vault:
    def __init__(self, url, root_token, users):
        self.url, self._root_token, self._users = url, root_token, users
        self.token = None

    def write(self, path, **body):
        """As root."""
        headers = {"X-Vault-Token": self._root_token}
        response = ask("POST", f"{self.url}/v1/{path}", headers=headers, json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def knows(self, token):
        url = f"{self.url}/v1/auth/token/lookup-self"
        return ask("GET", url, headers={"X-Vault-Token": token}).is_success

    def allows(self, username, password, right):
        """Whether the broker has this user, with the right to `read` or `write`."""
        user = self._users.get(username)
        return bool(user and user["users"]["password"] == password and user["permissions"][right])

    def table(self, directory, **changes):
        return {
            "provider": "vault",
            "env": {"BROKER_USER": "username", "BROKER_PASSWORD": "password"},
            "delivery": "env",
            "url": self.url,
            "token": in_file(directory, "vault-token", self.token),
            "path": "rabbitmq/creds/reader",
        } | changes


def _furnish(vault, broker_url):
    vault.write("sys/mounts/kv1", type="kv")
    vault.write("sys/mounts/rabbitmq", type="rabbitmq")
    login = {"username": "admin", "password": "admin", "verify_connection": False}
    vault.write("rabbitmq/config/connection", connection_uri=broker_url, **login)
    for role, write in (("reader", ""), ("writer", ".*")):
        rights = {"main": {"configure": "", "read": ".*", "write": write}}
        vault.write(f"rabbitmq/roles/{role}", vhosts=json.dumps(rights))
    vault.write("sys/policies/acl/firecell", policy=_POLICY)
    vault.token = vault.write("auth/token/create", policies=["firecell"])["auth"]["client_token"]


@contextmanager
def open_vault(directory):
    program = shutil.which("vault")
    if program is None:
        pytest.skip("`vault` is not on PATH. With micromamba, `scripts/test --all` installs it")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    root_token = secrets.token_hex()
    broker = ThreadingHTTPServer(("127.0.0.1", 0), _Broker)
    broker.users = {}
    with (
        serving(broker) as broker_url,
        subprocess.Popen(
            [program, "server", "-dev", "-dev-no-store-token", "-log-level=error"],
            # Nothing of the user's. With no bus named, a library in Vault would start one.
            env={
                "HOME": str(directory),
                "DBUS_SESSION_BUS_ADDRESS": "disabled:",
                "VAULT_DEV_LISTEN_ADDRESS": address,
                "VAULT_DEV_ROOT_TOKEN_ID": root_token,
            },
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        try:
            printed = ""
            while "Root Token:" not in printed:
                line = process.stdout.readline()
                assert line, printed
                printed += line
            vault = Vault(f"http://{address}", root_token, broker.users)
            _furnish(vault, broker_url)
            yield vault
        finally:
            process.kill()
