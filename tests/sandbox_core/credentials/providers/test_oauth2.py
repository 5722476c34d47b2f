import gzip

import httpx2
import pytest

from sandbox_core import ProviderError
from sandbox_core.credentials.providers.http import MAX_ANSWER_BYTES
from tests.support.issuing import IssuerHarness
from tests.support.oauth import open_oauth

pytestmark = pytest.mark.anyio

TOKEN = "an-access-token"


@pytest.fixture(scope="module")
def oauth():
    with open_oauth() as oauth:
        yield oauth


@pytest.fixture
def table(oauth, tmp_path):
    return oauth.table(tmp_path)


def answering(directory, *responses):
    left = iter(responses)
    return IssuerHarness(directory, lambda request: next(left))


def granted(**more):
    return httpx2.Response(200, json={"access_token": TOKEN, **more})


@pytest.mark.parametrize("client_auth", ["client_secret_basic", "client_secret_post"])
async def test_server_gets_what_the_policy_says(harness, oauth, table, client_auth):
    changes = {"client_auth": client_auth, "audience": "api", "scopes": ["read", "write"]}
    issued = await harness.mint(table | changes)
    await harness.issuer.release(issued.record)
    assert vars(oauth.issued[issued.fields["token"]]) == {
        "scopes": ["read", "write"],
        "audience": "api",
        "auth_method": client_auth,
        "revoked": True,
    }


async def test_known_error_code_is_told(harness, table):
    with pytest.raises(ProviderError, match=r"HTTP 400, invalid_scope.*`scopes`"):
        await harness.mint(table | {"scopes": ["admin"]})


@pytest.mark.parametrize("expires_in", [60, "60", 60.0])
async def test_expiry_alone_is_enough_for_the_environment(tmp_path, table, expires_in):
    del table["revocation_url"]
    harness = answering(tmp_path, granted(expires_in=expires_in))
    issued = await harness.mint(table | {"delivery": "env"})
    assert issued.record.lease is None
    assert harness.issuer.in_guest(issued.record.machine_id) == [issued.record]


@pytest.mark.parametrize("expires_in", [None, 0, -1, True, "nan", "inf", "soon", [60]])
async def test_token_that_never_dies_stays_out_of_the_environment(tmp_path, table, expires_in):
    del table["revocation_url"]
    with pytest.raises(ProviderError, match="neither be revoked nor expire"):
        await answering(tmp_path, granted(expires_in=expires_in)).mint(table | {"delivery": "env"})


@pytest.mark.parametrize(
    ("status", "answer", "expected"),
    [
        (400, {"json": {"error": "hunter2", "error_description": "hunter2"}}, r"\(HTTP 400\)"),
        (400, {"json": {"error": ["hunter2"]}}, r"\(HTTP 400\)"),
        (200, {"json": {"error": "invalid_client"}}, "invalid_client"),
        (302, {"headers": {"Location": "https://example.com/hunter2"}}, "final URL"),
        (503, {"text": "hunter2"}, "Try again later"),
        (200, {"text": "<html>hunter2"}, "no secret"),
        (200, {"json": ["hunter2"]}, "no secret"),
        (200, {"json": {"access_token": 12345678901}}, "no secret"),
        (200, {"text": "[" * 100_000}, "no secret"),
        (200, {"content": b" " * (MAX_ANSWER_BYTES + 1)}, "too long"),
        (
            200,
            {"content": gzip.compress(granted().content), "headers": {"Content-Encoding": "gzip"}},
            "no secret",
        ),
    ],
)
async def test_odd_answer_is_explained_and_not_quoted(tmp_path, table, status, answer, expected):
    with pytest.raises(ProviderError, match=expected) as caught:
        await answering(tmp_path, httpx2.Response(status, **answer)).mint(table)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("status", "error", "is_dead"),
    [(400, "invalid_token", True), (401, "invalid_client", False), (503, None, False)],
)
async def test_lease_is_kept_until_it_is_known_dead(tmp_path, table, status, error, is_dead):
    harness = answering(tmp_path, granted(), httpx2.Response(status, json={"error": error}))
    await harness.issuer.release((await harness.mint(table)).record)
    assert (harness.journal.load() == []) == is_dead
