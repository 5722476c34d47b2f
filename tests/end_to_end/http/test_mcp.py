"""MCP over HTTP, in both eras of the protocol."""

import anyio
import pytest
from mcp import types

from mcp_server.http.mcp_endpoint import MAX_SESSIONS_PER_NARROWED_TOKEN
from tests.support.homes import until
from tests.support.hosted import SMALL, audit, new_token, set_policy

pytestmark = pytest.mark.anyio

both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])
BEYOND = "beyond.example.com"


@both_eras
async def test_a_command_reports_progress_and_is_killed_by_cancelling(served, acme, mode):
    async with served.mcp(acme.token, mode) as tools:
        assert (tools.client.protocol_version == "2026-07-28") == (mode == "auto")
        machine = await tools.create(**SMALL)
        assert await machine.run("uname -s") == "Linux\n"
        messages = []
        with anyio.CancelScope() as call:

            async def cancel(progress, total, message):
                messages.append(message)
                call.cancel()

            arguments = {"machine": machine.name, "command": "sleep 600"}
            await tools.client.call_tool("exec", arguments, progress_callback=cancel)
        job = messages[0].split()[0]
        assert (await machine.call("read_job", job=job))["status"] == "killed"


@both_eras
async def test_the_user_is_asked_only_if_the_operator_has_turned_that_on(served, acme, mode):
    questions = []

    async def agree(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="accept", content={"allow": True})

    async with served.mcp(acme.token, mode, elicitation_callback=agree) as tools:
        machine = await tools.create(**SMALL)
        assert (await machine.error("set_egress", allow=[BEYOND])).startswith("policy_denied")
        assert questions == []
        set_policy(served.sandbox, "acme", more="[egress]\nask = true")
        assert (await machine.call("set_egress", allow=[BEYOND]))["egress"] == [BEYOND]
    assert len(questions) == 1
    await until(lambda: audit(served.sandbox, machine=machine.name, approved=[BEYOND]))


async def test_even_the_tenant_local_is_not_asked_by_default(served):
    questions = []

    async def refuse(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="decline")

    async with served.mcp(new_token(served.sandbox, "local"), elicitation_callback=refuse) as tools:
        for asked, egress in enumerate(["", "[egress]\nask = true"]):
            served.sandbox.set_policy(more=egress)
            error = await tools.error("create_isolated_machine", egress=[BEYOND])
            assert (error.startswith("policy_denied"), len(questions)) == (True, asked)
    served.sandbox.set_policy()


def post(client, method, params, **headers):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    accept = {"Accept": "application/json, text/event-stream"}
    return client.post("/mcp", json=message, headers=accept | headers)


def shake_hands(client, experimental=None, **headers):
    hello = {
        "protocolVersion": "2025-11-25",
        "capabilities": {"experimental": {"more": experimental or {}}},
        "clientInfo": {"name": "test", "version": "1"},
    }
    return post(client, "initialize", hello, **headers)


def open_session(client):
    return {"Mcp-Session-Id": shake_hands(client).headers["Mcp-Session-Id"]}


def test_a_session_serves_only_the_token_that_opened_it(served, acme, globex):
    session, colleague = open_session(acme), served.rest(new_token(served.sandbox, "acme"))
    statuses = [post(each, "ping", {}, **session).status_code for each in (acme, colleague, globex)]
    assert statuses == [200, 404, 404]


def test_sessions_are_small_and_a_narrowed_token_has_few(served, acme):
    kept = open_session(acme)
    assert shake_hands(acme, {"a": "a" * 20_000}).status_code == 413
    assert shake_hands(acme, {"a": [{}] * 200}, **kept).status_code == 400
    narrow = served.rest(new_token(served.sandbox, "acme", tools=["exec"]))
    used, unused = open_session(narrow), open_session(narrow)
    for _ in range(MAX_SESSIONS_PER_NARROWED_TOKEN):
        assert post(narrow, "ping", {}, **used).status_code == 200
        open_session(narrow)
    assert post(narrow, "ping", {}, **unused).status_code == 404
    assert post(acme, "ping", {}, **kept).status_code == 200
