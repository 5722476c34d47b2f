import re
from pathlib import Path

import pytest

from policies.credentials.providers import BUILT_IN
from policies.credentials.tables import Credential
from policies.network.advice import warnings
from policies.toml_file import BadFileError
from sandbox_core.tenants.policy_file import parse_policy

DOCS = (Path(__file__).parents[3] / "docs" / "providers.md").read_text(encoding="utf-8")
EXAMPLES = {
    re.search(r'provider = "(\w+)"', example)[1]: example
    for example in re.findall(r"```toml\n(\[credentials.*?)```", DOCS, re.DOTALL)
}


def policy_of(text):
    return parse_policy(Path("policy.toml"), text.encode(), local=True).policy


def changed(provider, line="", without=None):
    """The documented example, with `line` last, in place of any line with the same key."""
    keys = (line.partition(" ")[0], without)
    kept = [each for each in EXAMPLES[provider].splitlines() if each.partition(" ")[0] not in keys]
    return "\n".join([*kept, line])


def credential_of(text):
    [credential] = policy_of(text).credentials.values()
    return credential


@pytest.mark.parametrize("provider", ["static", "github_app", "vault", "oauth2"])
def test_documented_example_loads_and_every_key_is_documented(provider):
    assert type(credential_of(EXAMPLES[provider])) is BUILT_IN[provider]
    for key in BUILT_IN[provider].model_fields.keys() - Credential.model_fields.keys():
        assert f"\n| `{key}` |" in DOCS


@pytest.mark.parametrize(
    ("provider", "line", "without", "expected"),
    [
        ("static", 'from_fil = "/hunter2"', "from_command", "Did you mean from_file?"),
        (
            "static",
            'zzz = "hunter2"',
            None,
            "one of: delivery, env, from_command, from_env, from_f",
        ),
        ("static", 'token = "hunter2"', "from_command", "a policy holds no secret"),
        ("static", 'from_command = "echo hunter2"', None, 'must be a list. Write ["program"'),
        ("static", 'from_command = ["echo hunter2"]', None, "no shell is involved"),
        ("static", "from_command = []", None, "names no program"),
        ("static", 'from_env = "$hunter2"', "from_command", "with no $"),
        ("static", 'from_file = "~/hunter2"', "from_command", "absolute path"),
        ("static", 'provder = "static"', "provider", "Did you mean provider?"),
        ("static", 'provider = "hunter2"', None, "is not a built-in provider. Use one of static"),
        ("github_app", 'provider = "github"', None, "Did you mean github_app?"),
        ("vault", 'provider = "Vault"', None, "Did you mean vault?"),
        ("acme", 'host = ["example.com"]', None, "Did you mean hosts?"),
        ("github_app", 'private_key = "hunter2"', None, 'Write private_key = { from_file = "'),
        ("github_app", 'private_key = { file = "/hunter2" }', None, "Did you mean from_file?"),
        ("github_app", "repositories = []", None, "would grant all"),
        ("github_app", "permissions = {}", None, "would grant all"),
        ("github_app", 'repositories = ["hunter2/widgets"]', None, "without its owner"),
        ("github_app", 'permissions = { contents = "hunter2" }', None, "'read', 'write' or"),
        ("github_app", "app_id = true", None, "is not an app's ID"),
        ("vault", 'token = "hunter2"', None, 'Write token = { from_file = "'),
        ("vault", 'token = { from_command = "hunter2" }', None, "must be a list"),
        ("vault", "token = {}", None, "Give one of from_file"),
        ("vault", 'path = "/v1/hunter2"', None, "without /v1/"),
        ("vault", 'path = "kv/../hunter2"', None, "is not a path in Vault"),
        ("vault", 'url = "https://example.com/?hunter2"', None, "has a query"),
        ("oauth2", 'client_secret = "hunter2"', None, "Write client_secret = {"),
        ("oauth2", 'scope = ["hunter2"]', "scopes", "Did you mean scopes?"),
        ("oauth2", 'scopes = ["read hunter2"]', None, "one in each entry"),
        ("oauth2", 'token_url = "https://me:hunter2@example.com"', None, "password"),
        ("oauth2", 'token_url = "http://example.com/hunter2"', None, "unencrypted"),
        ("oauth2", 'token_url = "http://127.0.0.1.example.com"', None, "unencrypted"),
        ("oauth2", 'token_url = "example.com/hunter2"', None, "not a web URL"),
        ("oauth2", 'token_url = "https://example.com:hunter2"', None, "not a web URL"),
    ],
)
def test_mistake_is_traced_to_its_line_and_not_quoted(provider, line, without, expected):
    text = changed(provider, line, without)
    with pytest.raises(BadFileError, match=re.escape(expected)) as caught:
        policy_of(text)
    assert caught.value.line == len(text.splitlines())
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (changed("static", 'delivery = "env"', "headers"), "nothing revokes"),
        (changed("static", without="provider"), "provider: missing"),
        (changed("github_app", without="permissions"), "permissions: missing"),
        (changed("github_app", 'api_url = "https://git.example.com/api/v3"'), "has no hosts"),
        ('[credentials]\nprovider = "static"', "[credentials.NAME]"),
        ('[[egress.rules]]\nhosts = "example.com"', "Did you mean host?"),
    ],
)
def test_mistake_of_a_whole_table(text, expected):
    with pytest.raises(BadFileError, match=re.escape(expected)):
        policy_of(text)


@pytest.mark.parametrize("url", ["http://localhost:8200", "http://127.0.0.1", "http://[::1]:8200"])
def test_plain_http_to_loopback(url):
    assert credential_of(changed("vault", f'url = "{url}/"')).url == url


def test_github_by_default_serves_git_the_api_release_uploads_and_raw_files():
    hosts = ("github.com", "api.github.com", "uploads.github.com", "raw.githubusercontent.com")
    assert credential_of(EXAMPLES["github_app"]).hosts == hosts
    assert credential_of(changed("github_app", 'hosts = ["github.com"]')).hosts == ("github.com",)


@pytest.mark.parametrize(
    ("provider", "request_line", "mints"),
    [
        ("github_app", "POST /repos/o/r/actions/runners/registration-token", True),
        ("github_app", "POST /api/v3/orgs/o/actions/runners/generate-jitconfig", True),
        ("github_app", "POST /repos/o/r/keys", True),
        ("github_app", "POST //Repos/o/r/%4Beys/", True),
        ("github_app", "POST /repos/o/r/x/../%256beys;a", True),
        ("github_app", "POST /repositories/7/keys", True),
        ("github_app", "PUT /repos/o/r/collaborators/someone", True),
        ("github_app", "GET /repos/o/r/keys", False),
        ("github_app", "PUT /repos/o/r/contents/keys", False),
        ("github_app", "POST /repos/o/keys/pulls", False),
        ("github_app", "POST /o/keys.git/git-receive-pack", False),
        ("vault", "POST /v1/auth/token/create", True),
        ("vault", "PUT /v1/team/auth/token//create-orphan", True),
        ("vault", "POST /v1/auth/token/create/role", True),
        ("vault", "POST /v1/auth/approle/role/r/secret-id", True),
        ("vault", "GET /v1/auth/token/lookup-self", False),
        ("vault", "GET /v1/secret/data/login", False),
        ("oauth2", "POST /OAuth//%74oken/", True),
        ("oauth2", "POST /oauth/tokens", False),
        ("static", "POST /oauth/token", False),
    ],
)
def test_requests_that_would_trade_a_credential(provider, request_line, mints):
    assert credential_of(EXAMPLES[provider]).mints(*request_line.split()) == mints


@pytest.mark.parametrize(
    ("egress", "expected"),
    [
        ('allow = ["api.example.com"]', []),
        ('allow = ["*.example.com:443"]', []),
        ('allow = ["api.example.com:8443"]', ["opens no egress"]),
        ('allow = ["@github"]', ["opens no egress"]),
        (
            'allow = ["*.example.com"]\nrules = [{ host = "*.example.com", passthrough = true }]',
            ["unread", "ends its TLS regardless"],
        ),
    ],
)
def test_warnings(egress, expected):
    found = warnings(policy_of(f"[egress]\n{egress}\n{EXAMPLES['static']}"))
    assert all(part in warning for part, warning in zip(expected, found, strict=True))
