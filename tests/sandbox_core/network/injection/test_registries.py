"""A registry that gives a token for a login, or to anyone, on a credential's host."""

import http.client
import json
import secrets
from contextlib import closing

import pytest

from tests.sandbox_core.network.fake_provider import REAL, basic, sent
from tests.sandbox_core.network.rig import API, OTHER, either_version
from tests.support import oci

CHALLENGE = f'WWW-Authenticate: Bearer realm="https://{API}/token",service="registry"'


class TokenRegistry:
    """Anyone may read `public`. With a real registry `behind` it, that does the rest."""

    def __init__(self, behind=None):
        self.behind = behind
        # Whether each was given for the login.
        self.tokens = {}

    def __call__(self, server, connection):
        while True:
            server.requests.append(asked := connection.message())
            status, headers, body = self.answer(asked)
            if not asked.line.startswith("HEAD"):
                headers = [each for each in headers if not each.startswith("Content-Length")]
                headers.append(f"Content-Length: {len(body)}")
            connection.send("\r\n".join([f"HTTP/1.1 {status} X", *headers, "", ""]).encode() + body)

    def answer(self, asked):
        (method, target, _), login = asked.line.split(), "".join(asked.all("authorization"))
        if "token" in target:
            self.tokens[token := secrets.token_urlsafe()] = login == basic(f"token:{REAL}")
            grant = {"token": token, "expires_in": 300, "refresh_token": "lasting"}
            return 200, [], json.dumps(grant).encode()
        is_signed_in = self.tokens.get(login.removeprefix("Bearer "))
        if is_signed_in is None or not (is_signed_in or "/public/" in target):
            return 401, [CHALLENGE, "Content-Length: 0"], b""
        if self.behind is None:
            return 200, [], login.encode()
        headers = dict(line.split(": ", 1) for line in asked.raw.decode().split("\r\n")[1:-2])
        headers = {name: ", ".join(asked.all(name.lower())) for name in headers}
        headers.pop("Transfer-Encoding", None)
        with closing(http.client.HTTPConnection(self.behind.address)) as connection:
            connection.request(method, target, asked.body, headers | {"X-Forwarded-Proto": "https"})
            answer = connection.getresponse()
            kept = [f"{k}: {v}" for k, v in answer.getheaders() if k != "Transfer-Encoding"]
            return answer.status, kept, answer.read()


def fetch_token(rig, *headers, line="GET /token?service=registry&scope=repository:a:pull"):
    connection = rig.open(API)
    assert connection.ask("GET /v2/").status == 401
    return json.loads(connection.ask(line, *headers).body)


def login_of(lease):
    return f"Authorization: {basic(f'token:{lease.placeholder}')}"


def bearer(grant):
    return f"Authorization: Bearer {grant['token']}"


@pytest.mark.slow
@oci.needs("skopeo", "docker-registry")
def test_skopeo_pulls_and_pushes_with_a_login_and_pulls_with_none(rig, new_lease, clients):
    def copy(*arguments):
        return clients.run("skopeo", "--insecure-policy", "copy", "--quiet", *arguments)

    with oci.registry() as behind:
        for name in ("public/app:1", "private/app:1"):
            behind.push(name, [[oci.file("hello", name.encode())]])
        rig.serve(API, 443, TokenRegistry(behind))
        login = f"token:{new_lease().placeholder}"
        for done in (
            copy(f"docker://{API}/public/app:1", "oci:public"),
            copy(f"--src-creds={login}", f"docker://{API}/private/app:1", "oci:private"),
            copy(f"--dest-creds={login}", "oci:private", f"docker://{API}/private/copy:1"),
        ):
            assert done.returncode == 0, done.stderr
        assert copy(f"docker://{API}/private/app:1", "oci:stolen").returncode != 0


@either_version
def test_the_token_for_a_login_stays_on_the_host_and_dies_with_the_lease(rig, new_lease):
    server, lease = rig.serve(API, 443, registry := TokenRegistry()), new_lease()
    grant = fetch_token(rig, login_of(lease))
    connection = rig.open(API)
    echo, (token,) = connection.ask("GET /v2/private/a", bearer(grant)), registry.tokens
    assert (echo.status, sent(server)[-1], grant["expires_in"]) == (200, f"Bearer {token}", 300)
    assert not any(each in f"{grant} {echo}" for each in (token, "lasting"))
    rig.call(lease.end)
    assert connection.is_cut()
    assert rig.fetch(API, 443, "GET /v2/private/a", bearer(grant)) == 403


@either_version
@pytest.mark.parametrize("scope", ["repository%3Ateam%2Fa%3Apull,push", "registry:catalog:*"])
def test_a_script_that_skips_the_challenge_is_not_given_the_real_token(rig, new_lease, scope):
    rig.serve(API, 443, registry := TokenRegistry())
    line, login = f"GET /token?service=registry&scope={scope}", login_of(new_lease())
    assert (rig.fetch(API, 443, line, login), registry.tokens) == (403, {})
    assert "/v2/ first" in rig.traffic.denials[0].remedy
    grant = fetch_token(rig, login, line=line)
    assert grant["token"] not in registry.tokens
    assert rig.fetch(API, 443, "GET /v2/private/a", bearer(grant)) == 200


@either_version
def test_an_anonymous_token_needs_no_lease_and_goes_to_no_other_host(rig, new_lease):
    rig.serve(API, 443, TokenRegistry())
    other = rig.serve(OTHER)
    rig.call(new_lease().end)
    grant = fetch_token(rig)
    assert rig.fetch(API, 443, "GET /v2/public/a", bearer(grant)) == 200
    assert (rig.fetch(OTHER, 443, "GET /v2/public/a", bearer(grant)), other.requests) == (403, [])


@either_version
def test_the_credentials_limits_bind_its_tokens(rig, new_lease):
    rig.serve(API, 443, TokenRegistry())
    grant = fetch_token(rig, login_of(new_lease('methods = ["GET"]')))
    statuses = [rig.fetch(API, 443, f"{m} /v2/private/a", bearer(grant)) for m in ("GET", "PUT")]
    assert statuses == [200, 403]


@either_version
@pytest.mark.parametrize("line", ["POST /token", "GET /token?login=theirs", "GET /token/"])
def test_no_other_request_makes_a_token_usable_or_shows_the_logins(rig, new_lease, line):
    rig.serve(API, 443, TokenRegistry())
    lease = new_lease()
    assert rig.fetch(API, 443, "GET /v2/public/a", bearer(fetch_token(rig, line=line))) == 403
    assert rig.fetch(API, 443, line, login_of(lease)) == 403
    assert rig.fetch(API, 443, "GET /v2/public/a", bearer(fetch_token(rig))) == 200


@either_version
def test_a_file_that_looks_like_a_token_is_neither_changed_nor_usable(rig, new_lease):
    rig.serve(API, 443, registry := TokenRegistry())
    grant = fetch_token(rig, new_lease().bearer, line="GET /files/token.json?service=registry")
    assert grant["token"] in registry.tokens
    assert rig.fetch(API, 443, "GET /v2/public/a", bearer(grant)) == 403
