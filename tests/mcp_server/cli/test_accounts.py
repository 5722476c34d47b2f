"""`firecell token`, `tenant set-policy` and `audit`, none of which needs a daemon."""

import json
import signal
import stat

import pytest

from sandbox_core.audit.log import AuditLog


@pytest.fixture(autouse=True)
def keep_signals(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_tokens_are_listed_and_revoked_and_never_shown_again(firecell, home):
    secret = firecell("token", "create", "acme", "--tool=exec", "--lifetime=2h").out.strip()
    firecell("token", "create", "globex")
    (token,) = json.loads(firecell("token", "list", "--tenant=acme", "--json").out)["tokens"]
    assert (token["tenant"], token["tools"], token["machine"]) == ("acme", ["exec"], None)
    assert token["id"] in firecell("token", "list").out
    assert firecell("token", "revoke", secret).code == 0
    assert "token list" in firecell("token", "revoke", token["id"]).err
    assert [t["tenant"] for t in json.loads(firecell("token", "list", "--json").out)["tokens"]] == [
        "globex"
    ]
    shown = firecell("audit", "--tenant=acme").out
    assert [line.split()[1] for line in shown.splitlines()] == ["token_created", "token_revoked"]
    assert secret not in shown
    assert stat.S_IMODE(home.path.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("token", "create", "../a"), "lower-case"),
        (("token", "create", "a", "--lifetime=soon"), "as in 12h"),
        (("token", "create", "a", "--lifetime=99999d"), "at most"),
        (("token", "create", "a", "--tool=exce"), "one or more of"),
        (("tenant", "set-policy", "a", "absent.toml"), "locked, standard, open"),
        (("tenant", "set-policy", "local", "open"), "on a terminal"),
        (("tenant", "remove", "local", "--yes"), "this host's own"),
        (("audit", "--since=yesterday"), "2h, 7d"),
        (("audit", "--event=exec"), "job_started"),
    ],
)
def test_bad_input_gets_a_remedy_and_changes_nothing(firecell, home, arguments, remedy):
    done = firecell(*arguments)
    assert (done.code != 0, done.out) == (True, "")
    assert remedy in done.err
    assert not home.accounts.exists()
    assert not home.policy("local").exists()


def test_a_bad_policy_never_replaces_a_good_one(firecell, home, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text("[limits]\nmachines = 3\n")
    assert firecell("tenant", "set-policy", "acme", file).code == 0
    file.write_text("[limits]\nmachine = 4\n")
    assert "line 2" in firecell("tenant", "set-policy", "acme", file).err
    assert home.policy("acme").read_text() == "[limits]\nmachines = 3\n"


def test_a_command_that_makes_a_tenant_says_so_and_with_what_policy(firecell):
    assert "new tenant acme, with the policy locked" in (
        firecell("tenant", "set-policy", "acme", "locked").err
    )
    assert "new tenant" not in firecell("token", "create", "acme").err
    made = firecell("token", "create", "acmee")
    assert "new tenant acmee, with the standard policy" in made.err
    assert "If you meant acme, run `firecell tenant remove acmee`" in made.err
    assert len(made.out.split()) == 1
    for again in ("acmee", "local"):
        assert "new tenant" not in firecell("token", "create", again).err


def test_a_file_that_sets_nothing_is_not_put_in_force(firecell, home, tmp_path):
    firecell("tenant", "set-policy", "acme", "locked")
    (file := tmp_path / "mine.toml").write_text("# extends = 'locked'\n")
    assert "sets nothing" in firecell("policy", "check", file).err
    assert "sets nothing" in firecell("tenant", "set-policy", "acme", file).err
    assert home.policy("acme").read_text() == 'extends = "locked"\n'


def test_commands_say_when_a_file_is_not_in_force_and_set_policy_goes_back(
    firecell, home, tmp_path
):
    (file := tmp_path / "mine.toml").write_text('extends = "standard"\nlimits.allow_root = false')
    firecell("tenant", "set-policy", "acme", file)
    home.policy("acme").write_text('extends = "standard"\n')
    assert "lost its last lines" in firecell("policy", "explain", "--tenant=acme").err
    assert "lost its last lines" in (
        firecell("policy", "check", home.policy("acme"), "--tenant=acme").err
    )
    firecell("tenant", "set-policy", "acme", "standard")
    assert "allow_root = true" in firecell("policy", "explain", "--tenant=acme").out


def test_the_log_is_filtered_shown_as_text_and_verified(firecell, home):
    log = AuditLog(home.audit)
    log.append([{"time": "2001-01-01T00:00:00.000Z", "event": "egress", "machine": "old"}])
    log.record("job_started", machine="new", who="token:1", command="a\n\x1b[2K\u202e")

    def machines(*flags):
        return [
            json.loads(line)["machine"]
            for line in firecell("audit", "--json", *flags).out.splitlines()
        ]

    assert machines() == machines("--since=2001-01-01") == ["old", "new"]
    assert (
        machines("--since=1h") == machines("--who=token:1") == machines("--machine=new") == ["new"]
    )
    assert machines("--event=egress") == ["old"]
    assert firecell("audit").out.endswith(' command="a\\n\\u001b[2K\\u202e"\n')
    anchor = json.loads(firecell("audit", "verify", "--json").out)["hash"]
    assert firecell("audit", "verify", f"--anchor={anchor}").code == 0
    (segment,) = log.segments()
    segment.write_bytes(segment.read_bytes().replace(b'"old"', b'"odd"'))
    failed = firecell("audit", "verify")
    assert (failed.code, failed.out) == (1, "FAIL: Record 1 has been changed.\n")
