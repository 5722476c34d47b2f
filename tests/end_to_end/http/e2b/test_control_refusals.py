"""Who may use E2B's control plane and a sandbox's access token, and what is refused."""

import e2b
import pytest

from tests.support.hosted import SMALL, new_token, serve

pytestmark = pytest.mark.slow

NEW = {"templateID": "base", "memoryMB": SMALL["memory_mib"]}
# In an order in which all of them work.
ABOUT_ONE = [
    ("GET", "/sandboxes/{}", None),
    ("POST", "/sandboxes/{}/connect", {}),
    ("POST", "/v2/sandboxes/{}/connect", {}),
    ("POST", "/sandboxes/{}/timeout", {"timeout": 600}),
    ("PUT", "/sandboxes/{}/paused-retention", {"pausedRetentionSeconds": 3600}),
    ("PUT", "/sandboxes/{}/network", {}),
    ("GET", "/sandboxes/{}/metrics", None),
    ("POST", "/sandboxes/{}/fork", {}),
    ("POST", "/sandboxes/{}/snapshots", {"name": "saved"}),
    ("POST", "/sandboxes/{}/pause", {}),
    ("DELETE", "/sandboxes/{}", None),
]


def with_key(served, key):
    client = served.rest()
    client.headers["X-API-KEY"] = key
    return client


def health(served, name, token):
    headers = {"E2b-Sandbox-Id": name, "X-Access-Token": token}
    return served.rest().get("/health", headers=headers).status_code


def connect(client, name):
    return client.ok("POST", f"/v2/sandboxes/{name}/connect")["envdAccessToken"]


@pytest.fixture
def own(served, e2b_environment):
    return with_key(served, e2b_environment["E2B_API_KEY"])


def test_only_its_tenant_reaches_a_sandbox(served, acme, globex, own):
    name = own.ok("POST", "/sandboxes", **NEW)["sandboxID"]
    for_another = with_key(served, acme.ok("POST", f"{acme.create('other')}/tokens")["token"])
    stranger = with_key(served, globex.token)
    reader = with_key(served, new_token(served.sandbox, "acme", tools=["read_file"]))

    assert stranger.ok("GET", "/v2/sandboxes") == []
    assert [each["sandboxID"] for each in for_another.ok("GET", "/v2/sandboxes")] == ["other"]
    assert reader.get("/v2/sandboxes").status_code == 403
    for narrowed in (for_another, reader):
        assert narrowed.post("/v2/sandboxes", json=NEW).status_code == 403
    for method, path, body in ABOUT_ONE:
        clients = served.rest(), stranger, for_another, reader
        got = [each.request(method, path.format(name), json=body).status_code for each in clients]
        # An access token can do no more than its key, so connecting needs no tool of its own.
        if path.endswith("connect"):
            got[-1] = reader.post(path.format(name), json={"timeout": 9000}).status_code
        assert got == [401, 404, 404, 403], path
        assert own.request(method, path.format(name), json=body).is_success, path

    assert stranger.ok("GET", "/snapshots") == []
    assert stranger.post("/sandboxes", json={"templateID": "saved:default"}).status_code == 404
    assert stranger.delete("/templates/saved").status_code == 404
    for narrowed in (for_another, reader):
        assert narrowed.get("/snapshots").status_code == 403
        assert narrowed.delete("/templates/saved").status_code == 403
    assert own.delete("/templates/saved").is_success


def test_an_access_token_is_for_one_machine_while_its_key_lasts(served, acme):
    key = served.sandbox.cli("token", "create", "acme", "--e2b").stdout.strip()
    assert key.startswith("e2b_")
    assert set(key[4:]) <= set("0123456789abcdef")
    client, machine = with_key(served, key), acme.create("work")
    acme.ok("POST", f"{machine}/forks", name="fork")
    token = connect(client, "work")

    assert health(served, "work", token) == 204
    for name, wrong in ("fork", token), ("work", key), ("work", token[:-1]), ("work", "."):
        assert health(served, name, wrong) == 401
    assert with_key(served, token).get("/v2/sandboxes").status_code == 401
    assert served.rest(token).get("/v1/machines").status_code == 401
    with serve(served.sandbox) as restarted:
        assert health(restarted, "work", token) == 204

    acme.ok("DELETE", machine)
    acme.create("work")
    assert health(served, "work", token) == 502
    token = connect(client, "work")
    assert health(served, "work", token) == 204
    served.sandbox.cli("token", "revoke", key)
    assert health(served, "work", token) == 401


def test_what_cannot_be_done_is_refused_and_makes_nothing(own, acme):
    for options, status, said in [
        ({"network": {"denyOut": ["192.0.2.0/24"]}}, 501, "deny some addresses"),
        ({"network": {"allowOut": ["192.0.2.0/24"]}}, 501, "a block of addresses"),
        ({"network": {"denyOut": ["example.com"]}}, 400, "no names"),
        ({"network": {"allowOut": ["example.com"]}}, 403, "egress.allow"),
        ({"network": {"egressProxy": {"address": "example.com:1"}}}, 501, "a proxy"),
        ({"network": {"rules": {"example.com": [{}]}}}, 501, "transform"),
        ({"network": {"newRestriction": True}}, 400, "`network.newRestriction`"),
        ({"volumeMounts": [{"name": "v", "path": "/v"}]}, 501, "volumes"),
        ({"autoPause": True, "autoPauseMemory": False}, 501, "without memory"),
        ({"templateID": "no/Such template"}, 404, "no image"),
        ({"templateID": "base:v2"}, 501, "tags"),
        ({"timeout": -1}, 400, "`timeout`"),
        ({"timeout": 10**7}, 403, "max_lifetime_s"),
        ({"envVars": {"A B": ""}}, 400, "`env`"),
        ({"metadata": {"k": "v" * 10_000}}, 400, "`labels`"),
        ({"metadata": {"k": "v" * 5 * 2**20}}, 413, "The body is over"),
    ]:
        response = own.post("/v2/sandboxes", json=NEW | options)
        assert (response.status_code, response.json()["code"]) == (status, status), response.text
        assert said in response.json()["message"]
    for body in (b"", b"{", b"[]", b"\xff"):
        assert own.post("/v2/sandboxes", content=body).status_code == 400
    for query in ("limit=0", "state=gone", "startedAfter=soon", "colour=red"):
        assert own.get(f"/v2/sandboxes?{query}").status_code == 400
    assert own.get("/sandboxes/Not%20a%20name").status_code == 404
    assert own.get("/files?path=a&signature=v1_b").status_code == 501
    assert acme.names() == set()


def test_the_sdk_says_what_is_lacking(e2b_environment):
    for call, said in [
        (lambda: e2b.Template.build(e2b.Template().from_base_image(), "mine"), "template builds"),
        (lambda: e2b.Volume.create("mine"), "volumes"),
        (lambda: e2b.Secret.create("mine", "value"), "E2B's secrets"),
    ]:
        with pytest.raises(Exception, match=f"firecell does not have .*{said}"):
            call()
