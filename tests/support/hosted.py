"""A real `firecell serve`, and its clients."""

import json
import queue
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from mcp_server.http.auth.accounts import open_accounts
from sandbox_core.audit.log import AuditLog
from tests.support.clock import scaled
from tests.support.mcp import Tools

# Tests of the rate limit set their own.
UNHURRIED = "requests_per_s = 100000"
SMALL = {"memory_mib": 256, "disk_gib": 1}


class Served:
    def __init__(self, sandbox, process, verify):
        self.sandbox = sandbox
        self.process = process
        self.log = []
        self._verify = verify
        self._started = queue.Queue()
        self._clients = ExitStack()
        self._reader = threading.Thread(target=self._read_log)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line)
            if '"Listening"' in line:
                self._started.put(json.loads(line))
        self._started.put(None)

    def wait_until_listening(self):
        listening = self._started.get(timeout=scaled(120))
        assert listening, "".join(self.log)
        self.port = int(listening["listen"].rpartition(":")[2])
        self.url = f"{'http' if self._verify is None else 'https'}://127.0.0.1:{self.port}"

    def close(self):
        self._clients.close()
        self.process.terminate()
        try:
            self.process.wait(scaled(30))
        finally:
            self.process.kill()
            self._reader.join()

    def faults(self):
        return [line for line in self.log if '"traceback"' in line or not line.startswith("{")]

    def client_options(self, token):
        return {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {token}"} if token else {},
            "timeout": scaled(120),
            "trust_env": False,
            "verify": self._verify or False,
        }

    def rest(self, token=None):
        return self._clients.enter_context(Rest(**self.client_options(token)))

    def tenant(self, name, limits="", more=""):
        """A client of a new tenant."""
        set_policy(self.sandbox, name, limits, more)
        return self.rest(new_token(self.sandbox, name))

    @asynccontextmanager
    async def mcp(self, token=None, mode="auto", **options):
        async with httpx2.AsyncClient(**self.client_options(token)) as http:
            transport = streamable_http_client(f"{self.url}/mcp", http_client=http)
            async with Client(transport, mode=mode, **options) as client:
                yield Tools(client)

    def connect(self):
        address = ("127.0.0.1", self.port)
        return self._clients.enter_context(socket.create_connection(address, scaled(60)))


class Rest(httpx2.Client):
    @property
    def token(self):
        return self.headers["Authorization"].removeprefix("Bearer ")

    def ok(self, method, path, /, **body):
        response = self.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json()

    def create(self, name=None, **arguments):
        """The new machine's path."""
        size = {} if "from_snapshot" in arguments else SMALL
        made = self.ok("POST", "/v1/machines", name=name, **size | arguments)
        return f"/v1/machines/{made['machine']}"

    def run(self, machine, command, **arguments):
        result = self.ok("POST", f"{machine}/exec", command=command, **arguments)
        assert result["exit_code"] == 0, result
        return result["stdout"]

    def names(self):
        return {each["machine"] for each in self.ok("GET", "/v1/machines")["machines"]}

    def destroy_all(self):
        for name in self.names():
            self.ok("DELETE", f"/v1/machines/{name}")


@contextmanager
def serve(sandbox, *flags, listen="127.0.0.1:0", verify=None):
    command = [*sandbox.command, "serve", "--listen", listen, *flags]
    with subprocess.Popen(
        command, env=sandbox.environment, stderr=subprocess.PIPE, text=True
    ) as process:
        served = Served(sandbox, process, verify)
        try:
            served.wait_until_listening()
            yield served
        finally:
            served.close()
        assert (served.faults(), process.returncode) == ([], 0)


def set_policy(sandbox, tenant, limits="", more=""):
    rate = "" if "requests_per_s" in limits else UNHURRIED
    sandbox.set_policy(f"{rate}\n{limits}", more, tenant=tenant)


def new_token(sandbox, tenant, lifetime_s=3600, **limits):
    """Quicker than the command, and works from async tests too."""
    made = []

    async def create():
        async with open_accounts(sandbox.home) as accounts:
            await accounts.add_tenant(tenant)
            made.append(await accounts.create_token(tenant, time.time() + lifetime_s, **limits))

    thread = threading.Thread(target=anyio.run, args=[create])
    thread.start()
    thread.join()
    return made[0][0]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def path_of(url):
    return urlsplit(url).path


def audit(sandbox, **wanted):
    records = (json.loads(line) for line, _ in AuditLog(sandbox.home.audit).read())
    return [record for record in records if wanted.items() <= record.items()]


def eventually(condition, timeout_s=30):
    """As `until`, for a test that is not async."""
    deadline = time.monotonic() + scaled(timeout_s)
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return result
