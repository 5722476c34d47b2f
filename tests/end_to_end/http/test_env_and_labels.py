"""What a machine is created with, besides its size and its network."""

import json

import pytest

from tests.support.hosted import audit, eventually, refusal, set_policy

pytestmark = pytest.mark.slow


def found(client, **labels):
    listed = client.get("/v1/machines", params={"labels": json.dumps(labels)})
    return [each["machine"] for each in listed.json()["machines"]]


def test_env_is_the_default_of_commands_in_forks_and_snapshots_too(served, acme):
    env = {"WORD": "it's $private\n", "LANG": "C", "EMPTY": ""}
    machine = acme.create("first", env=env)
    show = 'printf %s "$WORD|$LANG|${EMPTY-unset}"'
    assert acme.run(machine, show) == "it's $private\n|C|"
    assert acme.run(machine, show, env={"WORD": "own"}) == "own|C|"
    acme.run(machine, "export WORD=shell", shell="one")
    assert acme.run(machine, show, shell="one") == "shell|C|"

    acme.ok("POST", f"{machine}/forks", name="second")
    acme.ok("POST", f"{machine}/snapshots", name="saved")
    later = acme.create(from_snapshot="saved", env={"LANG": "POSIX"})
    assert acme.run("/v1/machines/second", show) == "it's $private\n|C|"
    assert acme.run(later, show) == "it's $private\n|POSIX|"
    assert acme.run(acme.create(), show) == "|C.UTF-8|unset"

    eventually(lambda: audit(served.sandbox, tenant="acme", operation="save_snapshot"))
    assert "$private" not in json.dumps([audit(served.sandbox), acme.ok("GET", "/v1/machines")])


def test_the_command_line_gives_env_and_labels(served, acme):
    new = ("machine", "new", "one", "--tenant=acme")
    assert "team=search" in served.sandbox.cli(*new, "--label=team", check=False).stderr
    served.sandbox.cli(*new, "--env=A=b=c", "--env=B=", "--label=team=a b")
    assert acme.run("/v1/machines/one", "echo $A ${B-unset}") == "b=c\n"
    assert found(acme, team="a b") == ["one"]


def test_env_breaks_neither_the_proxy_nor_a_credential_silently(served, acme, tmp_path):
    refused = acme.post("/v1/machines", json={"env": {"SSL_CERT_FILE": "/dev/null"}})
    assert refusal(refused) == (400, "invalid_argument")
    assert "SSL_CERT_FILE" in refused.text

    (tmp_path / "key").write_text("a-secret-of-some-length")
    (tmp_path / "key").chmod(0o600)
    offer = f'provider = "static"\nfrom_file = "{tmp_path}/key"\nenv = "KEY"'
    hosts = '["example.com"]'
    more = f"[egress]\nallow = {hosts}\n[credentials.api]\nhosts = {hosts}\n{offer}"
    set_policy(served.sandbox, "acme", more=more)
    size = {"memory_mib": 256, "disk_gib": 1}
    made = acme.ok("POST", "/v1/machines", env={"KEY": "mine"}, egress=["example.com"], **size)
    assert any("credential `api` gets its KEY" in note for note in made["notes"])
    machine = f"/v1/machines/{made['machine']}"
    assert acme.run(machine, "echo $KEY") == "mine\n"
    acme.run(machine, "[[ $KEY && $KEY != mine ]]", credentials=["api"])


@pytest.mark.anyio
async def test_labels_are_exact_for_programs_and_sanitized_for_models(served, acme, globex):
    labels = {"team": "search", "ünï code&=": "a\u202e\nb"}
    machine = acme.create("first", labels=labels)
    acme.ok("POST", f"{machine}/forks", name="second")
    acme.ok("POST", f"{machine}/snapshots", name="saved")
    acme.create("third", from_snapshot="saved")
    first, second = acme.ok("GET", machine), acme.ok("GET", "/v1/machines/second")
    assert first["labels"] == second["labels"] == labels
    assert first["created_at"] < second["created_at"]
    assert found(acme, **labels) == found(acme, team="search") == ["first", "second"]
    assert found(acme) == ["first", "second", "third"]
    assert found(acme, team="search", other="") == found(globex, team="search") == []

    flags = ("--tenant=acme", "--label=team=search", "--json")
    listed = json.loads(served.sandbox.cli("machine", "list", *flags).stdout)
    assert [each["labels"] for each in listed["machines"]] == [labels] * 2
    async with served.mcp(acme.token) as tools:
        shown, _ = (await tools.call("list_machines", labels={"team": "search"}))["machines"]
    assert shown["labels"].keys() == labels.keys()
    assert shown["labels"]["ünï code&="].isprintable()


@pytest.mark.parametrize(
    "given",
    [
        {"labels": {"": "a"}},
        {"labels": {"k" * 129: "a"}},
        {"labels": {"key": "v" * 9000}},
        {"labels": {str(n): "" for n in range(65)}},
        {"labels": {"key": 1}},
        {"env": {"1A": "a"}},
        {"env": {"A": "\0"}},
    ],
)
def test_bad_env_and_labels_are_refused(acme, given):
    assert refusal(acme.post("/v1/machines", json=given)) == (400, "invalid_argument")


def test_a_filter_must_be_a_json_object(acme):
    for text in ("team=search", "[]"):
        assert refusal(acme.get("/v1/machines", params={"labels": text}))[0] == 400
