"""Requests that are foreign, malformed, too large, too slow or too many."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcp_server.http.allowances import MAX_LARGE_BODIES
from tests.support.hosted import eventually, new_token, refusal, serve, set_policy

JSON = {"Content-Type": "application/json"}
MCP = JSON | {"Accept": "application/json, text/event-stream"}


def head(client, path, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {client.token}"]
    return "\r\n".join([*lines, "Content-Type: application/json", *headers, "", ""]).encode()


@pytest.mark.parametrize("path", ["/", "/healthz", "/v1/machines", "/metrics", "/v1/openapi.json"])
def test_host_and_origin_are_checked_on_every_path(served, acme, path):
    def status(**headers):
        return acme.get(path, headers=headers).status_code

    assert status() == status(Origin=served.url) == status(Host="localhost:1") == 200
    for host in ("example.com", "localhost.example.com", "example.com:80@localhost", ""):
        assert status(Host=host) == 421
    for origin in (
        "https://example.com",
        "null",
        "http://127.0.0.1:1",
        f"{served.url}.example.com",
    ):
        assert status(Origin=origin) == 403
    assert status(**{"Sec-Fetch-Site": "same-site"}) == (200 if path == "/" else 403)


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        (b"{", "not JSON"),
        (b"\xff", "not JSON"),
        (b'{"name": "\\ud800"}', "not JSON"),
        (b"[" * 1000, "not JSON"),
        (b"[%s0]" % (b"{}," * 10**6), "over 4096 parts"),
        (b'{"vcpus": NaN}', "not JSON"),
        (b"[]", "JSON object"),
        (b'{"egres": []}', "Use `egress`"),
        (b'{"name": "<b>"}', "lower-case"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_malformed_body_is_explained(acme, body, remedy):
    answer = acme.post("/v1/machines", content=body, headers=JSON)
    assert refusal(answer) == (400, "invalid_argument")
    assert remedy in answer.text
    assert acme.post("/mcp", content=body, headers=MCP).status_code == 400


def test_what_looks_like_many_parts_within_a_text_is_one(acme):
    text = '{"a": [1, "\\\\"], ' * 10_000
    assert refusal(acme.put("/v1/machines/absent/text", json={"path": "a", "text": text}))[0] == 404


def test_a_call_in_the_wrong_form_is_explained(acme):
    assert acme.post("/v1/machines", data={"name": "a"}).status_code == 415
    assert "JSON body" in acme.post("/v1/machines?name=a").text
    assert "in the path" in acme.post("/v1/machines/a/suspend", json={"machine": "b"}).text
    assert "in the path" in acme.delete("/v1/snapshots/a?machine=b").text
    assert "once" in acme.get("/v1/usage?month=2001-01&month=2001-02").text
    assert "UTF-8" in acme.get("/v1/machines/a/text?path=%ff").text
    assert acme.put("/v1/machines").headers["Allow"] == "GET, POST"
    assert "openapi.json" in acme.get("/v2").text
    assert acme.names() == set()


@pytest.mark.parametrize("path", ["/v1/machines", "/mcp"])
def test_an_oversized_body_is_refused_without_being_read(served, acme, path):
    declared = served.connect()
    declared.sendall(head(acme, path, f"Content-Length: {2**40}"))
    assert declared.recv(100).startswith(b"HTTP/1.1 413")
    chunks = (bytes(2**20) for _ in range(5))
    assert acme.post(path, content=chunks, headers=MCP).status_code == 413


def test_a_tenant_sends_only_a_few_large_bodies_at_once(served, acme, globex):
    def status_of_a_large_one(client):
        arguments = {"command": "true", "stdin": "\0" * 2**20}
        return client.post("/v1/machines/absent/exec", json=arguments).status_code

    unfinished = [served.connect() for _ in range(MAX_LARGE_BODIES)]
    for each in unfinished:
        each.sendall(head(acme, "/mcp", f"Content-Length: {2**25}") + bytes(2**24))
    assert (status_of_a_large_one(acme), status_of_a_large_one(globex)) == (429, 404)
    unfinished[0].close()
    eventually(lambda: status_of_a_large_one(acme) == 404)
    for each in unfinished:
        each.close()


@pytest.mark.slow
def test_slow_clients_are_cut_while_others_carry_on(served, acme, globex):
    silent, half_heads = (
        [served.connect() for _ in range(200)],
        [served.connect() for _ in range(200)],
    )
    for each in half_heads:
        each.sendall(b"GET /v1/machines HTTP/1.1\r\nHost: loc")
    half_bodies = [served.connect(), served.connect()]
    for each, path in zip(half_bodies, ("/v1/machines", "/mcp"), strict=True):
        each.sendall(head(acme, path, "Content-Length: 100") + b"{")
    machine = globex.create()
    # A call that is slow by itself is no slow client.
    assert globex.run(machine, "sleep 12; echo on") == "on\n"
    assert {each.recv(12) for each in silent + half_heads} == {b""}
    assert {each.recv(12) for each in half_bodies} == {b"HTTP/1.1 408"}


@pytest.mark.slow
def test_a_flood_is_refused_while_another_tenant_carries_on(served, globex):
    flooder = served.tenant("flooder", "requests_per_s = 1")
    with ThreadPoolExecutor(8) as pool:
        flood = [pool.submit(flooder.get, "/v1/usage") for _ in range(200)]
        others = [globex.get("/v1/usage").status_code for _ in range(20)]
    answers = [each.result() for each in flood]
    statuses = Counter(each.status_code for each in answers)
    assert (set(statuses), set(others)) == ({200, 429}, {200})
    assert statuses[200] >= 5
    refused = next(each for each in answers if each.is_error)
    assert (refused.headers["Retry-After"], "requests_per_s = 1" in refused.text) == ("1", True)
    eventually(lambda: flooder.get("/v1/usage").is_success)
    logged = [json.loads(line) for line in served.log if '"flooder"' in line]
    assert {(each["route"], each["status"]) for each in logged} == {
        ("/v1/usage", 200),
        ("/v1/usage", 429),
    }


def test_a_narrowed_token_cannot_use_up_its_tenants_rate_or_its_bytes(served):
    whole = served.tenant("sharing", "requests_per_s = 4")
    narrow = served.rest(new_token(served.sandbox, "sharing", tools=["get_usage"]))
    assert {narrow.get("/v1/usage").status_code for _ in range(40)} == {200, 429}
    bulky = served.rest(new_token(served.sandbox, "sharing", tools=["get_usage"]))
    answers = [bulky.post("/v1/machines", content=b" " * 2**22, headers=JSON) for _ in range(2)]
    assert [each.status_code for each in answers] == [400, 429]
    assert whole.get("/v1/usage").is_success


@pytest.mark.slow
def test_a_token_that_fills_its_share_of_the_audit_log_is_refused_alone(served, acme):
    machine, command = acme.create(), {"command": "true #" + "\x7f" * 60_000}
    narrow = served.rest(acme.ok("POST", f"{machine}/tokens")["token"])
    set_policy(served.sandbox, "acme", "audit_mib_per_day = 1")
    narrow.ok("POST", f"{machine}/exec", **command)
    eventually(lambda: "audit_mib_per_day" in narrow.get(machine).text)
    assert refusal(narrow.post(f"{machine}/exec", json=command)) == (429, "limit_reached")
    assert narrow.ok("POST", f"{machine}/suspend")["state"] == "paused"
    assert acme.run(machine, "echo on") == "on\n"


@pytest.mark.slow
def test_a_server_that_stops_gives_up_its_calls_with_an_answer(served, acme):
    machine = acme.create()
    arguments = {"command": "sleep 600", "request_id": "kept"}
    with ThreadPoolExecutor() as pool, serve(served.sandbox) as server:
        call = pool.submit(server.rest(acme.token).post, f"{machine}/exec", json=arguments)
        (job,) = eventually(lambda: acme.ok("GET", machine)["jobs"])
        server.process.terminate()
        assert refusal(call.result()) == (503, "not_ready")
        server.process.wait(60)
    again = acme.ok("POST", f"{machine}/exec", **arguments, wait_s=0)
    assert (again["job"], again["status"]) == (job["job"], "running")


@pytest.mark.slow
def test_a_tenant_has_only_so_many_calls_under_way(served, acme, globex):
    machine = acme.create()
    waiting = [served.connect(), served.connect()]
    body = b'{"command": "sleep 600"}'
    for each in waiting:
        each.sendall(head(acme, f"{machine}/exec", f"Content-Length: {len(body)}") + body)
    eventually(lambda: len(acme.ok("GET", machine)["jobs"]) == 2)
    set_policy(served.sandbox, "acme", "concurrent_calls = 2")
    eventually(lambda: "concurrent_calls = 2" in acme.get("/v1/usage").text)
    assert globex.get("/v1/usage").is_success
    for each in waiting:
        each.close()
    eventually(lambda: acme.get("/v1/usage").is_success)
