"""Tokens, OAuth and TLS."""

import http.client
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from sandbox_core.api.catalog import ROUTES
from tests.support.certificates import DOMAIN, write_certificate
from tests.support.hosted import audit, eventually, new_token, refusal, serve
from tests.support.issuer import open_issuer
from tests.support.world import start_server

GUARDED = [
    *((route.method, re.sub(r"{\w+}", "a", route.path)) for route in ROUTES),
    *((method, "/mcp") for method in ("POST", "GET", "DELETE")),
    ("GET", "/metrics"),
    ("GET", "/"),
]


def test_no_wrong_expired_or_revoked_token_is_401_everywhere(served, acme):
    sandbox = served.sandbox
    made = sandbox.cli("token", "create", "acme")
    assert re.fullmatch(r"fc_[\w-]{43}\n", made.stdout)
    revoked, token_id = made.stdout.strip(), made.stderr.split()[2]
    assert served.rest(revoked).get("/v1/machines").status_code == 200
    sandbox.cli("token", "revoke", token_id)
    for token in (None, acme.token[:-1], "a.b.c", new_token(sandbox, "acme", -1), revoked):
        client = served.rest(token)
        for method, path in GUARDED:
            answer = client.request(method, path)
            assert answer.status_code == 401, path
            assert ("invalid_token" in answer.headers["WWW-Authenticate"]) == (token is not None)
    assert served.rest().get(f"/v1/machines?access_token={acme.token}").status_code == 401
    assert acme.get("/").status_code == 200
    stored = [sandbox.home.log, *sandbox.path.glob("accounts*"), *sandbox.home.audit.iterdir()]
    for text in ("".join(served.log).encode(), *(path.read_bytes() for path in stored)):
        assert acme.token.encode() not in text
        assert revoked.encode() not in text


@pytest.mark.slow
def test_revoking_ends_a_call_under_way_and_the_tokens_that_it_made(served, acme):
    machine, platform = acme.create(), served.rest(new_token(served.sandbox, "acme", 600))
    rollout = platform.ok("POST", f"{machine}/tokens", lifetime_s=86400)
    listed = json.loads(served.sandbox.cli("token", "list", "--json").stdout)["tokens"]
    by_id = {token["id"]: token for token in listed}
    child = by_id[rollout["id"]]
    assert child["expires_at"] == by_id[child["parent_id"]]["expires_at"]
    assert refusal(acme.delete(f"/v1/tokens/{child['parent_id']}")) == (404, "not_found")
    with ThreadPoolExecutor() as pool:
        client = served.rest(rollout["token"])
        call = pool.submit(client.post, f"{machine}/exec", json={"command": "sleep 600"})
        (job,) = eventually(lambda: acme.ok("GET", machine)["jobs"])
        served.sandbox.cli("token", "revoke", platform.token)
        assert call.result().status_code == 401
    assert acme.ok("GET", f"{machine}/jobs/{job['job']}")["status"] == "killed"


@pytest.mark.slow
def test_a_token_that_expires_ends_nothing_that_it_began(served, acme):
    machine = acme.create()
    token = acme.ok("POST", f"{machine}/tokens", lifetime_s=3)
    brief = served.rest(token["token"])
    assert brief.run(machine, "sleep 6; echo whole") == "whole\n"
    assert brief.get(machine).status_code == 401
    assert acme.delete(f"/v1/tokens/{token['id']}").is_success


@pytest.mark.slow
def test_oauth(served):
    sandbox, public = served.sandbox, "https://firecell.example.com"
    sandbox.cli("tenant", "set-policy", "by-oauth", "locked")
    new_token(sandbox, "local")
    with (
        open_issuer() as issuer,
        serve(sandbox, "--oauth-issuer", issuer.url, "--public-url", public) as server,
    ):
        challenge = server.rest().post("/mcp").headers["WWW-Authenticate"]
        (found,) = re.findall(f'resource_metadata="{public}(.*?)"', challenge)
        metadata = server.rest().get(found, headers={"Host": "firecell.example.com"}).json()
        assert metadata["resource"] == f"{public}/mcp"
        assert metadata["authorization_servers"] == [issuer.url]

        def status(**claims):
            return server.rest(issuer.token(**claims)).get("/v1/machines").status_code

        usage = server.rest(issuer.token(tenant="by-oauth")).ok("GET", "/v1/usage")
        assert (usage["tenant"], usage["limits"]["allow_root"]) == ("by-oauth", False)
        assert status(tenant="by-oauth") == 200
        assert status(tenant="by-oauth", aud="https://other.example.com/mcp") == 401
        assert (status(tenant="unheard-of"), status(tenant="local")) == (403, 403)
        assert server.rest(new_token(sandbox, "by-oauth")).get("/v1/machines").status_code == 200
    eventually(lambda: audit(sandbox, tenant="by-oauth", who="oauth:agent-7"))


@pytest.mark.slow
def test_tls_and_a_port_exposed_under_the_operators_domain(home):
    certificate, key, trust = write_certificate(home.path)
    home.configure(
        more=f'[ingress]\ndomain = "*.{DOMAIN}"\nlisten = "127.0.0.1:0"\n'
        f"tls_cert = '{certificate}'\ntls_key = '{key}'"
    )
    refused = home.cli(
        "serve", "--listen=127.0.0.1:0", f"--public-url=https://a.{DOMAIN}", check=False
    )
    assert "another domain" in refused.stderr
    with serve(home, f"--tls-cert={certificate}", f"--tls-key={key}", verify=trust) as served:
        client = served.tenant("acme", more="[ingress]\nallow = true")
        machine = client.create("web")
        client.run(machine, start_server("127.0.0.1", 8000))
        url = urlsplit(client.ok("POST", f"{machine}/ports", port=8000)["url"])
        assert re.fullmatch(rf"https://[0-9a-f]{{32}}\.{DOMAIN}:\d+/", url.geturl())

        def visit(host):
            connection = http.client.HTTPConnection(host, url.port)
            plain = socket.create_connection(("127.0.0.1", url.port), 60)
            with trust.wrap_socket(plain, server_hostname=host) as connection.sock:
                connection.request("GET", "/")
                with connection.getresponse() as answer:
                    return answer.status, answer.read()

        assert visit(url.hostname) == (200, b"hello from web\n")
        assert visit(f"{'0' * 32}.{DOMAIN}")[0] == 404
        # The page's scripts get nothing from the API, and the API's listener never serves the page.
        assert client.get(machine, headers={"Origin": f"https://{url.netloc}"}).status_code == 403
        assert client.get("/", headers={"Host": url.netloc}).status_code == 421
        assert "max-age" in client.get(machine).headers["Strict-Transport-Security"]
        limited = served.rest(new_token(home, "acme", tools=["list_machines"]))
        assert [list(each.ok("GET", machine)["ports"]) for each in (client, limited)] == [
            ["8000"],
            [],
        ]
