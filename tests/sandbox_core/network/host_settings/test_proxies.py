from base64 import b64encode

import pytest

from sandbox_core.network.host_settings import HostSettings, UpstreamProxy

pytestmark = pytest.mark.anyio


def both(settings):
    return [settings.proxy_for("a.test", 443, plain_http=plain) for plain in (False, True)]


def test_nothing_set_is_direct():
    assert both(HostSettings()) == [None, None]


async def test_each_kind_of_traffic_has_its_variable(host):
    host.set(ALL_PROXY="http://all.test", HTTP_PROXY="plain.test:3128")
    assert both(await host.read()) == [
        UpstreamProxy("all.test", 80),
        UpstreamProxy("plain.test", 3128),
    ]
    host.set(HTTPS_PROXY="upper.test:1", https_proxy="http://me:hunter%2F@[::1]:2/")
    settings = await host.read()
    assert both(settings)[0] == UpstreamProxy(
        "::1", 2, f"Basic {b64encode(b'me:hunter/').decode()}"
    )
    assert "Basic" not in repr(settings)


async def test_the_config_overrides_the_variables(host):
    host.set(https_proxy="socks5://p.test:1", http_proxy="p.test:1", no_proxy="*")
    assert both(await host.read(upstream_proxy="", no_proxy="")) == [None, None]
    settings = await host.read(upstream_proxy="http://q.test:2", no_proxy="")
    assert both(settings) == [UpstreamProxy("q.test", 2)] * 2
    assert "proxy" not in settings.problems


@pytest.mark.parametrize(
    ("no_proxy", "name", "direct"),
    [
        ("*", "a.test", True),
        ("b.test, A.test", "a.test", True),
        (".a.test", "a.test", True),
        ("a.test", "x.a.test", True),
        ("*.a.test", "x.a.test", True),
        ("a.test", "xa.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8,::1,.", "a.test", False),
        ("10.1.2.3:443", "10.1.2.3", True),
        ("2.3,fd00::/8", "10.1.2.3", False),
        ("", "localhost", True),
    ],
)
async def test_exemptions(host, no_proxy, name, direct):
    host.set(https_proxy="p.test:1", NO_PROXY=no_proxy)
    assert ((await host.read()).proxy_for(name, 443, plain_http=False) is None) == direct


@pytest.mark.parametrize("variable", ["https_proxy", "ALL_PROXY"])
@pytest.mark.parametrize(
    "value",
    ["socks5://me:hunter@p.test:1", "https://me:hunter@p.test", "me:hunter", "me:1/hunter@p"],
)
async def test_a_proxy_that_cannot_be_used_fails_closed(host, variable, value):
    host.set(**{variable: value}, no_proxy="exempt.test")
    settings = await host.read()
    with pytest.raises(OSError, match="upstream_proxy") as raised:
        settings.proxy_for("a.test", 443, plain_http=False)
    assert settings.problems["proxy"] == str(raised.value)
    assert settings.proxy_for("exempt.test", 443, plain_http=False) is None
    assert "hunter" not in repr(settings)
