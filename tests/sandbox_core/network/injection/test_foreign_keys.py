"""A credential's host takes no key that the guest brings, in any of the usual places."""

import pytest

from tests.sandbox_core.network.rig import API, OTHER, either_version
from tests.sandbox_core.network.sockets import chunk, request

FORM = "Content-Type: application/x-www-form-urlencoded; charset=utf-8"


@either_version
@pytest.mark.parametrize(
    ("target", "header"),
    [
        ("/?key=theirs", "A: b"),
        ("/?a=1&%4Bey=theirs", "A: b"),
        ("/?a=1;token=theirs", "A: b"),
        ("/?accessToken=theirs", "A: b"),
        ("/?access_token[]=theirs", "A: b"),
        ("/?subscription-key=theirs", "A: b"),
        ("/?oauth_token=theirs", "A: b"),
        ("/?sv=1&sig=theirs", "A: b"),
        ("/?x_team=theirs", "A: b"),
        ("/a;jsessionid=theirs/b", "A: b"),
        ("/", "Ocp-Apim-Subscription-Key: theirs"),
        ("/", "X-Auth-Key: theirs"),
        ("/", "Circle-Token: theirs"),
        ("/", "X-Authorization: Bearer theirs"),
        ("/", "X-JFrog-Art-Api: theirs"),
    ],
)
def test_a_key_in_the_url_or_a_header_is_refused_only_there(rig, new_lease, target, header):
    server, _ = rig.serve(API), rig.serve(OTHER)
    lease = new_lease('headers = ["Authorization", "X-Team"]')
    assert rig.fetch(API, 443, f"GET {target}", header) == 403
    assert rig.fetch(API, 443, f"GET {target}", header, lease.bearer) == 403
    assert not server.requests
    assert rig.fetch(OTHER, 443, f"GET {target}", header) == 200


@either_version
def test_names_that_only_look_like_a_keys_pass(rig, new_lease):
    rig.serve(API)
    line = "GET /key/token?pageToken=a&continuation-token=b&key-marker=c&sort_key=d&q=key%3De&key="
    headers = ("Idempotency-Key: a", "X-CSRF-Token: b", "X-Amz-Meta-Key: c", new_lease().bearer)
    assert rig.fetch(API, 443, line, *headers) == 200


@either_version
def test_the_operator_can_say_that_a_name_is_no_key(rig, new_lease):
    rig.serve(API)
    assert rig.fetch(API, 443, "GET /?key=a", new_lease().bearer) == 403
    assert "`not_keys`" in rig.traffic.denials[0].remedy
    lease = new_lease('not_keys = ["key", "X-Project-Key", "Authorization"]')
    assert rig.fetch(API, 443, "GET /?key=a", "X-Project-Key: b", lease.bearer) == 200
    assert rig.fetch(API, 443, "GET /?token=a") == 403
    assert rig.fetch(API, 443, "GET /", "Authorization: Bearer theirs") == 403


@either_version
def test_githubs_link_to_a_private_file_passes(rig):
    rig.serve(raw := "raw.githubusercontent.com")
    rig.allow(
        "@github",
        more='[credentials.app]\nprovider = "github_app"\nenv = "TOKEN"\napp_id = 1\n'
        'installation_id = 1\nprivate_key = { from_env = "KEY" }\nrepositories = ["a"]\n'
        'permissions = { contents = "read" }',
    )
    statuses = [rig.fetch(raw, 443, f"GET /a/b/main/c?{n}=d") for n in ("token", "access_token")]
    assert statuses == [200, 403]


@pytest.mark.parametrize("start", [b"", b"text=" + b"a" * 300_000 + b"&"], ids=["first", "late"])
@pytest.mark.parametrize(("field", "status"), [(b"access%5Ftoken", 403), (b"my_page_token", 200)])
def test_a_key_in_a_form_is_refused_however_it_is_split(rig, new_lease, start, field, status):
    server, lease = rig.serve(API), new_lease()
    connection = rig.open(API)
    connection.send(request(API, "POST /", FORM, lease.bearer, "Transfer-Encoding: chunked"))
    pieces = [start + field[:1], *(bytes([each]) for each in field[1:] + b"=theirs"), b""]
    assert connection.send(b"".join(map(chunk, pieces))).message().status == status
    assert len(server.requests) == (status == 200)
