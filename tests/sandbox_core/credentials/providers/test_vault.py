import json

import httpx2
import pytest

from sandbox_core import ProviderError
from tests.support.issuing import IssuerHarness, in_file
from tests.support.vault import open_vault

pytestmark = pytest.mark.anyio

KEY = "a-key-kept-in-vault"
BY_PROXY = {"env": "API_KEY", "delivery": "proxy", "hosts": ["api.example.com"]}


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with open_vault(tmp_path_factory.mktemp("vault")) as vault:
        vault.write("kv1/one", key=KEY)
        vault.write("kv1/two", key=KEY, port=5432)
        vault.write("secret/data/one", data={"key": KEY})
        yield vault


@pytest.mark.slow
@pytest.mark.parametrize("path", ["kv1/one", "/secret/data/one"])
async def test_kv_secret_neither_expires_nor_enters_the_guest(harness, vault, tmp_path, path):
    issued = await harness.mint(vault.table(tmp_path, path=path, **BY_PROXY))
    assert issued.fields["token"] == KEY
    assert (issued.record.lease, issued.record.expires_at) == (None, None)
    with pytest.raises(ProviderError, match="neither be revoked nor expire"):
        await harness.mint(vault.table(tmp_path, path=path, env="API_KEY"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("kv1/two", "no field `token`.*key, port"),
        ("kv1/none", "HTTP 404"),
        ("secret/one", "HTTP 403.*policy"),
        ("rabbitmq/creds/reader", "no field `token`.*password, username"),
    ],
)
async def test_wrong_path_or_field(harness, vault, tmp_path, path, expected):
    with pytest.raises(ProviderError, match=expected):
        await harness.mint(vault.table(tmp_path, path=path, **BY_PROXY))
    assert harness.journal.load() == []


@pytest.mark.slow
async def test_written_path_gives_a_token_that_is_revoked(harness, vault, tmp_path, caplog):
    changes = {"path": "auth/token/create", "parameters": {"ttl": "5m"}, "env": "VAULT_TOKEN"}
    issued, first_daemon = await harness.mint(vault.table(tmp_path, **changes)), harness.issuer
    assert vault.knows(issued.fields["token"])
    await harness.restart()
    assert not vault.knows(issued.fields["token"])
    await first_daemon.release(issued.record)
    assert "Could not revoke" not in caplog.text


async def test_namespace_goes_with_each_request_and_revoking_is_synchronous(tmp_path):
    """Namespaces are in Vault Enterprise only."""
    seen = []

    def answer(request):
        seen.append(request)
        return httpx2.Response(200, json={"lease_id": "db/1", "data": {"key": KEY}})

    harness = IssuerHarness(tmp_path, answer)
    table = {"provider": "vault", "url": "https://vault.example.com", "path": "db", **BY_PROXY}
    table |= {"namespace": "team", "token": in_file(tmp_path, "token", "hvs.example")}
    await harness.issuer.release((await harness.mint(table)).record)
    assert [each.headers["X-Vault-Namespace"] for each in seen] == ["team", "team"]
    assert json.loads(seen[1].content) == {"lease_id": "db/1", "sync": True}
