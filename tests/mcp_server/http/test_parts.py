import configparser
import json
import shlex
from pathlib import Path

import pytest
import typer.main

from mcp_server.cli.app import app
from mcp_server.http import transfers
from mcp_server.http.auth.principal import ANYONE, Principal
from mcp_server.http.settings import Flags, Settings
from mcp_server.http.transfers import Transfers
from mcp_server.mcp.tools import definitions
from sandbox_core.api.catalog import HOSTED_TOOLS, TOOLS
from sandbox_core.api.hosted import OfferUpload
from sandbox_core.errors import FirecellError

UPLOAD = OfferUpload(machine="m", destination="d")


def settings(listen="127.0.0.1:80", **flags):
    flags = Flags(listen, **flags)
    return Settings.of(flags, flags.address(), None)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({"listen": "0.0.0.0:80", "no_auth": True}, "only on loopback"),
        ({"listen": "[::]:80", "no_auth": True}, "only on loopback"),
        ({"listen": "192.0.2.1:80", "no_auth": True}, "only on loopback"),
        ({"public_url": "https://example.com", "no_auth": True}, "only on loopback"),
        *(
            ({"listen": text}, "as in 127.0.0.1:8080")
            for text in ("80", "example.com:80", "::1:80", "[::1]:65536")
        ),
        ({"public_url": "https://example.com/firecell"}, "no path"),
        ({"public_url": 'https://example.com"'}, "no path"),
        ({"tls_cert": Path("a")}, "both"),
        ({"tls_cert": Path(__file__), "tls_key": Path(__file__)}, "PEM certificate"),
        ({"oauth_issuer": "http://example.com"}, "https://"),
        (
            {"oauth_issuer": "https://example.com", "oauth_jwks_url": "http://example.com"},
            "https://",
        ),
        ({"oauth_audience": "a"}, "need --oauth-issuer"),
    ],
)
def test_unsafe_or_wrong_flags_are_refused(flags, remedy):
    with pytest.raises(FirecellError, match=remedy):
        settings(**flags)


def test_the_url_is_the_origin_that_a_browser_would_send():
    assert settings("[::1]:81", no_auth=True).url == "http://[::1]:81"
    assert settings("0.0.0.0:80").url == "http://127.0.0.1"
    assert settings(public_url="HTTPS://Example.com:443/").url == "https://example.com"


def test_transfer_urls_expire_and_each_tenant_has_only_so_many(monkeypatch):
    monkeypatch.setattr(transfers, "MAX_PER_TENANT", 1)
    now_s = 0
    waiting = Transfers("https://example.com", lambda: now_s)
    secret = waiting.offer(ANYONE, UPLOAD)[0].rpartition("/")[2]
    with pytest.raises(FirecellError, match="limit_reached"):
        waiting.offer(ANYONE, UPLOAD)
    assert waiting.offer(Principal("other", ANYONE.caller), UPLOAD)
    now_s = transfers.LIFETIME_S - 1
    assert waiting.find(secret, OfferUpload).request is UPLOAD
    now_s += 1
    with pytest.raises(FirecellError, match="not_found"):
        waiting.find(secret, OfferUpload)
    assert waiting.offer(ANYONE, UPLOAD)


def test_the_tools_on_http_take_what_those_on_stdio_take_and_fit_as_well():
    for name, tool in TOOLS.items():
        assert list(HOSTED_TOOLS[name].request.model_fields) == list(tool.request.model_fields)
    listed = [t.model_dump(by_alias=True, exclude_none=True) for t in definitions(HOSTED_TOOLS)]
    assert len(json.dumps(listed, separators=(",", ":")).encode()) <= 20 * 1024


def test_the_systemd_units_run_commands_that_exist():
    lines = []
    for path in Path(__file__).parents[3].glob("deploy/*.service"):
        unit = configparser.ConfigParser(strict=False, interpolation=None)
        unit.read_string(path.read_text().replace("\\\n", " "))
        assert unit["Service"]["KillMode"] == "process"
        lines += [line for key, line in unit["Service"].items() if key.startswith("exec")]
    assert len(lines) == 3
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line)[1:]
        while hasattr(command, "commands"):
            _, command, words = command.resolve_command(typer.Context(command), words)
        command.make_context("firecell", words)
