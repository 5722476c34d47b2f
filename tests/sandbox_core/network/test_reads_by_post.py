"""Under a preset, reads that use POST pass and the writes that look like them do not."""

import json

import pytest

from policies.network.presets import Source
from policies.network.reads import MAX_JUDGED_BYTES
from tests.sandbox_core.network.rig import either_version

JSON = "Content-Type: application/json; charset=utf-8"
LFS = "Content-Type: application/vnd.git-lfs+json; charset=utf-8"
QUERY = b'{"query": "query($w: String!) { viewerSubscription }", "variables": {"w": "mutation"}}'
MUTATION = b'{"query": "mutation { addStar }"}'


def graphql(rig, body, *headers, path="/graphql"):
    return rig.fetch("api.github.com", 443, f"POST {path}", *headers or [JSON], body=body)


@either_version
def test_a_query_passes_whole_and_a_mutation_needs_the_host(rig):
    server = rig.serve("api.github.com")
    rig.allow("@github")
    assert [graphql(rig, QUERY), graphql(rig, MUTATION)] == [200, 403]
    assert [each.body for each in server.requests] == [QUERY]
    assert "read-only" in rig.rules_cited
    rig.allow("@github", "api.github.com")
    assert graphql(rig, MUTATION) == 200


def test_no_mutation_passes_for_a_query(rig):
    server = rig.serve("api.github.com")
    rig.allow("@github")
    bodies = [
        b'{"query": "query a { b } mutation c { d }", "operationName": "c"}',
        b'{"query": "# \\rmutation{d}"}',
        b'{"query": "\\u006dutation { d }"}',
        b'{"query": "subscription { d }"}',
        b'{"query": "mutation { d }", "query": "{ b }"}',
        b'{"query": "{ b }", "Query": "mutation { d }"}',
        b'{"query": "{ b }", "extensions": {"persistedQuery": {}}}',
        b'[["query", "{ b }"]]',
        b'{"query": ["mutation { d }"]}',
        b"[" * 100_000,
        QUERY + MUTATION,
        QUERY + b" " * MAX_JUDGED_BYTES,
    ]
    assert {graphql(rig, body) for body in bodies} == {403}
    forms = [
        ["Content-Type: application/x-www-form-urlencoded"],
        [JSON, "Content-Type: text/plain"],
        ["Content-Type: application/json; charset=utf-7"],
        [JSON, "Content-Encoding: gzip"],
        [JSON, "X-HTTP-Method-Override: DELETE"],
    ]
    assert {graphql(rig, QUERY, *headers) for headers in forms} == {403}
    paths = ["/graphql?query=mutation", "/graphql/../gists", "/gists"]
    assert {graphql(rig, QUERY, path=path) for path in paths} == {403}
    assert not server.requests
    assert graphql(rig, QUERY) == 200


@pytest.mark.parametrize(
    ("path", "operation", "status"),
    [
        ("objects/batch", "download", 200),
        ("objects/batch", "upload", 403),
        ("locks", "download", 403),
    ],
)
def test_lfs_downloads_and_does_not_upload(rig, path, operation, status):
    server = rig.serve("github.com")
    rig.allow("@github")
    batch = {"operation": operation, "objects": [{"oid": "0" * 64, "size": 1}]}
    batch |= {"transfers": ["basic"], "ref": {"name": "refs/heads/main"}, "hash_algo": "sha256"}
    line, body = f"POST /a/b.git/info/lfs/{path}", json.dumps(batch).encode()
    assert rig.fetch("github.com", 443, line, LFS, body=body) == status
    assert len(server.requests) == (status == 200)


def test_npm_audits_with_the_mirrors_login_and_does_not_publish(rig):
    host = "mirror.example.com"
    server = rig.serve(host)
    npm = Source(host, 443, True, "/npm/", is_mirror=True, authorization="Bearer a", api="npm")
    rig.set_host(presets={"@npm": (npm,), "@pip": (Source(host, 443, True, "/pip/"),)})
    rig.allow("@npm", "@pip")
    lines = {
        "POST /npm/-/npm/v1/security/advisories/bulk": 200,
        "POST /npm/-/npm/v1/security/audits/quick": 200,
        "POST /npm/-/v1/login": 403,
        "POST /npm/-/npm/v1/tokens": 403,
        "PUT /npm/left-pad": 403,
        "POST /-/npm/v1/security/advisories/bulk": 403,
        "POST /pip/-/npm/v1/security/advisories/bulk": 403,
    }
    assert {line: rig.fetch(host, 443, line, body=b"{}") for line in lines} == lines
    assert [each.all("authorization") for each in server.requests] == [["Bearer a"]] * 2
