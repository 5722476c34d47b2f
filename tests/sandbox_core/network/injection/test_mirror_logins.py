"""Whom this host's own logins to its mirrors serve, and that no guest sees one."""

import re

import pytest

from sandbox_core.network.host_settings.pip import read_pip
from tests.sandbox_core.network.fake_provider import basic, sent
from tests.sandbox_core.network.rig import either_version
from tests.sandbox_core.network.sockets import OK, request

MIRROR = "mirror.example.com"
TOKEN = "Zq8vT2mX91kLp0Rw"
GRANT = '[upstream]\nmirror_logins = ["@pip"]'


def index(server, connection):
    """Only `public` needs no login. Pages link to a file by the path that they were asked at."""
    while True:
        server.requests.append(asked := connection.message())
        path = asked.line.split()[1]
        is_signed_in = asked.all("authorization") == [basic("ci:hunter2")] or TOKEN in path
        status = 200 if is_signed_in or "public" in path else 401
        link = f"https://{MIRROR}{path}a.whl"
        head = f"HTTP/1.1 {status} X\r\nLink: {link}\r\nContent-Length: {len(link)}\r\n\r\n"
        connection.send((head + link).encode())


@pytest.fixture
def follow(rig):
    """Have the host's pip use an index. Returns the path that a guest's pip is given."""

    def follow(url):
        found = rig.call(read_pip, url, {"HOME": "/nonexistent"})
        rig.set_host(presets={"@pip": tuple(found.sources)})
        assert TOKEN not in str(found.guest_files)
        return re.search(f"{MIRROR}(/.*)", found.guest_files["pip.conf"])[1]

    return follow


@either_version
@pytest.mark.parametrize("ceiling", ["@pip", "*"])
def test_another_tenant_reads_only_what_needs_no_login(rig, follow, ceiling):
    server = rig.serve(MIRROR, 443, index)
    follow(f"https://ci:hunter2@{MIRROR}/simple/")
    rig.change(tenant="acme")
    rig.trusts_proxy.load_verify_locations(
        cadata="".join(rig.call(rig.proxy.guest_setup, "acme").values())
    )
    rig.allow("@pip", offer=[ceiling])
    assert rig.fetch(MIRROR, 443, "GET /simple/public/") == 200
    answer = rig.open(MIRROR).ask("GET /simple/private/")
    assert (answer.status, sent(server)) == (403, [])
    assert b"upstream.mirror_logins" in answer.body
    assert '"@pip"' in rig.traffic.denials[0].remedy
    assert rig.fetch(MIRROR, 443, "GET /simple/private/", "Authorization: Bearer own") == 401
    rig.allow("@pip", more=GRANT.replace("pip", "npm"))
    assert rig.fetch(MIRROR, 443, "GET /simple/private/") == 403
    rig.allow("@pip", more=GRANT)
    assert rig.fetch(MIRROR, 443, "GET /simple/private/") == 200


def test_taking_the_login_away_cuts_a_download_that_used_it(rig, follow):
    server = rig.serve(MIRROR, 443, None)
    follow(f"https://ci:hunter2@{MIRROR}/simple/")
    rig.allow("@pip")
    connection = rig.open(MIRROR).send(request(MIRROR, "GET /simple/private/"))
    server.accept().send(OK[:-1])
    assert connection.head().status == 200
    rig.allow("@pip", more="[upstream]\nmirror_logins = []")
    assert connection.is_cut()


@either_version
@pytest.mark.parametrize("path", [f"/{TOKEN}/team/simple/", f"/simple/{TOKEN}/"])
def test_a_token_in_the_path_stays_on_the_host_and_serves_only_those_granted(rig, follow, path):
    server, shown = rig.serve(MIRROR, 443, index), follow(f"https://{MIRROR}{path}")
    rig.allow("@pip")
    page = rig.open(MIRROR).ask(f"GET {shown}a/")
    assert (page.status, page.body.decode()) == (200, f"https://{MIRROR}{shown}a/a.whl")
    assert TOKEN not in repr(page)
    assert rig.fetch(MIRROR, 443, f"GET {path}from-a-lock-file/") == 200
    assert server.lines == [f"GET {path}a/", f"GET {path}from-a-lock-file/"]
    rig.allow("@pip", more="[upstream]\nmirror_logins = []")
    assert [rig.fetch(MIRROR, 443, f"GET {each}a/") for each in (shown, path)] == [403, 403]
    assert "upstream.mirror_logins" in rig.rules_cited
    assert len(server.requests) == 2


@either_version
def test_a_repositorys_long_name_is_not_taken_for_a_token(rig, follow):
    rig.serve(MIRROR, 443, index)
    path = "/artifactory/CompanyPackages-py311-k8s-i18n-public-20300101/20300101T000000Z/simple/"
    assert follow(f"https://{MIRROR}{path}") == path
    rig.allow("@pip", more="[upstream]\nmirror_logins = []")
    assert rig.fetch(MIRROR, 443, f"GET {path}a/") == 200
