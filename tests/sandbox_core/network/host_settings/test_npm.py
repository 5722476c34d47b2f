import subprocess
from base64 import b64encode

import pytest

from policies.network.presets import HOST_LOOPBACK, Source
from sandbox_core.images import base
from sandbox_core.network.host_settings.node_defaults import COREPACK
from sandbox_core.system.programs import find_program

pytestmark = pytest.mark.anyio


def encoded(text):
    return b64encode(text.encode()).decode()


async def test_each_registry_gets_its_own_token_and_the_guest_none(host):
    host.set(TOKEN="hunter1")
    host.write(
        ".npmrc",
        "\ufeff; a comment\r\n"
        "//a.test/:_authToken=for-the-whole-server\r\n"
        "//a.test/npm/main/:_authToken = ${TOKEN} ; mine\r\n"
        "//a.test/npm/ma:_authToken=for-no-whole-segment\r\n"
        f'//b.test:8443/:_auth="{encoded("me:hunter2")}"\r\n',
    )
    shared = host.write(
        "etc/npmrc",
        "//a.test/npm/main/:_authToken=overridden\n"
        f"//localhost:4873/:username=you\n//localhost:4873/:_password={encoded('hunter3')}\n",
    )
    host.npm_lists(
        {
            "registry": "https://a.test/npm/main",
            "@b:registry": "https://b.test:8443/x/",
            "@c:registry": "http://localhost:4873/",
            "globalconfig": str(shared),
            "cafile": "/company.pem",
            "ca": None,
        }
    )
    settings = await host.read()
    assert settings.presets["@npm"] == (
        Source("a.test", 443, True, "/npm/main/", True, None, "Bearer hunter1"),
        Source("b.test", 8443, True, "/x/", True, None, f"Basic {encoded('me:hunter2')}"),
        Source(
            HOST_LOOPBACK, 4873, False, "/", True, "localhost", f"Basic {encoded('you:hunter3')}"
        ),
    )
    assert settings.guest_files["npmrc"].splitlines() == [
        "registry=https://a.test/npm/main/",
        "@b:registry=https://b.test:8443/x/",
        f"@c:registry=http://{HOST_LOOPBACK}:4873/",
        *("audit=false", "fund=false", "update-notifier=false"),
        *("fetch-retry-mintimeout=250", "fetch-retry-maxtimeout=1000"),
    ]
    assert "/company.pem" in settings.ca_paths
    assert "@npm" not in settings.problems
    assert not any(word in repr(settings) for word in ("hunter", "Basic", "Bearer"))


async def test_a_token_in_a_registrys_path_is_found_and_kept_from_the_guest(host):
    token = "123e4567-e89b-12d3-a456-426614174000"
    host.write(".npmrc", f"registry=https://a.test/{token}/npm/\n")
    host.npm_lists({"registry": "https://a.test/***/npm/", "fund": "true"})
    settings = await host.read()
    assert settings.presets["@npm"][0].path_tokens == (token,)
    assert "registry=https://a.test/hidden" in settings.guest_files["npmrc"]
    assert token not in repr(settings)


async def test_a_registry_that_npm_hides_for_its_password_is_still_found(host):
    host.write(".npmrc", "registry=https://me:hunter@a.test/\n")
    host.npm_lists({"userconfig": str(host.path / ".npmrc")})
    settings = await host.read()
    assert settings.presets["@npm"][0].authorization == f"Basic {encoded('me:hunter')}"
    assert "hunter" not in repr(settings)


async def test_the_config_needs_no_npm(host):
    host.write(".npmrc", "//a.test/:_authToken=hunter\n@b:registry=https://b.test/\n")
    settings = await host.read(npm_registry="https://a.test")
    assert settings.presets["@npm"] == (
        Source("a.test", 443, True, "/", True, None, "Bearer hunter"),
    )


@pytest.mark.parametrize(
    "code", [None, "raise SystemExit('hunter')", "print('hunter')", "print([])"]
)
async def test_without_a_working_npm_the_preset_is_empty(host, code):
    if code:
        host.program("npm", code)
    settings = await host.read()
    assert settings.presets["@npm"] == ()
    assert "`npm_registry` in config.toml" in settings.problems["@npm"]
    assert "hunter" not in repr(settings)


@pytest.mark.parametrize(
    ("registry", "line", "cause"),
    [
        ("https://a.test/\nscript-shell=hunter", "", "control character"),
        ("https://a.test/", "//a.test/:_authToken=${UNSET}", "not set"),
        ("https://a.test/", "//a.test/:_authToken=${TWO_LINES}", "not one line"),
    ],
)
async def test_a_setting_that_cannot_be_used_is_a_problem(host, registry, line, cause):
    host.set(TWO_LINES="hunter\r\nHost: b.test")
    host.write(".npmrc", line)
    host.npm_lists({"registry": registry, "@x\nhunter:registry": "https://b.test/"})
    settings = await host.read()
    assert settings.presets["@npm"] == ()
    assert cause in settings.problems["@npm"]
    assert "hunter" not in repr(settings)


@pytest.mark.parametrize(
    ("npmrc", "hosts"), [("", {"npm.test", "yarn.test"}), ("registry=https://a.test", {"a.test"})]
)
async def test_with_no_npm_the_images_defaults_apply_unless_there_is_a_mirror(host, npmrc, hosts):
    host.write(
        f"image/{COREPACK}",
        'url: "https://yarn.test/yarn/-/yarn-{}.tgz"\nDEFAULT_NPM_REGISTRY_URL = `https://npm.test`',
    )
    (entry := host.cache.path / base.entry(None)).mkdir(parents=True)
    pack = [find_program("mksquashfs"), host.path / "image", entry / base.DISK, "-quiet"]
    subprocess.run(pack, check=True)
    host.write(".npmrc", npmrc)
    settings = await host.read()
    assert {source.host for source in settings.presets["@npm"]} == hosts
