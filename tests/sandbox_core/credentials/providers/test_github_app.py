import time

import pytest

from sandbox_core import ProviderError
from sandbox_core.credentials.providers import github_app
from tests.support.github import open_github

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def github():
    with open_github() as github:
        yield github


async def test_enterprise_server_and_its_own_lifetime(harness, github, tmp_path, monkeypatch):
    monkeypatch.setattr(github, "lifetime_s", 600)
    issued = await harness.mint(github.table(tmp_path, api_url=f"{github.url}/api/v3/"))
    assert issued.record.expires_at == pytest.approx(time.time() + 600, abs=10)


@pytest.mark.parametrize("line_break", ["\r\n", "\\n"])
async def test_key_in_a_variable(harness, github, tmp_path, monkeypatch, line_break):
    monkeypatch.setenv("APP_KEY", github.private_key.replace("\n", line_break))
    issued = await harness.mint(github.table(tmp_path, private_key={"from_env": "APP_KEY"}))
    assert github.is_live(issued.fields["token"])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"app_id": 7}, "HTTP 401.*app_id"),
        ({"installation_id": 7}, "HTTP 404.*installation_id"),
        ({"repositories": ["unknown"]}, "HTTP 422.*repositories"),
        ({"permissions": {"contents": "admin"}}, "HTTP 422.*permissions"),
        ({"private_key": {"from_command": ["echo", "not a key"]}}, "not an RSA key"),
    ],
)
async def test_refusal_names_the_key_to_check(harness, github, tmp_path, changes, expected):
    with pytest.raises(ProviderError, match=expected):
        await harness.mint(github.table(tmp_path, **changes))


async def test_a_new_token_is_leased_only_once_it_works(harness, github, tmp_path, monkeypatch):
    monkeypatch.setattr(github, "unknown_for", 2)
    issued = await harness.mint(github.table(tmp_path))
    assert github.allows(issued.fields["token"], "widgets", "contents", "read")


async def test_a_token_that_never_comes_to_work_is_not_leased(
    harness, github, tmp_path, monkeypatch
):
    monkeypatch.setattr(github, "unknown_for", 1000)
    monkeypatch.setattr(github_app, "REPLICATION_S", 0.2)
    with pytest.raises(ProviderError, match="did not accept its own new token"):
        await harness.mint(github.table(tmp_path))


@pytest.mark.parametrize("by_a_later_daemon", [False, True])
async def test_a_new_token_is_not_taken_for_dead(harness, github, tmp_path, by_a_later_daemon):
    issued = await harness.mint(github.table(tmp_path))
    github.issued[issued.fields["token"]].unknown_for = 2
    await (harness.restart() if by_a_later_daemon else harness.issuer.release(issued.record))
    assert not github.is_live(issued.fields["token"])
    assert harness.journal.load() == []


async def test_a_lease_that_is_only_the_token_is_revoked(harness, github, tmp_path):
    issued = await harness.mint(github.table(tmp_path))
    harness.journal.add(issued.record.model_copy(update={"lease": issued.fields["token"]}))
    await harness.restart()
    assert not github.is_live(issued.fields["token"])
