"""Every download here comes from a server that the test runs on loopback."""

import gzip
import hashlib
import tarfile
from dataclasses import replace

import anyio
import pytest
from anyio import to_thread

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.engines.vmm import firecracker_release
from sandbox_core.engines.vmm.firecracker_release import (
    PINNED,
    Binaries,
    Release,
    fetch_release,
    find_release,
)
from sandbox_core.errors import FirecellError
from sandbox_core.images.cache import Cache
from tests.support.downloads import (
    WAIT_S,
    answer,
    flood,
    forget_network_settings,
    loopback_tls,
    pack,
    serve,
    stall,
)

pytestmark = pytest.mark.anyio

FIRECRACKER = "release-v9.9.9-x86_64/firecracker-v9.9.9-x86_64"
JAILER = "release-v9.9.9-x86_64/jailer-v9.9.9-x86_64"
FILES = {FIRECRACKER: b"the vmm", JAILER: b"the jailer", "../stray": b"unwanted"}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


ARCHIVE = pack(FILES)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    forget_network_settings(monkeypatch)


@pytest.fixture
def server():
    with serve({"/release": answer(ARCHIVE)}) as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def release_at(server, path="/release", archive=ARCHIVE):
    return Release("9.9.9", server.url + path, sha256(archive), sha256(b"the vmm"))


async def assert_fetched(cache, release):
    binaries = await fetch_release(cache, ignore_progress, release)
    assert binaries.firecracker.read_bytes() == b"the vmm"
    assert binaries.jailer.read_bytes() == b"the jailer"


def assert_nothing_left(cache, release):
    assert find_release(cache, release) is None
    assert [path for path in cache.path.iterdir() if path.suffix != ".lock"] == []


async def refusal(cache, release):
    with pytest.raises(FirecellError) as caught:
        await fetch_release(cache, ignore_progress, release)
    assert caught.value.code == "not_ready"
    assert "`firecracker_directory` in config.toml" in caught.value.message
    assert_nothing_left(cache, release)
    return caught.value.message


def test_the_pinned_release_is_upstreams():
    assert PINNED.url == (
        "https://github.com/firecracker-microvm/firecracker/releases/download/v1.18.0/"
        "firecracker-v1.18.0-x86_64.tgz"
    )


async def test_only_the_two_programs_are_kept_and_they_are_fetched_once(server, cache):
    release, said = release_at(server), []

    async def progress(message):
        said.append(message)

    assert find_release(cache, release) is None
    binaries = await fetch_release(cache, progress, release)
    entry = binaries.firecracker.parent
    assert binaries == Binaries.in_directory(entry) == find_release(cache, release)
    assert {path.name: path.stat().st_mode & 0o7777 for path in entry.iterdir()} == {
        "firecracker": 0o555,
        "jailer": 0o555,
    }
    assert list(cache.path.parent.rglob("stray")) == []
    assert said == ["Downloading Firecracker 9.9.9"]

    await assert_fetched(cache, release)
    assert server.requests == ["/release"]
    assert find_release(cache, replace(release, archive_sha256="0" * 64)) is None


async def test_redirects_are_followed_without_reading_their_bodies(server, cache):
    with serve({"/release": answer(ARCHIVE)}) as other:
        location = {"Location": other.url + "/release"}
        server.answers["/moved"] = answer(status=302, headers=location, then=stall)
        with anyio.fail_after(WAIT_S / 2):
            await assert_fetched(cache, release_at(server, "/moved"))
        assert other.requests == ["/release"]


@pytest.mark.parametrize(
    ("bad_answer", "reason"),
    [
        (answer(ARCHIVE, status=404), "answered HTTP 404"),
        (answer(b"altered"), f"has SHA-256 {sha256(b'altered')}, not the pinned {sha256(ARCHIVE)}"),
        (answer(ARCHIVE[:50], headers={"Content-Length": len(ARCHIVE)}), "the download failed"),
        (answer(ARCHIVE[:50]), "not the pinned"),
        (answer(then=flood), "larger than 33554432 bytes"),
        (answer(gzip.compress(ARCHIVE), headers={"Content-Encoding": "gzip"}), "not the pinned"),
        (answer(status=302, headers={"Location": "/bad"}), "redirected more than 5 times"),
        (answer(status=302), "answered HTTP 302"),
        (lambda handler: None, "the download failed"),
    ],
    ids=["404", "wrong hash", "cut", "cut unseen", "endless", "encoded", "loop", "lost", "hang-up"],
)
async def test_a_bad_download_is_refused(server, cache, bad_answer, reason):
    server.answers["/bad"] = bad_answer
    assert reason in await refusal(cache, release_at(server, "/bad"))
    await assert_fetched(cache, release_at(server))


async def test_the_size_limit_is_exact(server, cache, monkeypatch):
    monkeypatch.setattr(firecracker_release, "MAX_ARCHIVE_BYTES", len(ARCHIVE) - 1)
    assert "larger than" in await refusal(cache, release_at(server))
    monkeypatch.setattr(firecracker_release, "MAX_ARCHIVE_BYTES", len(ARCHIVE))
    await assert_fetched(cache, release_at(server))


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("sandbox_core.system.downloads.SILENCE_TIMEOUT_S", "silent for 0.2 s"),
        (f"{firecracker_release.__name__}.DOWNLOAD_TIMEOUT_S", "took over 0.2 s"),
    ],
)
async def test_a_stalled_download_is_given_up(server, cache, monkeypatch, limit, reason):
    server.answers["/slow"] = answer(ARCHIVE[:50], then=stall)
    with monkeypatch.context() as patch:
        patch.setattr(limit, 0.2)
        assert reason in await refusal(cache, release_at(server, "/slow"))
    await assert_fetched(cache, release_at(server))


async def test_a_cancelled_download_leaves_nothing(server, cache):
    server.answers["/slow"] = answer(ARCHIVE[:50], then=stall)
    release = release_at(server, "/slow")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(fetch_release, cache, ignore_progress, release)
        assert await to_thread.run_sync(server.stalled.wait, WAIT_S)
        tasks.cancel_scope.cancel()
    assert_nothing_left(cache, release)
    await assert_fetched(cache, release_at(server))


@pytest.mark.parametrize(
    ("archive", "reason"),
    [
        (pack({FIRECRACKER: b"the vmm"}), f"no regular file {JAILER}"),
        (pack({JAILER: b"the jailer"}), f"no regular file {FIRECRACKER}"),
        (pack({**FILES, JAILER: (tarfile.LNKTYPE, FIRECRACKER)}), f"no regular file {JAILER}"),
        (
            pack({**FILES, JAILER: (tarfile.SYMTYPE, "firecracker-v9.9.9-x86_64")}),
            f"no regular file {JAILER}",
        ),
        (pack({**FILES, FIRECRACKER: b"other"}), f"its firecracker has SHA-256 {sha256(b'other')}"),
        (b"not an archive", "the archive cannot be read"),
    ],
    ids=["no jailer", "no firecracker", "hard link", "symlink", "wrong binary", "not a tarball"],
)
async def test_a_bad_archive_is_refused_though_its_hash_matches(server, cache, archive, reason):
    server.answers["/bad"] = answer(archive)
    assert reason in await refusal(cache, release_at(server, "/bad", archive))
    await assert_fetched(cache, release_at(server))


async def test_the_hosts_proxy_is_used(server, cache, monkeypatch):
    release = release_at(server)
    with serve({release.url: answer(ARCHIVE)}) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        await assert_fetched(cache, release)
    assert (proxy.requests, server.requests) == ([release.url], [])


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "SSL_CERT_FILE"])
async def test_an_unusable_variable_is_blamed_and_not_quoted(server, cache, monkeypatch, variable):
    monkeypatch.setenv(variable, f"gopher://me:hunter2@127.0.0.1:{server.server_port}")
    message = await refusal(cache, release_at(server))
    assert "proxy or CA variables" in message
    assert "hunter2" not in message
    monkeypatch.delenv(variable)
    await assert_fetched(cache, release_at(server))


async def test_a_private_ca_is_trusted_only_when_the_host_names_it(cache, tmp_path, monkeypatch):
    certificate = tmp_path / "certificate.pem"
    tls = loopback_tls(certificate)
    with serve({"/release": answer(ARCHIVE)}, tls) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in await refusal(cache, release_at(server))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        await assert_fetched(cache, release_at(server))
