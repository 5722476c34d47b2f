import io
import tarfile
from base64 import b64encode

import pytest

from policies.network.presets import HOST_LOOPBACK, Source
from sandbox_core.images import base

pytestmark = pytest.mark.anyio


def build_image(host, files):
    archive, entry = host.path / "root.tar", host.cache.path / base.entry(None)
    with tarfile.open(archive, "w") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"./etc/apt/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    entry.mkdir(parents=True)
    base.save_apt_sources(archive, entry)


async def test_sources_in_both_forms_come_from_the_image(host):
    build_image(
        host,
        {
            "sources.list": "deb [arch=amd64 signed-by=/k] http://a.test/debian trixie main\n"
            "deb http://a.test/debian trixie-updates main\n# deb http://no.test/ trixie main",
            "sources.list.d/b.sources": "Types: deb\nURIs: https://b.test/one/\n# A comment\n"
            " https://b.test/two\nSuites: ./\n\n"
            "Enabled: no\nTypes: deb\nURIs: http://no.test/\nSuites: ./",
            "sources.list.d/c.sources": "Types: deb\nuris: http://c.test:3142/\nSuites: ./\n",
            "sources.list.d/old.list.bak": "deb http://no.test/ trixie main\n",
        },
    )
    host.write("apt/auth.conf", "machine a.test login me password not-for-plain-http\n")
    host.write("apt/auth.conf.d/b.conf", "machine b.test/one\nlogin me\npassword hunter\n")
    settings = await host.read()
    assert set(settings.presets["@apt"]) == {
        Source("a.test", 80, False, "/debian/", True),
        Source(
            "b.test", 443, True, "/one/", True, None, f"Basic {b64encode(b'me:hunter').decode()}"
        ),
        Source("b.test", 443, True, "/two/", True),
        Source("c.test", 3142, False, "/", True),
    }
    assert "@apt" not in settings.problems
    assert "Basic" not in repr(settings)


async def test_sources_that_a_guest_cannot_use_as_written_are_problems(host):
    build_image(host, {"sources.list": "deb file:/srv x main\ndeb http://localhost:3142/d x main"})
    settings = await host.read()
    assert settings.presets["@apt"] == (
        Source(HOST_LOOPBACK, 3142, False, "/d/", True, "localhost"),
    )
    assert "debian_mirror" in settings.problems["@apt"]
    assert f"{HOST_LOOPBACK}:3142" in settings.problems["@apt"]


async def test_escapes_in_a_source_come_through_apt_unchanged(host):
    build_image(host, {"sources.list": "deb https://me:hunter%402@a.test/c++/a%20b x main"})
    (source,) = (await host.read()).presets["@apt"]
    assert source.path_prefix == "/c++/a%20b/"
    assert source.authorization == f"Basic {b64encode(b'me:hunter@2').decode()}"


async def test_sources_that_apt_refuses_are_a_problem_that_does_not_quote_them(host):
    build_image(host, {"sources.list": "deb https://me:hunter@a.test/"})
    settings = await host.read()
    assert settings.presets["@apt"] == ()
    assert "debian_mirror" in settings.problems["@apt"]
    assert "hunter" not in repr(settings)


async def test_with_no_image_the_remedy_is_setup(host):
    settings = await host.read()
    assert settings.presets["@apt"] == ()
    assert "firecell setup" in settings.problems["@apt"]
