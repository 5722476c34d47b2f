import json

import pytest

from sandbox_core.network.host_settings import UpstreamProxy, record_environment

pytestmark = pytest.mark.anyio


def test_only_what_matters_is_recorded_and_privately(host):
    host.write(".npmrc", "//a.test/:_authToken=${TOKEN}\n")
    kept = ("TOKEN", "PIP_CERT", "NPM_CONFIG_REGISTRY", "npm_config_cafile", "No_Proxy", "NETRC")
    host.set(**dict.fromkeys((*kept, "OTHER_TOKEN", "PYTHONPATH"), "x"))
    record_environment(host.home)
    record_environment(host.home)
    (record,) = host.home.path.iterdir()
    assert record.stat().st_mode & 0o777 == 0o600
    assert set(json.loads(record.read_text())) == {*kept, "HOME", "PATH", "PIP_CONFIG_FILE"}


async def test_the_record_replaces_the_environment_but_files_are_read_live(host):
    host.set(https_proxy="recorded.test:1")
    record_environment(host.home)
    host.set(https_proxy="later.test:2", no_proxy="*")
    host.write(".npmrc", "//a.test/:_authToken=new\n")
    settings = await host.read(npm_registry="https://a.test/")
    assert settings.proxy_for("a.test", 443, plain_http=False) == UpstreamProxy("recorded.test", 1)
    assert settings.presets["@npm"][0].authorization == "Bearer new"


@pytest.mark.parametrize("text", ["", "[]", '{"PATH": 1}', '{"A=": ""}'])
async def test_a_damaged_record_fails_closed(host, text):
    (host.home.path / "environment.json").write_text(text)
    settings = await host.read()
    assert [name for name, sources in settings.presets.items() if sources] == ["@github"]
    assert "firecell setup" in settings.problems["@pip"]
    with pytest.raises(OSError, match="firecell setup"):
        settings.proxy_for("a.test", 443, plain_http=False)
