import base64
import json

import pytest

from policies.network.presets import HOST_LOOPBACK

POLICY = """\
[egress]
allow = ["@github", "@pip", "*.example.com", "db.example.com:5432", "10.0.0.1", "10.0.0.2"]
rules = [
  { host = "api.example.com", methods = ["GET"], paths = ["/v1/*"] },
  { host = "raw.example.com", passthrough = true },
]
[networks]
allow = ["backend"]
[upstream]
pin = { "db.example.com:5432" = "127.0.0.1:15432", "10.0.0.2" = "10.0.0.2" }
"""
ALLOW = "firecell policy allow"


@pytest.fixture
def explain(firecell, home):
    home.policy("local").write_text(POLICY)

    def run(*arguments):
        done = firecell("policy", "explain", *arguments, "--json")
        report = json.loads(done.out)
        assert done.code == (0 if report.get("allowed", True) else 1)
        return report

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("A.Example.com.", {"entry": "*.example.com", "tls": "terminated", "any_protocol": False}),
        ("http://a.example.com", {"port": 80, "request": None}),
        ("raw.example.com", {"tls": "passed through"}),
        ("postgres://db.example.com:5432/app", {"any_protocol": True, "pin": "127.0.0.1:15432"}),
        (
            "https://api.example.com/v1/é?a#b",
            {"request": "GET /v1/%C3%A9", "rules": ["api.example.com: GET on /v1/*"]},
        ),
        (
            "github.com",
            {"entry": None, "presets": {"@github": ["https://github.com/ (also git fetch)"]}},
        ),
        ("10.0.0.2", {"pin": "10.0.0.2:443"}),
    ],
)
def test_allowed_host_is_shown_with_what_decides_it(explain, arguments, expected):
    assert explain(*arguments.split()).items() >= {"allowed": True, **expected}.items()


@pytest.mark.parametrize(
    ("arguments", "rule", "command"),
    [
        ("example.com", "beyond egress.allow", f"{ALLOW} example.com"),
        ("a.example.com:25", "mail port", f"{ALLOW} a.example.com:25"),
        ("https://github.com/a/b --method post", "read-only", f"{ALLOW} github.com"),
        ("example.org --tenant acme", "beyond", f"{ALLOW} --tenant acme example.org"),
        ("https://api.example.com/v1/a --method PUT", "egress.rules", None),
        ("https://api.example.com/v1/../a", "egress.rules", None),
        ("wss://a.example.com", "WebSocket", None),
        ("10.0.0.1", "private address", None),
    ],
)
def test_refused_host_is_shown_with_a_command_only_if_that_helps(explain, arguments, rule, command):
    report = explain(*arguments.split())
    assert (report["allowed"], report["command"]) == (False, command)
    assert rule in report["refused_by"]


def test_preset_is_suggested_before_the_host_itself(explain, home):
    home.policy("local").write_text('extends = "locked"')
    assert explain("github.com")["command"] == f"{ALLOW} @github"


def test_star_passes_tls_through_unless_the_machine_names_the_host(explain, home):
    home.policy("local").write_text('extends = "open"')
    report = explain("example.com")
    assert (report["entry"], report["tls"]) == ("*", "passed through")
    assert "terminated for a machine whose egress names the host" in report["notes"][0]


def test_file_hosts_are_looked_up_only_when_they_matter(explain, home, index):
    mirror = f"http://{HOST_LOOPBACK}:{index.server_port}"
    for arguments in (["github.com"], ["a.example.com"], [f"{mirror}/pypi/a"]):
        assert explain(*arguments)["allowed"]
    assert not explain(f"{mirror}/files/a", "--method", "PUT")["allowed"]
    assert index.paths == []
    assert list(explain(f"{mirror}/files/a")["presets"]) == ["@pip"]
    assert not explain(f"{mirror}/admin/a")["allowed"]

    index.paths.clear()
    home.policy("local").write_text('extends = "locked"')
    assert not explain("example.com")["allowed"]
    assert index.paths == []


def test_whole_policy_is_shown(firecell, explain, home, index):
    text = firecell("policy", "explain").out
    for part in (
        f"{home.policy('local')}, which extends standard",
        "api.example.com: GET on /v1/*",
        "db.example.com:5432 -> 127.0.0.1:15432",
        "max_upload_mib = 1024",
        "backend",
        f"http://{HOST_LOOPBACK}:{index.server_port}/files/",
        "not in the ceiling",
        "problem: The base image is not built yet",
        "raw.example.com through unread",
    ):
        assert part in text
    other = explain("--tenant", "acme")
    assert (other["file"], other["policy"]["egress"]["ask"]) == (None, False)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_no_password_or_token_is_printed(firecell, home, index, flags):
    origin = f"http://me:hunter2@127.0.0.1:{index.server_port}"
    home.config.write_text(
        f'pip_index = "{origin}/hunter2hunter2hunter2/simple"\nnpm_registry = "{origin}/npm"\n'
        f'upstream_proxy = "{origin}"\n'
    )
    url = f"http://{HOST_LOOPBACK}:{index.server_port}/npm/a?token=hunter2"
    whole, one = (firecell("policy", "explain", *each, *flags).out for each in ([], [url]))
    assert f"127.0.0.1:{index.server_port} (firecell signs in)" in whole
    for text in (whole, one):
        assert "the proxy signs in" in text
        assert "hunter2" not in text
        assert base64.b64encode(b"me:hunter2").decode() not in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["*.example.com"], "Name one host"),
        (["@pip"], "is a preset"),
        ([""], "is not a host name"),
        (["https://me:hunter2@example.com/"], "user name or password"),
        (["example.com", "--method", "GET /"], "not an HTTP method"),
        (["--method", "GET"], "give a host"),
    ],
)
def test_bad_question_gets_no_answer(firecell, arguments, cause):
    done = firecell("policy", "explain", *arguments)
    assert (bool(done.code), done.out) == (True, "")
    assert cause in done.err
    assert "hunter2" not in done.err


def test_bad_file_is_not_explained_as_standard(firecell, home):
    assert firecell("policy", "explain", "github.com").code == 0
    home.policy("local").write_text("egress.alow = []")
    done = firecell("policy", "explain", "github.com")
    assert (done.code, done.out) == (1, "")
    assert "line 1: egress.alow" in done.err


@pytest.mark.parametrize(
    ("host", "note"),
    [
        ("example.com", "The entry *.example.com is for subdomains only."),
        ("a.example.com:22", "The entry *.example.com is for ports 80 and 443 only."),
        ("db.example.com:5433", "The entry db.example.com:5432 is for port 5432 only."),
    ],
)
def test_refusal_names_an_entry_that_nearly_matches(explain, host, note):
    assert note in explain(host)["notes"]


def test_a_preset_of_the_operators_is_shown_and_suggested(explain, home):
    own = '[presets.gems]\nurls = ["https://gems.test/ours/"]\n'
    home.policy("local").write_text(own)
    assert explain()["presets"]["@gems"]["allowed"] is False
    assert explain("https://gems.test/ours/a")["command"] == f"{ALLOW} @gems"
    home.policy("local").write_text(f'[egress]\nallow = ["@gems"]\n{own}')
    assert explain("https://gems.test/ours/a")["presets"] == {"@gems": ["https://gems.test/ours/"]}
    assert not explain("https://gems.test/theirs/a")["allowed"]
