"""A real issuer and journal with no daemon around them, and servers for its providers to ask."""

import ssl
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx2
import tomlkit

from sandbox_core.credentials.issuer import SecretIssuer
from sandbox_core.credentials.journal import LeaseJournal, LeaseRecord
from sandbox_core.tenants.policy_file import parse_policy

_TRUST_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class IssuerHarness:
    """With `answer`, a function from request to response, nothing is sent anywhere."""

    def __init__(self, directory, answer=None):
        self.journal = LeaseJournal(directory / "leases")
        self._transport = answer and httpx2.MockTransport(answer)
        self.issuer = SecretIssuer(self.journal, self._client)

    async def _client(self, tenant):
        return httpx2.AsyncClient(
            transport=self._transport, verify=_TRUST_NOBODY, trust_env=False, timeout=None
        )

    @staticmethod
    def read(table):
        text = tomlkit.dumps({"credentials": {"it": table}})
        return parse_policy(Path("policy.toml"), text.encode(), local=True).policy.credentials["it"]

    async def mint(self, table):
        credential = self.read(table)
        wanted = LeaseRecord(
            id="",
            provider=credential.provider,
            credential="it",
            settings=credential.settings(),
            tenant="local",
            machine="box",
            machine_id="0123456789abcdef",
            job="job-1",
            timeout_s=60,
            in_guest=credential.delivery == "env",
        )
        return await self.issuer.mint(wanted, credential.secret_fields)

    async def restart(self):
        """As a daemon does that finds the journal of one that crashed."""
        self.issuer = SecretIssuer(self.journal, self._client)
        await self.issuer.load()
        await self.issuer.retry_revocations()


def in_file(directory, name, secret):
    """The table that says where `secret` now is."""
    (directory / name).write_text(secret + "\n", encoding="utf-8")
    return {"from_file": str(directory / name)}


def ask(method, url, **request):
    return httpx2.request(method, url, verify=_TRUST_NOBODY, trust_env=False, **request)


@contextmanager
def serving(server):
    """Yields the URL of a `socketserver` server, which is closed afterwards."""
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield "http://{}:{}".format(*server.socket.getsockname())
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
