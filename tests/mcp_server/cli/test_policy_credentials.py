import json

import pytest

POLICY = """
[credentials.search]
provider = "static"
from_file = "/no/such/file"
env = "SEARCH_KEY"
hosts = ["api.example.com"]

[credentials.database]
provider = "vault"
url = "https://vault.example.com"
token = { from_env = "VAULT_TOKEN" }
path = "database/creds/reader"
env = { PGUSER = "username", PGPASSWORD = "password" }
delivery = "env"
"""


@pytest.fixture
def path(home):
    (home.path / "policy.toml").write_text(POLICY)
    return home.path / "policy.toml"


def test_check_warns_of_hosts_beyond_the_ceiling(firecell, path):
    done = firecell("policy", "check", path)
    assert done.code == 0
    assert "warning: credentials.search is for api.example.com, which egress.allow" in done.out


def test_check_fails_for_a_provider_that_is_not_installed(firecell, path):
    path.write_text('[credentials.it]\nprovider = "valt"\nenv = "KEY"\ndelivery = "env"')
    done = firecell("policy", "check", path)
    assert done.code == 1
    assert "line 2: credentials.it.provider: is not installed. Use vault, or install" in done.err


def test_explain_lists_credentials(firecell, path):
    shown = firecell("policy", "explain").out
    assert "search: static for api.example.com, in SEARCH_KEY, by proxy\n" in shown
    assert "database: vault, in PGUSER PGPASSWORD, by env\n" in shown
    listed = json.loads(firecell("policy", "explain", "--json").out)["policy"]["credentials"]
    assert listed["database"]["env"] == {"PGUSER": "username", "PGPASSWORD": "password"}
    assert listed["search"]["hosts"] == ["api.example.com"]
