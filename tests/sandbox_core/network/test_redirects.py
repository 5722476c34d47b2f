"""What a redirect from a preset's server opens, and what it does not."""

from dataclasses import replace

import pytest

from policies.network.presets import LOGIN_PLACEHOLDER, Source
from sandbox_core.network import redirects
from tests.sandbox_core.network.rig import NO_NAME, OTHER

HUB, CDN = "hub.example.com", "cdn.example.com"
SOURCE = Source(HUB, 443, True, "/v2/", True, authorization="Basic x", redirects_join="@maven")


def sending_to(host):
    def handler(server, connection):
        while connection.message():
            head = f"HTTP/1.1 302 X\r\nLocation: https://{host}/v2/a\r\nContent-Length: 0\r\n\r\n"
            connection.send(head.encode())

    return handler


@pytest.fixture
def answer(rig):
    """Has the preset's server answer one request with that status and header."""
    heads = []

    def handler(server, connection):
        while connection.message():
            connection.send(f"HTTP/1.1 {heads.pop()}\r\nContent-Length: 0\r\n\r\n".encode())

    def answer(header, status=307, line="GET /v2/a"):
        heads.append(f"{status} X\r\n{header}")
        assert rig.fetch(HUB, 443, line) == status

    rig.serve(HUB, handler=handler)
    rig.set_host(presets={"@maven": (SOURCE,)})
    rig.allow("@maven")
    return answer


def test_it_opens_one_path_for_reading_with_no_login(rig, answer):
    server = rig.serve(CDN)
    assert rig.fetch(CDN) == NO_NAME
    answer(f"Location: https://{CDN}/bucket/a%2Bb?signed=1")
    lines = ("GET /bucket/a+b?signed=1", "PUT /bucket/a+b", "GET /bucket/a+b/c", "GET /theirs")
    assert [rig.fetch(CDN, 443, line) for line in lines] == [200, 403, 403, 403]
    assert [each.all("authorization") for each in server.requests] == [[]]
    rig.allow("@pip", offer=["@pip", "@maven"])
    assert rig.fetch(CDN, 443, lines[0]) == NO_NAME


def test_an_open_connection_gets_later_paths_and_loses_the_oldest(rig, answer, monkeypatch):
    monkeypatch.setattr(redirects, "MAX_PATHS_PER_SERVER", 2)
    rig.serve(CDN)
    answer(f"Location: https://{CDN}/1")
    connection = rig.open(CDN)
    assert connection.ask("GET /1").status == 200
    answer(f"Location: //{CDN}/2")
    answer(f"Location: https://{CDN}/3")
    assert [connection.ask(f"GET /{number}").status for number in (3, 2, 1)] == [200, 200, 403]


def test_a_registry_opens_its_token_service(rig, answer):
    rig.set_host(presets={"@maven": (replace(SOURCE, authorization=None),)})
    rig.serve(OTHER)
    answer(f'WWW-Authenticate: Bearer realm="https://{OTHER}/token",service="a"', 401, "GET /v2/")
    lines = ("GET /token?scope=repository:a:pull", "POST /token", "GET /account")
    assert [rig.fetch(OTHER, 443, line) for line in lines] == [200, 403, 403]


@pytest.mark.parametrize(
    ("location", "status", "line"),
    [
        (f"https://{CDN}/a", 200, "GET /v2/a"),
        (f"http://{CDN}/a", 302, "GET /v2/a"),
        (f"https://{CDN}/a", 302, "GET /v2/login?next=//CDN%2Eexample.com/a"),
        (f"https://[{CDN}/a", 302, "GET /v2/a"),
    ],
    ids=["no redirect", "leaves TLS", "the guest chose it", "malformed"],
)
def test_some_locations_open_nothing(rig, answer, location, status, line):
    answer(f"Location: {location}", status, line)
    assert rig.lookup(CDN) is None


def test_a_preset_that_follows_no_redirect_opens_nothing(rig, answer):
    rig.set_host(presets={"@maven": (replace(SOURCE, redirects_join=None),)})
    answer(f"Location: https://{CDN}/a")
    assert rig.lookup(CDN) is None


def test_a_redirect_does_not_lead_to_this_host(rig, answer):
    server = rig.serve(CDN, at="127.0.0.1")
    answer(f"Location: https://{CDN}/a")
    assert rig.fetch(CDN, 443, "GET /a") == 403
    assert not server.requests


@pytest.mark.parametrize(("hub_at", "status"), [("10.0.0.1", 200), ("11.0.0.9", 403)])
def test_only_a_private_server_leads_to_a_private_address(rig, hub_at, status):
    rig.serve(HUB, handler=sending_to(CDN), at=hub_at)
    server = rig.serve(CDN, at="10.0.0.2")
    rig.set_host(presets={"@maven": (SOURCE,)})
    rig.allow("@maven")
    assert [rig.fetch(host, 443, "GET /v2/a") for host in (HUB, CDN)] == [302, status]
    assert bool(server.requests) == (status == 200)


@pytest.mark.parametrize(("cdn_at", "status"), [("10.0.0.2", 200), ("11.0.0.9", 403)])
def test_a_public_server_on_the_way_leads_to_no_private_address(rig, cdn_at, status):
    rig.serve(HUB, handler=sending_to(CDN), at="10.0.0.1")
    rig.serve(CDN, handler=sending_to(OTHER), at=cdn_at)
    rig.serve(OTHER, at="10.0.0.3")
    rig.set_host(presets={"@maven": (SOURCE,)})
    rig.allow("@maven")
    assert [rig.fetch(host, 443, "GET /v2/a") for host in (HUB, CDN, OTHER)] == [302, 302, status]


def test_tls_that_was_passed_through_still_is(rig, answer):
    rig.serve(CDN)
    rig.allow("*")
    answer(f"Location: https://{CDN}/a")
    assert rig.fetch(CDN, 443, "GET /a", trust=rig.trusts_public) == 200


def test_the_placeholder_that_cargo_sends_gives_way_to_the_login(rig):
    server = rig.serve(HUB)
    rig.set_host(presets={"@cargo": (SOURCE,)})
    for logins in ('["@cargo"]', "[]"):
        rig.allow("@cargo", more=f"[upstream]\nmirror_logins = {logins}")
        assert rig.fetch(HUB, 443, "GET /v2/a", f"Authorization: {LOGIN_PLACEHOLDER}") == 200
    assert [each.all("authorization") for each in server.requests] == [["Basic x"], []]
