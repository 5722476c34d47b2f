"""No server is involved, so a command that fetches the secret stands for one."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.issuing import in_file

SECRET = "a-static-secret-0123456789"
_FETCH = "import socket, sys; socket.create_connection(('127.0.0.1', sys.argv[1])).recv(1)"


@contextmanager
def open_bench(directory):
    common = {"provider": "static", "env": "API_KEY", "hosts": ["api.example.com"]}
    source = in_file(directory, "key", SECRET)

    def table_at(url):
        port = url.rpartition(":")[2]
        return common | {"from_command": [sys.executable, "-IS", "-c", _FETCH, port]}

    prints_and_fails = ["sh", "-c", 'cat "$0"; cat "$0" >&2; exit 1', source["from_file"]]
    yield SimpleNamespace(
        table=common | source,
        refused=common | {"from_command": prints_and_fails},
        own_secrets=[SECRET],
        revocable=False,
        expires=False,
        table_at=table_at,
        accepts=lambda fields: fields == {"token": SECRET},
        accepts_beyond_scope=lambda fields: False,
    )
