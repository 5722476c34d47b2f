import base64
import gzip
import json
import os
import socket
import stat
from pathlib import Path

import anyio
import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import FirecellError
from sandbox_core.images import oci as product
from sandbox_core.images.oci import TAG, fetch
from tests.support import oci, processes
from tests.support.certificates import write_certificate

pytestmark = [pytest.mark.anyio, pytest.mark.slow, oci.needs("skopeo")]
needs_registry = oci.needs("docker-registry")

LAYERS = [
    [oci.directory("app"), oci.file("app/a", "one", uid=7), oci.symlink("../../out", "/etc")],
    [oci.whiteout("app/a"), oci.opaque("app"), oci.file("b"), oci.hard_link("c", "b")],
]
SETTINGS = {"env": ["A=1"], "working_dir": "/app"}


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def layout(tmp_path):
    (tmp_path / "private").mkdir(0o700)
    (tmp_path / "private/layout").mkdir(0o700)
    return tmp_path / "private/layout"


@pytest.fixture(scope="module")
def registry():
    with oci.registry() as registry:
        yield registry


def blob(layout, entry):
    return layout / "blobs" / entry["digest"].replace(":", "/")


def manifest_entry(layout):
    [entry] = json.loads((layout / "index.json").read_text())["manifests"]
    return entry


def assert_fetched(layout):
    assert sorted(os.listdir(layout)) == ["blobs", "index.json", "oci-layout"]
    for status in (path.lstat() for path in layout.rglob("*")):
        assert status.st_uid == os.geteuid()
        assert status.st_mode in (stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755)
    entry = manifest_entry(layout)
    assert entry["annotations"]["org.opencontainers.image.ref.name"] == TAG
    manifest = json.loads(blob(layout, entry).read_text())
    config = json.loads(blob(layout, manifest["config"]).read_text())["config"]
    assert (config["Env"], config["WorkingDir"]) == (["A=1"], "/app")
    for fetched, members in zip(manifest["layers"], LAYERS, strict=True):
        assert fetched["mediaType"] == "application/vnd.oci.image.layer.v1.tar+gzip"
        assert gzip.decompress(blob(layout, fetched).read_bytes()) == oci.tar(members)


async def refusal(source, layout, code, **options):
    with pytest.raises(FirecellError) as caught:
        await fetch(str(source), layout, ignore_progress, **options)
    assert caught.value.code == code, caught.value
    assert not os.listdir(layout)
    return caught.value.message


def log_in(path, addresses, password=oci.PASSWORD):
    login = {"auth": base64.b64encode(f"{oci.USER}:{password}".encode()).decode()}
    path.touch(0o600)
    path.write_text(json.dumps({"auths": dict.fromkeys(addresses, login), "credsStore": "none"}))


@pytest.mark.parametrize("kind", ["oci", "docker"])
@pytest.mark.parametrize(("gzipped", "mode"), [(False, 0o600), (True, 0o644)])
async def test_archive(tmp_path, layout, kind, gzipped, mode):
    source = oci.write_archive(tmp_path / "a:1", LAYERS, kind=kind, gzipped=gzipped, **SETTINGS)
    source.chmod(mode)
    said = []

    async def progress(line):
        said.append(line)

    await fetch(str(source), layout, progress)
    assert_fetched(layout)
    assert said[-1] == "Fetching layer 2"


async def test_layout_by_relative_path(tmp_path, layout, monkeypatch):
    oci.write_layout(tmp_path / "App:1", LAYERS, **SETTINGS).chmod(0o700)
    monkeypatch.chdir(tmp_path)
    await fetch("App:1", layout.relative_to(tmp_path), ignore_progress)
    assert_fetched(layout)


async def test_a_link_in_the_source_does_not_reach_a_host_file(tmp_path, layout):
    source = oci.write_layout(tmp_path / "source", LAYERS, **SETTINGS)
    manifest = blob(source, manifest_entry(source))
    manifest.symlink_to(manifest.rename(tmp_path / "outside"))
    assert "no such file" in await refusal(source, layout, "invalid_argument")
    manifest.unlink()
    (tmp_path / "outside").rename(source / "inside")
    manifest.symlink_to("../../inside")
    await fetch(str(source), layout, ignore_progress)
    assert_fetched(layout)


@pytest.mark.parametrize("source", ["./Gone", "~/Gone", "Gone.tar", "a/Gone.tar.gz"])
async def test_missing_path(layout, source):
    assert "no file" in await refusal(source, layout, "not_found")


@pytest.mark.parametrize("source", ["", ".", "--help", "two words", "oci:/A", "A\x1b[2J", "A\0"])
async def test_not_a_source(layout, source):
    assert "\x1b" not in await refusal(source, layout, "invalid_argument")


async def test_not_an_archive(tmp_path, layout):
    (tmp_path / "junk").write_bytes(b"junk" * 1000)
    assert "docker save" in await refusal(tmp_path / "junk", layout, "invalid_argument")


async def test_an_archive_of_closed_directories_leaves_nothing(tmp_path, layout):
    (tmp_path / "a").write_bytes(oci.tar([oci.file("d/f"), oci.directory("d", mode=0)]))
    await refusal(tmp_path / "a", layout, "invalid_argument")


@pytest.mark.parametrize(
    ("platform", "shown"),
    [
        ({"architecture": "arm64"}, "linux/arm64"),
        ({"os": "windows"}, "windows/amd64"),
        ({"os": "\x1b[2J"}, "/amd64"),
    ],
)
async def test_other_platform(tmp_path, layout, platform, shown):
    source = oci.write_archive(tmp_path / "a", LAYERS, **platform)
    message = await refusal(source, layout, "invalid_argument")
    assert f"{shown}. Machines run linux/amd64" in message
    assert "\x1b" not in message


async def test_too_large(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(product, "MAX_FILE_BYTES", 50_000)
    source = oci.write_archive(tmp_path / "a", [[oci.file("f", os.urandom(99_000))]])
    await refusal(source, layout, "limit_reached")


def test_a_link_in_the_output_is_refused(tmp_path, layout):
    fetched = oci.write_layout(tmp_path / "fetched", LAYERS)
    (fetched / "blobs/link").symlink_to(tmp_path)
    with pytest.raises(FirecellError, match="a link"):
        product.adopt(fetched, layout)
    assert not os.listdir(layout)


@pytest.mark.parametrize(
    ("reference", "kept"),
    [
        ("team/app", None),
        ("example.org/app", "https://index.example.org/v1/"),
        ("example.com/team/app", "example.com/team"),
        ("example.com:5000/app", "example.com:5000"),
    ],
)
def test_only_the_login_of_the_registry_is_shown(tmp_path, reference, kept):
    keys = ["https://index.example.org/v1/", "example.com/team", "example.com:5000"]
    log_in(tmp_path / "auth.json", keys)
    shown = json.loads(product.write_logins(reference, tmp_path / "shown").read_text())
    assert (list(shown), list(shown["auths"])) == (["auths"], [kept] if kept else [])


@needs_registry
async def test_plain_http_needs_insecure(registry, layout):
    reference = registry.push("team/app:1", LAYERS, **SETTINGS)
    assert "--insecure" in await refusal(reference, layout, "policy_denied")
    await fetch(reference, layout, ignore_progress, insecure=True)
    assert_fetched(layout)


@needs_registry
async def test_a_digest_overrides_the_tag(registry, tmp_path, layout):
    registry.push("pinned:1", LAYERS, **SETTINGS)
    digest = manifest_entry(oci.write_layout(tmp_path / "same", LAYERS, **SETTINGS))["digest"]
    await fetch(f"{registry.address}/pinned:2@{digest}", layout, ignore_progress, insecure=True)
    assert_fetched(layout)


@needs_registry
async def test_unknown_image(registry, layout):
    await refusal(f"{registry.address}/gone:1", layout, "not_found", insecure=True)


@needs_registry
async def test_tls_and_login(tmp_path, layout, monkeypatch):
    certificate, key, _ = write_certificate(tmp_path)
    with oci.registry(login=True, tls=(certificate, key)) as registry:
        reference = registry.push("app:1", LAYERS, **SETTINGS)
        assert "--insecure" in await refusal(reference, layout, "policy_denied")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "skopeo login" in await refusal(reference, layout, "credential_failed")
        log_in(tmp_path / "auth.json", [registry.address], "wrong")
        await refusal(reference, layout, "credential_failed")
        log_in(tmp_path / "auth.json", [registry.address])
        await fetch(reference, layout, ignore_progress)
    assert_fetched(layout)


@pytest.fixture
def silent_registry():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener, f"127.0.0.1:{listener.getsockname()[1]}/app"


async def test_cancellation_ends_the_jail(layout, silent_registry):
    listener, reference = silent_registry
    before = set(processes.descendants())
    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fetch, reference, layout, ignore_progress)
            await anyio.wait_readable(listener)
            [skopeo] = [each for each in processes.descendants() if each.name() == "skopeo"]
            assert 0 not in skopeo.uids()
            assert "CapEff:\t0000000000000000" in Path(f"/proc/{skopeo.pid}/status").read_text()
            tasks.cancel_scope.cancel()
    assert set(processes.descendants()) <= before
    assert not os.listdir(layout)


async def test_deadline(layout, silent_registry, monkeypatch):
    monkeypatch.setattr(product, "FETCH_TIMEOUT_S", 0.5)
    assert "took over" in await refusal(silent_registry[1], layout, "limit_reached")
