"""The presets, with the guest's real package managers."""

import base64
import json
import secrets

import pytest

from tests.support.clock import scaled
from tests.support.engines import MEMORY, read_saved
from tests.support.homes import open_home
from tests.support.mcp import connect
from tests.support.servers import PROXY_PORT
from tests.support.world import API, open_world

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

LONG = {"wait_s": 600, "timeout_s": 600}


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


async def test_git_and_pythons_strict_checks_trust_the_proxy(tools):
    machine = await tools.create(egress=[API])
    assert "refs/heads/main" in await machine.run(f"git ls-remote https://{API}/repo/", user="root")
    strict = (
        "import ssl, urllib.request as r; c = ssl.create_default_context();"
        "assert c.verify_flags & ssl.VERIFY_X509_STRICT;"
        f"print(r.urlopen('https://{API}/', context=c).read().decode(), end='')"
    )
    assert await machine.run(f'env -i python3 -c "{strict}"') == f"hello from {API}\n"


async def test_a_company_mirror_behind_a_company_proxy_works_and_keeps_its_passwords():
    password, proxy_password = secrets.token_hex(16), secrets.token_hex(16)
    with open_world() as world:
        sandbox, servers = world.sandbox, world.servers
        others = 'npm_registry = "http://mirror.test/npm/"\ncargo_index = "http://mirror.test/"'
        sandbox.configure(mirror=None, more=others)
        sandbox.set_policy()
        sandbox.environment |= {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": f"https://ci:{password}@mirror.example.com/mirror/simple/",
            "PIP_EXTRA_INDEX_URL": "",
            "SSL_CERT_FILE": str(servers.ca_file),
            "HTTPS_PROXY": f"http://staff:{proxy_password}@127.0.0.1:{PROXY_PORT}",
            "NO_PROXY": "mirror.example.com",
        }
        servers.names.add("mirror.example.com")
        servers.mirror_login = basic(f"ci:{password}")
        async with connect(sandbox) as tools:
            machine = await tools.create(egress=["@pip"], memory_mib=256)
            result = await machine.exec("pip -q install tiny && python3 -m tiny", **LONG)
            assert result["stdout"] == "installed\n", result
            assert result["effects"]["hosts_reached"] == ["mirror.example.com", "files.example.com"]
            upload = await machine.run("curl -s -d x https://mirror.example.com/mirror/simple/")
            assert "read-only" in upload
            assert (await machine.exec(f"curl https://{API}/"))["exit_code"] == 6
        assert "files.example.com" in sandbox.cli("policy", "explain").stdout

        assert {(seen.host, seen.headers["Proxy-Authorization"]) for seen in servers.proxied} == {
            ("files.example.com:443", basic(f"staff:{proxy_password}"))
        }
        signed_in = {seen.host for seen in servers.requests if "Authorization" in seen.headers}
        assert signed_in == {"mirror.example.com"}
        sandbox.cli("daemon", "stop")
        memory = read_saved(sandbox.bundle(machine.name) / MEMORY)
        assert b"mirror.example.com/mirror/simple" in memory
        for secret in (password, proxy_password, servers.mirror_login.split()[1]):
            assert secret.encode() not in memory


async def test_each_toolchain_is_told_of_its_private_mirror_and_needs_one_preset():
    """With curl for the tools, which take minutes to install. `scripts/soak presets` has them."""
    told = {
        "@cargo": "grep -o 'https://[^\"]*' /.cargo/config.toml",
        "@go": "echo $GOPROXY/",
        "@maven": "set --; . /etc/mavenrc; echo $(grep -o 'https://[^<]*' $2)/",
        "@gems": f"echo https://{API}/gems/",
    }
    with open_world() as world:
        keys = {"cargo_index": "cargo", "go_proxy": "go", "maven_repository": "maven"}
        mirror = "https://ci:hunter@mirror.example.com/mirror"
        lines = [f'{key} = "{mirror}/{name}"' for key, name in keys.items()]
        world.sandbox.configure(mirror=None, more="\n".join(lines))
        world.set_policy(list(told), more=f'[presets.gems]\nurls = ["https://{API}/gems/"]')
        world.servers.names.add("mirror.example.com")
        world.servers.mirror_login = basic("ci:hunter")
        async with connect(world.sandbox) as tools:
            machine = await tools.create(memory_mib=256)
            for preset, url in told.items():
                await machine.call("set_egress", allow=[preset])
                fetched = await machine.run(f"curl -sSf $({url})file")
                assert fetched.startswith("hello from")
                await machine.call("set_egress", allow=[each for each in told if each != preset])
                assert (await machine.exec(f"curl -sSf $({url})file"))["exit_code"] in (6, 22)
            assert "hunter" not in await machine.run("env; grep -rhI '' /run/firecell")


@pytest.fixture(scope="module")
async def real_tools():
    """The only tests that reach the outside: this host's own registries, for small packages."""
    with open_home() as sandbox:
        sandbox.configure(mirror=None)
        async with connect(sandbox) as tools:
            yield tools


async def refusal_of(machine, command, **arguments):
    """With its timeout, this shows that a refusal is not waited out."""
    result = await machine.exec(command, wait_s=600, timeout_s=scaled(45), **arguments)
    assert (result["status"], result["exit_code"] != 0) == ("exited", True), result
    assert "hosts_reached" not in result["effects"]
    denial = result["effects"]["denials"][0]
    assert denial["rule"] == "not in this machine's egress"
    return denial["remedy"]


async def test_pip_and_uv_install_only_with_their_preset(real_tools):
    machine = await real_tools.create()
    assert 'allow=["@pip"]' in await refusal_of(machine, "pip install six")
    await machine.call("set_egress", allow=["@pip"])
    await machine.run("pip install uv", **LONG)
    await machine.run("uv pip install --python /opt/venv six && python3 -c 'import six'", **LONG)
    await machine.call("destroy_machine")


async def test_apt_installs_only_with_its_preset(real_tools):
    machine, install = await real_tools.create(), "apt-get update && apt-get install -y hello"
    assert 'allow=["@apt"]' in await refusal_of(machine, install, user="root")
    await machine.call("set_egress", allow=["@apt"])
    result = await machine.exec(install, user="root", **LONG)
    assert (result["exit_code"], result["effects"].get("denials")) == (0, None), result
    assert await machine.run("hello") == "Hello, world!\n"
    await machine.call("destroy_machine")


async def test_npm_and_yarn_install_on_a_host_that_has_no_npm(tmp_path):
    with open_home() as sandbox:
        sandbox.configure(mirror=None)
        recorded = {"HOME": str(tmp_path), "PATH": str(tmp_path)}
        (sandbox.path / "environment.json").write_text(json.dumps(recorded))
        async with connect(sandbox) as tools:
            machine = await tools.create(egress=["@npm"])
            await machine.run("npm install --prefix ~/tools yarn@1", **LONG)
            hosts = []
            # With another PREFIX it misses our settings, and uses the host that lock files name.
            for variables in ("", "PREFIX=/none"):
                yarn = f"{variables} ~/tools/node_modules/.bin/yarn --cache-folder cache"
                result = await machine.exec(f"cd $(mktemp -d) && {yarn} add is-number", **LONG)
                assert (result["exit_code"], result["effects"].get("denials")) == (0, None), result
                hosts.append(set(result["effects"]["hosts_reached"]))
            assert hosts[0] - hosts[1], "only the first asks npm's registry"
