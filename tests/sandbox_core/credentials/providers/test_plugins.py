"""The plugin under test is the one in the docs."""

import re
import sys
import tomllib
from pathlib import Path

import httpx2
import pytest

from sandbox_core import ProviderError
from sandbox_core.credentials import catalogue
from tests.support.issuing import IssuerHarness

pytestmark = pytest.mark.anyio

DOCS = Path(__file__).parents[4] / "docs" / "providers.md"


@pytest.fixture
def table(tmp_path, monkeypatch):
    section = DOCS.read_text(encoding="utf-8").partition("## Adding a provider")[2]
    code, project, policy = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    [(group, points)] = tomllib.loads(project)["project"]["entry-points"].items()
    (tmp_path / "acme_firecell.py").write_text(code)
    (info := tmp_path / "acme_firecell-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-firecell\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[{group}]\nacme = {points['acme']}\nstatic = {points['acme']}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    catalogue.load.cache_clear()
    yield tomllib.loads(policy)["credentials"]["acme"]
    catalogue.load.cache_clear()
    sys.modules.pop("acme_firecell", None)


async def test_plugin_found_by_entry_point_mints_and_revokes(tmp_path, table):
    seen = []

    def answer(request):
        seen.append(f"{request.method} {request.url}")
        return httpx2.Response(200, json={"id": "7", "key": "a-key-from-acme"})

    harness = IssuerHarness(tmp_path, answer)
    assert "acme" in catalogue.installed()
    assert (await harness.mint(table)).fields == {"token": "a-key-from-acme"}
    await harness.restart()
    assert seen == ["POST https://keys.example.com/keys", "DELETE https://keys.example.com/keys/7"]


def test_plugin_cannot_replace_a_provider_of_ours(table):
    assert type(catalogue.load("static")).__module__.startswith("sandbox_core.")


async def test_provider_that_is_not_installed(harness, table):
    with pytest.raises(ProviderError, match=r"not installed.*acme"):
        await harness.mint(table | {"provider": "absent"})
