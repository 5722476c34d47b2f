"""Releases come from a server on loopback, and modules from a directory that stands in for Go's
proxy. Go and the C compiler are the host's. What they get is a small program that answers as runsc
does, and runs no guest.
"""

import base64
import hashlib
import os
import shutil
import tarfile
import zipfile
from dataclasses import replace

import anyio
import pytest
from anyio import to_thread

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.config import Config
from sandbox_core.engines.gvisor import runsc, runsc_module, runsc_release
from sandbox_core.errors import FirecellError
from sandbox_core.images.cache import Cache
from sandbox_core.system import programs
from tests.support.downloads import (
    WAIT_S,
    answer,
    forget_network_settings,
    loopback_tls,
    pack,
    serve,
    stall,
)

pytestmark = pytest.mark.anyio

RELEASE = "release-20990101.0"
FLAGS = (
    "in-sandbox-cgroup",
    "tar-timestamp-resolution",
    "allow-connected-on-save",
    "fs-checkpoint-paths",
)
SENTRY, PREWARMER = "gvisor-bin/gvisor_sentry", "gvisor-bin/gvisor-sentry-prewarmer"
ARCHIVE_PATH, SUM_PATH = "/gvisor.tar.bz2", "/gvisor.tar.bz2.sha512"

MODULE, VERSION = "example.com/gvisor", "v0.1.0"
C_SIDECAR = "void _start(void) { __builtin_trap(); }"
SOURCES = {
    "go.mod": f"module {MODULE}\ngo 1.21\n",
    "runsc/version/version.go": """package version
        var version = "VERSION_MISSING"
        func Version() string { return version }""",
    "runsc/main.go": f"""package main
        import "{MODULE}/runsc/version"
        func main() {{
            println("runsc version", version.Version())
            {"; ".join(f'println("  -{flag}")' for flag in FLAGS)}
        }}""",
    "runsc/cmd/sentry/main.go": "package main\nfunc main() {}",
    "runsc/prewarmer/prewarmer.c": C_SIDECAR,
    "runsc/fdparking/fdparking.c": C_SIDECAR,
    "runsc/procumounter/procumounter.c": C_SIDECAR,
}


def gvisor_files(version=RELEASE, without=None):
    *listed, checkpoint = [f"  -{flag}{'-not' * (flag == without)} value" for flag in FLAGS]
    # As in the real one, the flags are many, and go to standard error.
    listed = "\n".join([*listed, *[f"  -other\n    see -{without}"] * 100])
    script = f"""#!/bin/sh
        case "$*" in
            --version) echo 'runsc version {version}'; echo 'spec: 1.2.1';;
            flags) echo '{listed}' >&2;;
            'help checkpoint') echo '{checkpoint}';;
            *) exit 128;;
        esac"""
    return {"runsc": script.encode(), SENTRY: b"the sentry", PREWARMER: b"the prewarmer"}


def install(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755)
        path.parent.chmod(0o755)
    return directory


def publish(server, files):
    archive = files if isinstance(files, bytes) else pack(files, "bz2")
    sums = f"{hashlib.sha512(archive).hexdigest()}  gvisor.tar.bz2\n".encode()
    server.answers.update({ARCHIVE_PATH: answer(archive), SUM_PATH: answer(sums)})


@pytest.fixture(autouse=True)
def bin_directory(tmp_path, monkeypatch):
    """All of the search path, so that the host's own runsc and compilers are not found."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setattr(programs, "SYSTEM_PATH", str(directory))
    monkeypatch.setattr(runsc_module, "_USUAL_GO", str(directory / "go"))
    return directory


@pytest.fixture(autouse=True)
def server(monkeypatch):
    forget_network_settings(monkeypatch)
    with serve({}) as server:
        monkeypatch.setattr(runsc_release, "URL", server.url + ARCHIVE_PATH)
        yield server


@pytest.fixture(autouse=True)
def daemons_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture(scope="module")
def compilers():
    found = {name: shutil.which(name) for name in ("go", "gcc", "as", "ld")}
    if not all(found.values()):
        pytest.skip("needs Go and gcc")
    return found


@pytest.fixture
def offer_module(compilers, bin_directory, tmp_path, tmp_path_factory, monkeypatch):
    """Puts the compilers on the path, and gives a function that serves and pins a module."""
    for name, path in compilers.items():
        (bin_directory / name).symlink_to(path)
    for name in [name for name in os.environ if name.startswith("GO")]:
        monkeypatch.delenv(name)
    settings = {
        "HOME": tmp_path,
        "GOENV": "off",
        "GOPROXY": (tmp_path / "proxy").as_uri(),
        "GOSUMDB": "off",
        "GOFLAGS": "-modcacherw",
        "GOCACHE": tmp_path_factory.getbasetemp() / "go-build",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))

    def offer(sources=SOURCES):
        directory = tmp_path / "proxy" / MODULE / "@v"
        directory.mkdir(parents=True)
        (directory / "list").write_text(VERSION)
        (directory / f"{VERSION}.info").write_text(f'{{"Version": "{VERSION}"}}')
        (directory / f"{VERSION}.mod").write_text(sources["go.mod"])
        listing = ""
        with zipfile.ZipFile(directory / f"{VERSION}.zip", "w") as archive:
            for name, text in sorted(sources.items()):
                member = f"{MODULE}@{VERSION}/{name}"
                archive.writestr(member, text)
                listing += f"{hashlib.sha256(text.encode()).hexdigest()}  {member}\n"
        h1 = base64.b64encode(hashlib.sha256(listing.encode()).digest()).decode()
        monkeypatch.setattr(
            runsc_module, "PINNED", runsc_module.Module(MODULE, VERSION, f"h1:{h1}")
        )

    return offer


async def find(cache, directory=None):
    return await runsc.find(cache, Config(gvisor_directory=directory))


async def obtain(cache, directory=None):
    return await runsc.obtain(cache, Config(gvisor_directory=directory), ignore_progress)


async def refusal(attempt):
    with pytest.raises(FirecellError) as caught:
        await attempt
    assert caught.value.code == "not_ready"
    assert "`gvisor_directory`" in caught.value.message
    assert "`firecell setup`" in caught.value.message
    return caught.value.message


def entries(cache):
    return [path for path in cache.path.iterdir() if path.suffix != ".lock"]


def modes(found):
    entry = found.program.parent
    return {
        str(path.relative_to(entry)): path.lstat().st_mode & 0o7777 for path in entry.rglob("*")
    }


async def test_finding_fetches_and_writes_nothing(cache, server):
    publish(server, gvisor_files())
    assert "gVisor is not installed" in await refusal(find(cache))
    assert server.requests == []
    assert not cache.path.exists()


async def test_an_installed_runsc_is_used_where_it_really_is(
    cache, server, bin_directory, tmp_path
):
    real = install(tmp_path / "opt", gvisor_files())
    (bin_directory / "runsc").symlink_to(real / "runsc")
    expected = runsc.Runsc(real / "runsc", real / "gvisor-bin", RELEASE, "installed")
    assert await find(cache) == await obtain(cache) == expected
    assert server.requests == []


@pytest.mark.parametrize("flag", FLAGS)
async def test_an_old_runsc_is_named_and_passed_over(cache, server, bin_directory, flag):
    install(bin_directory, gvisor_files("0.0~20240729.0", without=flag))
    reason = f"cannot be used: it is too old (0.0~20240729.0), and lacks --{flag}."
    assert f"{bin_directory}/runsc {reason}" in await refusal(find(cache))
    publish(server, gvisor_files())
    assert (await obtain(cache)).origin == (await find(cache)).origin == "release"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (SENTRY, None, f"no regular file {SENTRY}"),
        (PREWARMER, None, f"no regular file {PREWARMER}"),
        ("runsc", None, "No such file"),
        ("runsc", b"#!/bin/sh\necho hello", "it is not gVisor's runsc"),
        ("runsc", b"#!/bin/sh\nexit 3", "failed (3)"),
        ("runsc", b"no program", "Exec format error"),
    ],
)
async def test_a_broken_gvisor_directory_is_not_replaced_by_another_runsc(
    cache, server, bin_directory, tmp_path, name, content, reason
):
    install(bin_directory, gvisor_files())
    files = {k: v for k, v in {**gvisor_files(), name: content}.items() if v is not None}
    directory = install(tmp_path / "chosen", files)
    assert reason in await refusal(obtain(cache, directory))
    assert server.requests == []
    install(directory, gvisor_files())
    assert (await obtain(cache, directory)).program == directory / "runsc"


async def test_what_would_not_run_in_a_jail_is_refused(cache, bin_directory, monkeypatch):
    sentry = install(bin_directory, gvisor_files()) / SENTRY
    sentry.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert f"not every user may read and execute {sentry}" in await refusal(find(cache))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert (await find(cache)).origin == "installed"
    shutil.copy("/bin/true", sentry)
    assert "linked dynamically" in await refusal(find(cache))
    sentry.unlink()
    sentry.symlink_to(bin_directory / "runsc")
    assert f"no regular file {SENTRY}" in await refusal(find(cache))


@pytest.mark.parametrize("label", ["VERSION_MISSING", f"{RELEASE}-12-gabcdef-dirty"])
async def test_builds_that_share_a_label_get_versions_of_their_own(cache, tmp_path, label):
    files = gvisor_files(label)
    builds = files, files, {**files, SENTRY: b"other"}, {**files, "runsc": files["runsc"] + b"\n"}
    versions = [
        (await find(cache, install(tmp_path / str(index), build))).version
        for index, build in enumerate(builds)
    ]
    assert versions[0] == versions[1]
    assert len(set(versions)) == 3
    assert "VERSION_MISSING" not in versions[0]


@pytest.mark.parametrize("prefix", ["", "./"])
async def test_the_release_is_fetched_once_and_any_user_can_run_it(cache, server, prefix):
    files = {**gvisor_files(), "containerd-shim-runsc-v1": b"unwanted"}
    publish(server, {prefix + name: content for name, content in files.items()})
    found = await obtain(cache)
    assert (found.version, found.origin) == (RELEASE, "release")
    assert (found.sidecars / "gvisor_sentry").read_bytes() == b"the sentry"
    assert modes(found) == {"runsc": 0o555, "gvisor-bin": 0o755, SENTRY: 0o555, PREWARMER: 0o555}
    assert await find(cache) == await obtain(cache) == found
    assert server.requests == [SUM_PATH, ARCHIVE_PATH]


async def test_a_damaged_entry_is_named(cache, server):
    publish(server, gvisor_files())
    found = await obtain(cache)
    (found.sidecars / "gvisor_sentry").unlink()
    assert f"Delete {found.program.parent}." in await refusal(obtain(cache))
    shutil.rmtree(found.program.parent)
    assert await obtain(cache) == found


@pytest.mark.parametrize(
    ("path", "bad_answer", "reason"),
    [
        (SUM_PATH, answer(b"0" * 128), "does not have the published SHA-512"),
        (SUM_PATH, answer(b""), "is not one"),
        (SUM_PATH, answer(b"<html>Sign in</html>"), "is not one"),
        (SUM_PATH, answer(status=404), "answered HTTP 404"),
        (ARCHIVE_PATH, answer(pack(gvisor_files("other"), "bz2")), "published SHA-512"),
    ],
    ids=["wrong sum", "empty sum", "a web page", "no sum", "other archive"],
)
async def test_a_release_that_is_not_verified_is_refused(cache, server, path, bad_answer, reason):
    publish(server, gvisor_files())
    server.answers[path] = bad_answer
    message = await refusal(obtain(cache))
    assert reason in message
    assert "Go is not installed" in message
    assert entries(cache) == []
    publish(server, gvisor_files())
    assert (await obtain(cache)).origin == "release"


async def test_a_redirect_may_not_leave_tls(cache, server, tmp_path, monkeypatch):
    publish(server, gvisor_files())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
    answers = {**server.answers, "/moved": server.answers[SUM_PATH]}
    with serve(answers, loopback_tls(tmp_path / "certificate.pem")) as secure:
        monkeypatch.setattr(runsc_release, "URL", secure.url + ARCHIVE_PATH)
        answers[SUM_PATH] = answer(status=302, headers={"Location": server.url + SUM_PATH})
        assert "without TLS" in await refusal(obtain(cache))
        answers[SUM_PATH] = answer(status=302, headers={"Location": "/moved"})
        assert (await obtain(cache)).origin == "release"
    assert server.requests == []


async def test_an_archive_writes_nothing_outside_its_entry(cache, server, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    hostile = {
        "gvisor-bin": (tarfile.SYMTYPE, str(outside)),
        "gvisor-bin/link": (tarfile.SYMTYPE, str(outside)),
        "gvisor-bin/link/stray": b"x",
        "gvisor-bin/../../stray": b"x",
        "gvisor-bin/..": b"x",
        "gvisor-bin/pipe": (tarfile.FIFOTYPE, ""),
        "../stray": b"x",
        str(outside / "stray"): b"x",
    }
    publish(server, {**hostile, **gvisor_files(), "gvisor-bin/hard": (tarfile.LNKTYPE, "runsc")})
    assert set(modes(await obtain(cache))) == {"runsc", "gvisor-bin", SENTRY, PREWARMER}
    assert list(outside.iterdir()) == list(tmp_path.rglob("*stray")) == []


@pytest.mark.parametrize(
    ("archive", "reason"),
    [
        (b"not an archive", "cannot be unpacked"),
        (pack(gvisor_files(), "bz2")[:-40], "cannot be unpacked"),
        ({**gvisor_files(), "runsc": (tarfile.SYMTYPE, "/bin/true")}, "No such file"),
        ({**gvisor_files(), **{f"gvisor-bin/{n}": b"" for n in range(100)}}, "holds over"),
        ({**gvisor_files(), "gvisor-bin/large": bytes(100_000)}, "holds over"),
    ],
    ids=["not a tarball", "cut", "a link", "too many files", "too large"],
)
async def test_a_bad_archive_is_refused_though_its_sum_matches(
    cache, server, monkeypatch, archive, reason
):
    monkeypatch.setattr(runsc_release, "MAX_UNPACKED_BYTES", 100_000)
    publish(server, archive)
    assert reason in await refusal(obtain(cache))
    assert entries(cache) == []
    publish(server, gvisor_files())
    assert (await obtain(cache)).origin == "release"


async def test_a_cancelled_download_leaves_nothing(cache, server):
    publish(server, gvisor_files())
    server.answers[ARCHIVE_PATH] = answer(b"BZh", then=stall)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(obtain, cache)
        assert await to_thread.run_sync(server.stalled.wait, WAIT_S)
        tasks.cancel_scope.cancel()
    assert entries(cache) == []


async def test_a_release_that_is_too_old_gives_way_to_the_module(cache, server, offer_module):
    publish(server, gvisor_files(without=FLAGS[0]))
    offer_module()
    found = await obtain(cache)
    assert (found.version, found.origin) == (VERSION, "module")
    programs = "runsc", SENTRY, PREWARMER
    others = "gvisor-bin/runsc-fd-parking", "gvisor-bin/gvisor-proc-umounter"
    assert modes(found) == {"gvisor-bin": 0o755, **dict.fromkeys(programs + others, 0o555)}
    assert entries(cache) == [found.program.parent]
    assert await find(cache) == await obtain(cache) == found
    assert server.requests == [SUM_PATH, ARCHIVE_PATH]


async def test_a_silent_server_gives_way_to_the_module(cache, server, offer_module, monkeypatch):
    server.answers[SUM_PATH] = stall
    monkeypatch.setattr(runsc_release, "SUM_TIMEOUT_S", 0.2)
    offer_module()
    said = []

    async def progress(message):
        said.append(message)

    assert (await runsc.obtain(cache, Config(), progress)).origin == "module"
    assert "took over 0.2 s" in said[1]


async def test_a_module_with_another_sum_is_not_built(cache, offer_module, monkeypatch):
    offer_module()
    served = runsc_module.PINNED
    monkeypatch.setattr(runsc_module, "PINNED", replace(served, sum="h1:other"))
    assert f"has the sum {served.sum}, not the pinned h1:other" in await refusal(obtain(cache))
    assert entries(cache) == []
    monkeypatch.setattr(runsc_module, "PINNED", served)
    assert (await obtain(cache)).origin == "module"


async def test_a_missing_c_compiler_is_reported_before_go_runs(
    cache, offer_module, bin_directory, tmp_path
):
    offer_module()
    (bin_directory / "gcc").unlink()
    assert "No C compiler is installed" in await refusal(obtain(cache))
    assert not (tmp_path / "go").exists()


async def test_a_failed_build_is_quoted_and_leaves_nothing(cache, offer_module):
    offer_module({**SOURCES, "runsc/cmd/sentry/main.go": "package main\nfunc main() { oops() }"})
    assert "undefined: oops" in await refusal(obtain(cache))
    assert entries(cache) == []


async def test_go_may_fetch_a_newer_toolchain_from_the_hosts_proxy(
    cache, offer_module, tmp_path, monkeypatch
):
    monkeypatch.setenv("GOTOOLCHAIN", "local")
    offer_module({**SOURCES, "go.mod": f"module {MODULE}\ngo 1.999.0\n"})
    with serve({}) as proxy:
        monkeypatch.setenv("GOPROXY", f"{os.environ['GOPROXY']},{proxy.url}")
        assert "requires go >= 1.999.0" in await refusal(obtain(cache))
    assert any("/toolchain/" in path for path in proxy.requests)
