import configparser
import sys
import tomllib
from base64 import b64encode

import pytest

from policies.network.presets import HOST_LOOPBACK, Source

pytestmark = pytest.mark.anyio


def basic(pair):
    return "Basic " + b64encode(pair.encode()).decode()


def guest_pip(settings):
    parser = configparser.RawConfigParser()
    parser.read_string(settings.guest_files["pip.conf"])
    options = dict(parser["global"])
    assert (options.pop("retries"), options.pop("disable-pip-version-check")) == ("2", "true")
    return options


async def test_pips_own_settings_are_followed_and_its_passwords_kept_back(host):
    conf = """
[global]
index-url = https://overridden.example.com/simple
extra-index-url = https://overridden.example.com/extra
cert = ~/company.pem
quiet = 2
user = true
log = {log}
[install]
index-url = https://me:hunter%402@Mirror.example.com/repo/main/simple/
extra-index-url =
    http://10.1.2.3:8081/team/+simple
    file:///srv/hunter
    https://bücher.example.com/simple
[download]
index-url = https://overridden.example.com/download
"""
    host.set(PIP_CONFIG_FILE=host.write("pip.conf", conf.format(log=host.path / "log")))
    host.write(".netrc", "machine 10.1.2.3 login you password hunter3\n")
    settings = await host.read(pip_index=None)

    assert settings.presets["@pip"] == (
        Source("mirror.example.com", 443, True, "/repo/main/", True, None, basic("me:hunter@2")),
        Source("10.1.2.3", 8081, False, "/team/", True, None, basic("you:hunter3")),
        Source("xn--bcher-kva.example.com", 443, True, "/", True),
    )
    main = "https://mirror.example.com/repo/main/simple/"
    extra = ["http://10.1.2.3:8081/team/+simple", "https://xn--bcher-kva.example.com/simple"]
    assert guest_pip(settings) == {
        "index-url": main,
        "extra-index-url": " ".join(extra),
        "trusted-host": "10.1.2.3:8081",
    }
    assert tomllib.loads(settings.guest_files["uv.toml"]) == {
        "index": [{"url": extra[0]}, {"url": extra[1]}, {"url": main, "default": True}]
    }
    assert "`extra-index-url` is not an http" in settings.problems["@pip"]
    assert str(host.path / "company.pem") in settings.ca_paths
    assert "hunter" not in repr(settings)
    assert "Basic" not in repr(settings)
    assert not (host.path / "log").exists()


async def test_a_variable_overrides_the_files(host):
    conf = host.write("pip.conf", "[install]\nindex-url = https://file.example.com/simple\n")
    host.set(PIP_CONFIG_FILE=conf, PIP_INDEX_URL="https://variable.example.com/simple")
    settings = await host.read(pip_index=None)
    assert guest_pip(settings)["index-url"] == "https://variable.example.com/simple"


async def test_with_nothing_set_pip_names_its_built_in_index(host):
    settings = await host.read(pip_index=None)
    (source,) = settings.presets["@pip"]
    assert guest_pip(settings) == {"index-url": f"https://{source.host}/simple"}
    assert "@pip" not in settings.problems


async def test_a_broken_file_is_a_problem_that_does_not_quote_it(host):
    host.set(PIP_CONFIG_FILE=host.write("pip.conf", "index-url = https://u:hunter@a.test/\n"))
    settings = await host.read(pip_index=None)
    assert settings.presets["@pip"] == ()
    assert "pip_index" in settings.problems["@pip"]
    assert "pip.conf" not in settings.guest_files
    assert "hunter" not in repr(settings)


async def test_the_pip_on_path_is_the_fallback_and_the_config_overrides_it(host, monkeypatch):
    ran = host.path / "ran"
    listing = "global.index-url='https://path.example.com/simple'"
    host.program(
        "pip", f"import os; open({str(ran)!r}, 'w').write(os.getcwd()); print({listing!r})"
    )
    monkeypatch.setattr(sys, "executable", str(host.path / "no-python"))
    assert (await host.read()).presets["@pip"][0].host == "index.example.com"
    assert not ran.exists()
    assert (await host.read(pip_index=None)).presets["@pip"][0].host == "path.example.com"
    assert ran.read_text() == "/"


@pytest.mark.parametrize(
    ("written", "real"), [("localhost", "localhost"), ("127.0.0.2", "127.0.0.2"), ("[::1]", "::1")]
)
async def test_a_mirror_on_the_loopback_is_renamed_for_the_guest(host, written, real):
    settings = await host.read(pip_index=f"http://{written}:3141/root/dev/+simple/")
    assert settings.presets["@pip"] == (
        Source(HOST_LOOPBACK, 3141, False, "/root/dev/", True, real),
    )
    assert guest_pip(settings) == {
        "index-url": f"http://{HOST_LOOPBACK}:3141/root/dev/+simple/",
        "trusted-host": f"{HOST_LOOPBACK}:3141",
    }


@pytest.mark.parametrize(
    "url",
    [
        "https://a.test/simple?token=hunter",
        "https://me:12/hunter@a.test/simple",
        "https://me:hunter/2@a.test/simple",
        "https://me:hunter@[2001:db8::1]/simple",
        "https://me:hunter@*.a.test/simple",
        "https://me:hunter@a.test:0/simple",
        "https://me:hunter@/simple",
        "https://a.test/\x00hunter",
    ],
)
async def test_a_url_that_cannot_be_used_is_a_problem(host, url):
    settings = await host.read(pip_index=url)
    assert settings.presets["@pip"] == ()
    assert "pip_index" in settings.problems["@pip"]
    assert "hunter" not in repr(settings)


async def test_a_broken_netrc_leaves_the_index(host):
    host.set(NETRC=host.write("logins", "hunter machine"))
    settings = await host.read()
    assert len(settings.presets["@pip"]) == 1
    assert "netrc" in settings.problems["@pip"]
    assert "hunter" not in repr(settings)
