"""A home whose daemon lives on an island, with the servers that stand for the world."""

import json
import shlex
from contextlib import contextmanager
from pathlib import Path

from tests.support.homes import FIRECELL, open_home
from tests.support.island import open_island
from tests.support.servers import ECHO_PORT, open_servers

API = "api.example.com"
DOCS = "docs.example.com"
DATABASE = f"db.example.com:{ECHO_PORT}"
CEILING = ("*.example.com", DATABASE, "*.unpinned.test", "@pip")
# The island has no public address, so every name that is to work is pinned.
_PINS = (API, DOCS, DATABASE, "*.example.org")


class World:
    def __init__(self, island, sandbox, servers):
        self.island = island
        self.sandbox = sandbox
        self.servers = servers

    def set_policy(self, allow=CEILING, egress="", more="", limits=""):
        pins = ", ".join(f'"{host}" = "127.0.0.1"' for host in _PINS)
        self.sandbox.set_policy(
            limits,
            f"[egress]\nallow = {json.dumps(allow)}\n{egress}\n"
            f"[upstream]\nca_file = '{self.servers.ca_file}'\npin = {{ {pins} }}\n"
            f'[networks]\nallow = ["data", "cache"]\n{more}',
        )

    def forget(self):
        self.servers.requests.clear()
        self.servers.lookups.clear()


@contextmanager
def open_world(within=None):
    with open_island() as island, open_home(within=within) as sandbox:
        sandbox.command = island.command(*FIRECELL, cwd=sandbox.path.parent)
        sandbox.environment = {
            name: value
            for name, value in sandbox.environment.items()
            if not name.lower().endswith("_proxy") and not name.startswith("AWS_")
        }
        with open_servers(island, sandbox.path.parent) as servers:
            sandbox.environment |= servers.aws.host_environment(sandbox.path.parent)
            world = World(island, sandbox, servers)
            world.set_policy()
            yield world


def dial(target):
    """For bash, which is much quicker to start than curl: open descriptor 3 to `host:port`."""
    return f"exec 3<>/dev/tcp/{target.replace(':', '/')}"


def get(host, address=None):
    request = rf"GET / HTTP/1.0\r\nHost: {host}\r\n\r\n"
    return f"{dial(f'{address or host}:80')} && printf '{request}' >&3 && tail -n1 <&3"


async def reaches(machine, host):
    result = await machine.exec(get(host))
    reached = result["stdout"] == f"hello from {host}\n"
    assert host in result["effects"]["hosts_reached" if reached else "hosts_denied"], result
    return reached


def start_server(address, port):
    """A command that leaves `guest_server.py` listening."""
    source = Path(__file__).with_name("guest_server.py").read_text()
    return f"python3 -c {shlex.quote(source)} {address} {port}"
