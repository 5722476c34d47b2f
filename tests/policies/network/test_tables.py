import codecs
import re

import pytest

from policies.toml_file import BadFileError

CLEAN = """\
[egress]
allow = ["@pip", "api.example.com", "*.xn--fa-hia.example"]

[[egress.rules]]
host = "api.example.com"
methods = ["GET"]
paths = ["/v1/*"]

[networks]
allow = ["db"]

[upstream]
pin = { "api.example.com" = "127.0.0.1:8443" }
"""


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n", 5),
        CLEAN.replace("\n", " # для, 設定 ✅\n"),
        CLEAN.replace("\n", " \t\n  ").strip(),
        CLEAN.replace("api.example.com", "API.Example.COM"),
        CLEAN.replace("api.example.com", "api.example.com."),
        CLEAN.replace("api.example.com", "https://api.example.com/"),
        CLEAN.replace("api.example.com", " api.example.com\u00a0"),
        CLEAN.replace("xn--fa-hia", "Faß"),
        CLEAN.replace("api.example.com", "\uff41\uff50\uff49\u3002example.com"),
        CLEAN.replace("@pip", " @PIP").replace("GET", "get ").replace('"db"', '" DB"'),
    ],
    ids=[
        *("bom", "utf-16", "crlf", "mixed-ends", "comments", "blanks", "case", "dot", "url"),
        *("spaces", "idn", "full-width", "words"),
    ],
)
def test_file_as_people_save_it_means_the_same(policy_of, saved):
    assert policy_of(saved) == policy_of(CLEAN) != policy_of()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            'allow = ["@pip"',
            'alow = ["@pip"',
            "line 2: egress.alow: unknown key. Did you mean allow?",
        ),
        ("[egress]", "```toml\n[egress]", "line 1: unexpected backtick"),
        ("host =", "host\u00a0=", "line 5: unexpected NO-BREAK SPACE"),
        ('"db"', "\u201cdb\u201d", "line 10: allow: unexpected LEFT DOUBLE QUOTATION"),
        ("[egress]", '[egress]\nask = "false"', "line 2: egress.ask: cannot be text"),
        ("[egress]", "[Egress]", "line 1: Egress: unknown key. Did you mean egress?"),
        ("methods", "method", "line 6: egress.rules[0].method: unknown key. Did you mean methods?"),
        ("egress.rules", "egress.rule", "line 4: egress.rule: unknown key. Did you mean rules?"),
        ("[[egress.rules]]", "[egress.rules]", "line 4: egress.rules: cannot be a table"),
        ('host = "api.example.com"', "", "line 4: egress.rules[0].host: missing"),
        ('"@pip", ', '\n"@pip",\n"@pypi",\n', "line 4: egress.allow[1]: is not a preset"),
        ("@pip", "", "line 2: egress.allow[0]: is not a host name"),
        ("@pip", "https://example.com/v1", "line 2: egress.allow[0]: has a path"),
        (
            "@pip",
            "https://me:hunter2@example.com",
            "egress.allow[0]: holds a user name or password",
        ),
        ("@pip", "a.example.com, b.example.com", "egress.allow[0]: holds a space or a comma"),
        ("@pip", "0x7f.1", "egress.allow[0]: is not a plain IPv4 address"),
        ("@pip", "2130706433", "egress.allow[0]: is not a plain IPv4 address"),
        ("@pip", "*:25", "egress.allow[0]: would open a mail port"),
        ('["GET"]', '"GET"', "line 6: egress.rules[0].methods: cannot be text"),
        ("GET", "GET, POST", "line 6: egress.rules[0].methods[0]: is not an HTTP method"),
        ("/v1/*", "v1/*", "line 7: egress.rules[0].paths[0]: is not a path"),
        ("/v1/*", "/v1/../*", "line 7: egress.rules[0].paths[0]: is not a path"),
        ("/v1/*", "/v1?a=b", "line 7: egress.rules[0].paths[0]: is not a path"),
        ('methods = ["GET"]', "passthrough = true", "line 4: egress.rules[0]: passes TLS through"),
        ('"db"', '"my db"', "line 10: networks.allow[0]: is not a network's name"),
        (
            "127.0.0.1:8443",
            "*.example.com",
            'line 13: upstream.pin."api.example.com": cannot be a wildcard',
        ),
        ('{ "api.example.com"', '{ "a b"', 'line 13: upstream.pin."a b": holds a space'),
        (
            '{ "api.example.com"',
            "{ api.example.com",
            "line 13: upstream.pin.api: cannot be a table, which is how TOML reads",
        ),
        (" }", ', "API.example.com" = "10.0.0.1" }', "line 13: upstream.pin: names one host twice"),
        (
            "[upstream]",
            '[upstream]\nca_file = "~/ca.pem"',
            "line 13: upstream.ca_file: must be an absolute",
        ),
        (
            "[egress]",
            "[egress]\nmax_connections = 0",
            "line 2: egress.max_connections: must be greater",
        ),
    ],
)
def test_mistake_is_named_with_its_line(policy_of, old, new, expected):
    with pytest.raises(BadFileError) as caught:
        policy_of(CLEAN.replace(old, new).replace("\n", "\r\n"))
    assert expected in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("key", [*re.finditer(r"(?m)^\[*([a-z.]+)", CLEAN)], ids=lambda key: key[1])
def test_no_misspelt_key_is_ignored(policy_of, key):
    line, name = CLEAN.count("\n", 0, key.start()) + 1, key[1].rpartition(".")[2]
    with pytest.raises(BadFileError, match=rf"line {line}: .*unknown key. Did you mean {name}\?"):
        policy_of(f"{CLEAN[: key.end()]}x{CLEAN[key.end() :]}")


def test_decomposed_accent_is_the_same_name(policy_of):
    allow = policy_of('egress.allow = ["bücher.example", "bu\u0308cher.example"]').egress.allow
    assert set(allow) == {"xn--bcher-kva.example"}


def test_lists_replace_and_tables_merge(policy_of):
    egress = policy_of('egress.allow = ["example.com"]').egress
    assert egress == policy_of().egress.model_copy(update={"allow": ("example.com",)})


def test_other_tenant_has_ask_ingress_and_logins_only_if_its_file_says_so(policy_of):
    silent = policy_of(CLEAN, local=False)
    assert (silent.egress.ask, silent.ingress.allow) == (False, False)
    assert silent.upstream.mirror_logins == ()
    logins = "upstream.mirror_logins = ['@apt', '@cargo', '@go', '@maven', '@npm', ' @PIP']"
    assert (
        policy_of(f"egress.ask = true\ningress.allow = true\n{logins}", local=False) == policy_of()
    )
