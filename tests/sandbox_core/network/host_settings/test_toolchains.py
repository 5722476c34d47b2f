"""The presets that ask a tool. Each test runs the real one, in a home that the test made."""

import os
import shutil
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from policies.network.presets import LOGIN_PLACEHOLDER
from sandbox_core.config import Config
from sandbox_core.network.host_settings import read_host_settings, record_environment
from sandbox_core.network.host_settings.urls import basic

pytestmark = pytest.mark.anyio

PATH = os.environ["PATH"]
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", Path.home() / ".rustup")
KEYS = {
    "@cargo": "cargo_index",
    "@docker": "docker_registry",
    "@go": "go_proxy",
    "@huggingface": "huggingface_endpoint",
    "@maven": "maven_repository",
}


def with_tool(host, name):
    if not shutil.which(name, path=PATH):
        pytest.skip(f"needs {name}")
    host.set(PATH=PATH, RUSTUP_HOME=RUSTUP_HOME, MAVEN_OPTS=f"-Duser.home={host.path}")


async def read(host, preset, **config):
    record_environment(host.home)
    settings = await read_host_settings(host.home, host.cache, Config(**config), [preset])
    assert "hunter" not in repr(settings)
    return settings


def places(settings, preset):
    return {(s.host, s.path_prefix): s.authorization for s in settings.presets[preset]}


@pytest.mark.parametrize(
    ("preset", "tool"),
    [("@cargo", "cargo"), ("@go", "go"), ("@maven", "mvn"), ("@docker", "skopeo")],
)
async def test_a_tool_with_no_settings_gives_its_default(host, preset, tool, monkeypatch):
    with_tool(host, tool)
    host.set(CARGO_REGISTRY_TOKEN="hunter")
    host.write(".cargo/credentials.toml", "registry.token = 'hunter'")
    host.write("project/.cargo/config.toml", "registries.a.index = 'sparse+https://a.test/'")
    host.write("project/.mvn/maven.config", "--no-such-option")
    monkeypatch.chdir(host.path / "project")
    settings = await read(host, preset)
    assert not settings.problems
    assert settings.presets[preset]
    for source in settings.presets[preset]:
        assert (source.tls, source.signs_in, source.redirects_join) == (True, False, preset)
        assert source.host != "a.test"


@pytest.mark.parametrize(("preset", "key"), KEYS.items())
async def test_without_the_tool_the_config_is_asked_for_and_is_enough(host, preset, key):
    assert f"`{key}` in config.toml" in (await read(host, preset)).problems[preset]
    settings = await read(host, preset, **{key: "https://a.test/mirror"})
    prefix = "/mirror/v2/" if preset == "@docker" else "/mirror/"
    assert (places(settings, preset), settings.problems) == ({("a.test", prefix): None}, {})
    assert preset == "@docker" or "https://a.test/mirror" in str(settings.guest_files)


@pytest.mark.parametrize("preset", ["@docker", "@huggingface"])
async def test_a_hub_takes_no_login(host, preset):
    settings = await read(host, preset, **{KEYS[preset]: "https://me:hunter@a.test/"})
    assert settings.presets[preset] == ()
    assert "credential" in settings.problems[preset]


async def test_hugging_face_follows_its_variable_or_else_its_tool(host):
    host.program("hf", r"print('- Platform: Linux\n- ENDPOINT: https://a.test')")
    assert list(places(await read(host, "@huggingface"), "@huggingface")) == [("a.test", "/")]
    host.set(HF_ENDPOINT="https://b.test/hf", HF_TOKEN="hunter")
    assert places(await read(host, "@huggingface"), "@huggingface") == {("b.test", "/hf/"): None}


async def test_cargo_follows_replacements_and_registries_and_keeps_their_tokens(host):
    with_tool(host, "cargo")
    host.write(
        ".cargo/config.toml",
        """
        source.crates-io.replace-with = "first"
        source.first = { registry = "sparse+https://unused.test/", replace-with = "the-mirror" }
        registries.the-mirror.index = "sparse+https://a.test/crates/"
        registries.old.index = "https://git.test/index.git"
        http.cainfo = "/company.pem"
        """,
    )
    host.write(".cargo/credentials.toml", "registries.the-mirror.token = 'Bearer hunter1'")
    host.set(
        CARGO_REGISTRIES_OUR_OWN_INDEX="sparse+https://b.test/",
        CARGO_REGISTRIES_OUR_OWN_TOKEN="hunter2",
    )
    settings = await read(host, "@cargo")
    assert places(settings, "@cargo") == {
        ("a.test", "/crates/"): "Bearer hunter1",
        ("b.test", "/"): "hunter2",
    }
    guest = tomllib.loads(settings.guest_files["cargo.toml"])
    assert guest["source"] == {"crates-io": {"replace-with": "the-mirror"}}
    assert guest["registries"] == {
        "the-mirror": {"index": "sparse+https://a.test/crates/", "token": LOGIN_PLACEHOLDER},
        "our-own": {"index": "sparse+https://b.test/", "token": LOGIN_PLACEHOLDER},
    }
    assert "'old' is in git" in settings.problems["@cargo"]
    assert "/company.pem" in settings.ca_paths


async def test_cargo_in_a_guest_gets_one_name_for_an_index(host):
    """It refuses to choose between the tokens of two."""
    with_tool(host, "cargo")
    host.write(
        ".cargo/config.toml",
        """
        source.crates-io.replace-with = "mirror"
        source.mirror.registry = "sparse+https://a.test/"
        registries.ours = { index = "sparse+https://a.test/", token = "hunter" }
        """,
    )
    settings = await read(host, "@cargo")
    assert places(settings, "@cargo") == {("a.test", "/"): "hunter"}
    guest = tomllib.loads(settings.guest_files["cargo.toml"])
    assert list(guest["registries"]) == [guest["source"]["crates-io"]["replace-with"]] == ["ours"]


async def test_go_gets_only_the_netrc_logins_that_it_would_send_itself(host):
    with_tool(host, "go")
    host.set(GOPROXY="https://a.test:8443,http://b.test,https://c.test", GOSUMDB="off")
    entries = ("machine a.test:8443", "machine b.test", "default")
    host.write(".netrc", "".join(f"{each} login me password hunter\n" for each in entries))
    assert places(await read(host, "@go"), "@go") == {
        ("a.test", "/"): basic(b"me", b"hunter"),
        ("b.test", "/"): None,
        ("c.test", "/"): None,
    }


@pytest.mark.parametrize("setting", ["https://me:hunter@b.test", "a b https://me:hunter@b.test"])
async def test_a_malformed_checksum_database_is_kept_from_guests(host, setting):
    with_tool(host, "go")
    host.set(GOPROXY="https://a.test", GOSUMDB=setting)
    assert "GOSUMDB is not" in (await read(host, "@go")).problems["@go"]


async def test_go_follows_each_proxy_and_the_checksum_database(host):
    with_tool(host, "go")
    proxies = "https://me:hunter1@a.test/go|file:///srv/go,b.test,direct,https://unused.test"
    host.write(".config/go/env", f"GOPROXY={proxies}\nGOSUMDB=sums.test+key https://c.test/sum\n")
    host.write(".netrc", "machine b.test login you password hunter2")
    host.set(GOPRIVATE="git.test")
    settings = await read(host, "@go")
    assert places(settings, "@go") == {
        ("a.test", "/go/"): basic(b"me", b"hunter1"),
        ("b.test", "/"): basic(b"you", b"hunter2"),
        ("c.test", "/sum/"): None,
    }
    assert settings.guest_files == {
        "$GOPROXY": "https://a.test/go|https://b.test,direct",
        "$GOSUMDB": "sums.test+key https://c.test/sum",
        "$GONOPROXY": "git.test",
        "$GONOSUMDB": "git.test",
    }
    assert "not an http" in settings.problems["@go"]


async def test_maven_follows_mirrors_and_active_profiles_and_keeps_their_logins(host):
    with_tool(host, "mvn")
    host.set(REPO_PASSWORD="hunter1")
    host.write(
        ".m2/settings.xml",
        """<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
          <servers>
            <server><id>a</id><username>me</username><password>${env.REPO_PASSWORD}</password></server>
            <server><id>b</id><configuration><httpHeaders><property>
              <name>Authorization</name><value>Bearer hunter2</value>
            </property></httpHeaders></configuration></server>
            <server><id>c</id><username>me</username><password>{hunter3=}</password></server>
          </servers>
          <mirrors>
            <mirror><id>a</id><mirrorOf>central</mirrorOf><url>https://a.test/all</url></mirror>
            <mirror><id>c</id><mirrorOf>other</mirrorOf><url>https://c.test/</url></mirror>
          </mirrors>
          <profiles>
            <profile><id>on</id><repositories>
              <repository><id>b</id><url>https://b.test/ours/</url></repository>
            </repositories></profile>
            <profile><id>off</id><repositories>
              <repository><id>d</id><url>https://unused.test/</url></repository>
            </repositories></profile>
          </profiles>
          <activeProfiles><activeProfile>on</activeProfile></activeProfiles>
        </settings>""",
    )
    settings = await read(host, "@maven")
    assert places(settings, "@maven") == {
        ("a.test", "/all/"): basic(b"me", b"hunter1"),
        ("b.test", "/ours/"): "Bearer hunter2",
    }
    assert "'c' has an encrypted password" in settings.problems["@maven"]
    guest = ElementTree.fromstring(settings.guest_files["maven.xml"])
    assert guest.findtext("mirrors/mirror[mirrorOf='central']/url") == "https://a.test/all"
    assert guest.findtext(".//repository[id='b']/snapshots/enabled") == "true"
