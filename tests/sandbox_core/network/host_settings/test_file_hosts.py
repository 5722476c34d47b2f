"""Every server here is the test's own. Other origins are played by a stand-in upstream proxy."""

import json
import ssl
import threading
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from policies.network.presets import HOST_LOOPBACK
from sandbox_core.network.host_settings import HostSettings, file_hosts, with_file_hosts
from sandbox_core.network.uplink import Uplink

pytestmark = pytest.mark.anyio

ORIGIN = "http://index.test"
PAGE = f"{ORIGIN}/repo/simple/pip/"
INDEX = ("index.test", "/repo/", True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen[self.path] = self.headers
        answer = self.server.pages.get(self.path, 404)
        if isinstance(answer, threading.Event):
            answer.wait(10)
            return
        self.send_response({int: answer, str: 200, tuple: 302}[type(answer)])
        if isinstance(answer, tuple):
            self.send_header("Location", answer[0])
        self.end_headers()
        if isinstance(answer, str) and self.command == "GET":
            with suppress(OSError):
                self.wfile.write(answer.encode())

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


def redirect(address):
    return (address,)


def links(*addresses):
    return "".join(f'<a href="{address}">file</a>\n' for address in addresses)


def places(settings, preset="@pip"):
    return {(s.host, s.path_prefix, bool(s.authorization)) for s in settings.presets[preset]}


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(context=None):
            server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
            server.pages, server.seen = {}, {}
            if context:
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.005,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def web(serve):
    return serve()


@pytest.fixture
async def settings(host, web, monkeypatch):
    # Loading the system's roots would take most of each test's time.
    monkeypatch.setattr(HostSettings, "trust", lambda _: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return await host.read(
        pip_index="http://me:hunter@index.test/repo/simple",
        upstream_proxy=f"http://proxy:hunter@127.0.0.1:{web.server_port}",
    )


async def test_links_and_redirects_add_their_origins_without_the_token(web, settings):
    web.pages = {
        PAGE: redirect("http://pages.test/pip/"),
        "http://pages.test/pip/": links(
            "http://about.test/", "//files.test/a.tar.gz", f"{ORIGIN}/blobs/1/b.whl#sha256=0"
        ),
        f"{ORIGIN}/blobs/1/b.whl": redirect("http://store.test/b?signed=hunter"),
        "http://store.test/b?signed=hunter": 403,
    }
    found = await with_file_hosts(settings)
    assert places(found) == {
        INDEX,
        ("index.test", "/blobs/", True),
        *((name, "/", False) for name in ("pages.test", "files.test", "store.test")),
    }
    assert set(web.seen) == set(web.pages)
    for address, headers in web.seen.items():
        assert ("Authorization" in headers) == address.startswith(ORIGIN)
        assert "Proxy-Authorization" in headers
    assert "@pip" not in found.problems
    assert "hunter" not in repr(found)
    assert await with_file_hosts(found) == found


@pytest.mark.parametrize(
    "pages",
    [
        {"pip/": json.dumps({"files": [{"url": "http://files.test/a.whl"}]})},
        {"pip/": '<base href="http://files.test/">' + links("a.whl")},
        {"pip/": '{"files": 1}', "setuptools/": links("http://files.test/a.whl")},
        {"": links("../", "own/") + "x" * 200_000, "own/": links("http://files.test/a.whl")},
        {"": '{"projects": [{"name": "own"}, {"na', "own/": links("http://files.test/a.whl")},
    ],
)
async def test_some_project_is_found_in_either_form(web, settings, pages):
    web.pages = {f"{ORIGIN}/repo/simple/{name}": page for name, page in pages.items()}
    assert places(await with_file_hosts(settings)) == {INDEX, ("files.test", "/", False)}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (401, "status 401"),
        (redirect(PAGE), "redirects over"),
        (redirect("/login?next=hunter"), "no project"),
        (redirect("file:///hunter"), "may not reach"),
        (redirect("http://[hunter"), "failed"),
        ("<![hunter <a href='http://[/a.whl'>", "no project"),
    ],
)
async def test_a_failure_keeps_what_is_known_and_success_clears_it(web, settings, answer, cause):
    web.pages = {PAGE: answer}
    failed = await with_file_hosts(settings)
    assert failed.presets == settings.presets
    assert cause in failed.problems["@pip"]
    assert "hunter" not in repr(failed)
    assert await with_file_hosts(failed) == failed

    web.pages = {PAGE: links("http://files.test/a.whl")}
    found = await with_file_hosts(failed)
    assert found.problems == settings.problems
    web.pages = {PAGE: answer}
    assert (await with_file_hosts(found)).presets == found.presets != settings.presets


async def test_a_silent_index_is_given_up_on(web, settings, monkeypatch):
    monkeypatch.setattr(file_hosts, "LOOKUP_S", 0.1)
    web.pages = {PAGE: threading.Event()}
    found = await with_file_hosts(settings)
    web.pages[PAGE].set()
    assert "took over" in found.problems["@pip"]


async def test_the_number_of_places_is_capped(web, settings):
    web.pages = {PAGE: links(*(f"http://files{n}.test/a.whl" for n in range(50)))}
    found = await with_file_hosts(settings)
    assert len(found.presets["@pip"]) == file_hosts.MAX_SOURCES_PER_INDEX
    assert "places" in found.problems["@pip"]


@pytest.mark.parametrize("way", ["link", "page", "file"])
async def test_another_port_of_the_loopback_is_neither_added_nor_asked(web, serve, settings, way):
    other = serve()
    target = f"http://127.0.0.1:{other.server_port}/a.whl"
    web.pages = {
        PAGE: {"link": links(target), "page": redirect(target), "file": links("a.whl")}[way],
        f"{PAGE}a.whl": redirect(target),
    }
    found = await with_file_hosts(settings)
    assert places(found) == {INDEX}
    assert "may not reach" in found.problems["@pip"]
    assert not other.seen
    assert target not in web.seen


def private_server_context(host):
    """Its certificate is from an intermediate, saved as ca.pem, whose root nobody has."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def issue(subject, issuer, public_key, extension):
        names = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (issuer, subject))
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(*names, public_key, 1, now - day, now + day)
        certificate = builder.add_extension(extension, False).sign(ca_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    host.write("ca.pem", issue("ca", "root", ca_key.public_key(), x509.BasicConstraints(True, 0)))
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    chain = issue("mirror", "ca", key.public_key(), address)
    context.load_cert_chain(host.write("server.pem", private.decode() + chain))
    return context


async def test_a_private_ca_is_trusted_once_the_host_names_it(host, serve):
    mirror = serve(private_server_context(host))
    mirror.pages = {"/repo/simple/pip/": links("/files/a.whl")}
    index = f"https://me:hunter@127.0.0.1:{mirror.server_port}/repo/simple/"
    host.set(SSL_CERT_FILE=host.path / "missing", CURL_CA_BUNDLE=host.write("junk.pem", "junk"))
    refused = await with_file_hosts(await host.read(pip_index=index))
    assert "not trusted" in refused.problems["@pip"]
    assert not mirror.seen

    host.set(NODE_EXTRA_CA_CERTS=host.path / "ca.pem")
    found = await with_file_hosts(await host.read(pip_index=index))
    assert places(found) == {(HOST_LOOPBACK, "/repo/", True), (HOST_LOOPBACK, "/files/", True)}


def test_each_context_is_new_and_verifies():
    settings = HostSettings()
    context = settings.trust()
    assert context is not settings.trust()
    assert context.check_hostname
    assert context.verify_mode == ssl.CERT_REQUIRED
    assert context.minimum_version == ssl.TLSVersion.TLSv1_2


@pytest.mark.parametrize("is_allowed", [False, True])
async def test_a_linked_name_is_asked_only_at_an_address_that_was_checked(
    host, web, monkeypatch, is_allowed
):
    uplink = Uplink(lambda _: [ip_address("127.0.0.1")])
    if is_allowed:
        monkeypatch.setattr(Uplink, "obstacle", lambda *_: None)
    files = f"files.test:{web.server_port}"
    web.pages = {"/simple/pip/": links(f"http://{files}/a.whl")}
    index = f"http://127.0.0.1:{web.server_port}/simple"
    found = await with_file_hosts(await host.read(pip_index=index), uplink)
    assert ("@pip" not in found.problems) == is_allowed
    assert web.seen.get("/a.whl", {}).get("Host") == (files if is_allowed else None)


@pytest.mark.parametrize(
    ("downloads", "place"),
    [
        ("http://files.test/crates", ("files.test", "/crates/", False)),
        ("http://files.test/crates/x-{crate}/{version}", ("files.test", "/crates/", False)),
        (f"{ORIGIN}/api/crates", ("index.test", "/api/crates/", True)),
        ("http://localhost/crates", None),
        (None, None),
    ],
)
async def test_cargos_index_names_the_place_of_its_files(host, serve, downloads, place):
    proxy = serve()
    proxy.pages[f"{ORIGIN}/repo/config.json"] = json.dumps({"dl": downloads})
    host.set(http_proxy=f"127.0.0.1:{proxy.server_port}")
    settings = await host.read(
        cargo_index="sparse+http://me:hunter@index.test/repo/", pip_index=f"{ORIGIN}/simple"
    )
    settings = await with_file_hosts(settings)
    assert places(settings, "@cargo") == {INDEX, place} - {None}
    assert ("@cargo" in settings.problems) == (place is None)
