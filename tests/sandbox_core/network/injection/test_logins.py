"""What the gateway makes of a saved login."""

from unittest.mock import AsyncMock

import anyio
import pytest

from policies.logins import login_for
from sandbox_core.credentials import login_lease
from sandbox_core.credentials.journal import LeaseRecord
from sandbox_core.credentials.logins import SavedLogins
from sandbox_core.home import Home
from tests.sandbox_core.network.fake_provider import sent
from tests.sandbox_core.network.rig import either_version, rule
from tests.sandbox_core.network.sockets import UPGRADE, chunk, request

KEY = "sk-ant-api03-the-real-key"
TOKEN = "sk-ant-oat01-the-real-token"
MESSAGES = "POST /v1/messages"
ANTHROPIC = "api.anthropic.com"


@pytest.fixture
def logins(tmp_path):
    return SavedLogins(Home(tmp_path))


@pytest.fixture
def lend(rig, portal, logins, monkeypatch):
    """Returns the header that signs in."""
    monkeypatch.setattr(login_lease, "_WATCH_S", 0.01)

    async def make(login):
        names = dict.fromkeys(("id", "provider", "credential", "machine", "machine_id", "job"), "x")
        wanted = LeaseRecord(**names, tenant="local", settings={}, timeout_s=1, in_guest=False)
        on_end = rig.gateway.review_connections
        lease = login_lease.LoginLease(None, login, wanted, on_end, None, logins)
        rig.gateway.leases.add(lease)
        return lease

    def lend(agent="claude", secret=KEY, allow=None, more=""):
        logins.save("local", agent, secret)
        login = login_for(agent, secret)
        lease = rig.call(make, login)
        rig.allow(*(login.hosts if allow is None else allow), more=more)
        portal.start_task_soon(lease.run)
        scheme = "Bearer " if login.headers == ("authorization",) else ""
        return f"{login.headers[0]}: {scheme}{lease.variables[login.variable]}"

    return lend


@either_version
@pytest.mark.parametrize(
    ("agent", "secret", "allowed", "refused"),
    [
        ("claude", KEY, "POST /v1/messages?beta=true", "GET /v1/organizations/api_keys"),
        ("claude", KEY, "GET /v1/models/a", "GET /v1/models/../files"),
        ("claude", TOKEN, MESSAGES, "POST /api/oauth/claude_cli/create_api_key"),
        ("codex", "sk-proj-the-real-key", "POST /v1/responses", "POST /v1/realtime/client_secrets"),
        ("codex", "sk-proj-the-real-key", "GET /v1/models", "DELETE /v1/responses"),
        (
            *("gemini", "AIza-the-real-key"),
            *("POST /v1beta/models/a:streamGenerateContent?alt=sse", "POST /v1alpha/auth_tokens"),
        ),
    ],
)
def test_it_goes_only_with_calls_to_the_model(rig, lend, agent, secret, allowed, refused):
    login = login_for(agent, secret)
    (host,) = login.hosts
    server, header = rig.serve(host), lend(agent, secret)
    assert [rig.fetch(host, 443, line, header) for line in (allowed, refused)] == [200, 403]
    assert [each.removeprefix("Bearer ") for each in sent(server, *login.headers)] == [secret]
    assert "only for calls to the model" in rig.rules_cited


def test_it_opens_no_egress(rig, lend):
    server, header = rig.serve(ANTHROPIC), lend(allow=())
    assert rig.fetch(ANTHROPIC, 443, MESSAGES, header) != 200
    assert not server.connections
    rig.allow(ANTHROPIC)
    assert rig.fetch(ANTHROPIC, 443, MESSAGES, header) == 200


def test_its_host_takes_no_other_key_even_under_a_star_and_after_the_job(rig, lend):
    host, line = "generativelanguage.googleapis.com", "POST /v1beta/models/a:generateContent"
    server, header = rig.serve(host), lend("gemini", "AIza-the-real-key", allow=["*"])
    assert rig.fetch(host, 443, line, header) == 200
    assert rig.fetch(host, 443, f"{line}?key={header.split()[1]}") == 403
    rig.call(rig.gateway.leases.end_all)
    assert rig.fetch(host, 443, line, "X-Goog-Api-Key: AIza-the-guests-own") == 403
    assert rig.fetch(host, 443, f"{line}?key=AIza-the-guests-own") == 403
    assert len(server.requests) == 1


def test_each_request_has_what_is_saved_at_that_moment(rig, lend, logins):
    server, header = rig.serve(ANTHROPIC), lend()
    statuses = [rig.fetch(ANTHROPIC, 443, MESSAGES, header)]
    for secret in (None, TOKEN, f"{KEY}-2"):
        logins.save("local", "claude", secret) if secret else logins.remove("local", "claude")
        statuses.append(rig.fetch(ANTHROPIC, 443, MESSAGES, header))
    assert statuses == [200, 403, 403, 200]
    assert sent(server, "x-api-key") == [KEY, f"{KEY}-2"]
    assert "no API key is saved for claude" in rig.rules_cited


def test_each_event_arrives_before_the_next_is_sent_until_a_logout(rig, lend, logins):
    server, header = rig.serve(ANTHROPIC, handler=None), lend()
    guest = rig.open(ANTHROPIC).send(request(ANTHROPIC, MESSAGES, header, body=b"{}"))
    upstream = server.accept()
    upstream.message()
    upstream.send(
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    assert guest.head().status == 200
    for data, shown in (("sk-ant", "sk-ant"), (KEY, "*" * len(KEY))):
        upstream.send(chunk(f"data: {data}\n\n".encode()))
        guest.until(f"data: {shown}\n\n".encode())
    logins.remove("local", "claude")
    assert guest.is_cut()


def test_a_guest_is_not_served_until_its_leases_are_known(rig):
    async def accepts():
        listeners = AsyncMock()
        listeners.accept.side_effect = listeners.receive_query.side_effect = anyio.sleep_forever
        async with anyio.create_task_group() as tasks:
            with rig.gateway.leases.catching_up():
                tasks.start_soon(rig.gateway.serve, listeners)
                await anyio.wait_all_tasks_blocked()
                meanwhile = listeners.accept.await_count
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        return meanwhile, listeners.accept.await_count

    assert rig.call(accepts) == (0, 1)


def test_the_websocket_of_codex_needs_a_rule(rig, lend):
    host = "api.openai.com"
    server, header = rig.serve(host), lend("codex", "sk-proj-the-real-key")
    assert rig.fetch(host, 443, "GET /v1/responses", header, *UPGRADE) == 403
    rig.allow(host, more=rule("websocket = true", host))
    assert rig.fetch(host, 443, "GET /v1/responses", header, *UPGRADE) == 101
    assert sent(server) == ["Bearer sk-proj-the-real-key"]
