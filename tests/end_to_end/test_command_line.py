"""`firecell machine`, as a person uses it, on real machines."""

import json
import subprocess

import pytest

from tests.support.homes import FIRECELL

pytestmark = pytest.mark.slow


@pytest.fixture
def cli(shared_home, tmp_path):
    def run(*arguments, check=True):
        done = shared_home.cli("machine", *arguments, cwd=tmp_path, check=check, input="")
        return done.stdout if check else done

    run("new", "by-hand")
    yield run
    for each in json.loads(run("list", "--json"))["machines"]:
        if each["machine"].startswith("by-hand"):
            run("remove", each["machine"], "-y")


def test_cp_has_the_paths_of_cp_and_the_rules_of_the_tools(cli, tmp_path):
    app = tmp_path / "app"
    app.mkdir()
    for name in ("a", ".env", "b:c"):
        (app / name).write_text("host")
    done = cli("cp", "app", "by-hand:", check=False)
    assert (done.stdout, "skipped: .env (secret)" in done.stderr) == (
        "Copied 2 files, 8 bytes.\n",
        True,
    )
    cli("cp", "app/b:c", "by-hand:~/new/")
    cli("cp", "app/.", "by-hand:/tmp")
    assert cli("exec", "by-hand", "--", "echo guest > app/a; cat new/b:c /tmp/a") == "hosthost"
    assert json.loads(cli("cp", "by-hand:app", ".", "--changed-only", "--json"))["files"] == 1
    assert (app / "a").read_text() == "guest\n"
    (app / "b:c").write_text("mine")
    done = cli("cp", "by-hand:app/a", "app/b:c", check=False)
    assert (done.returncode, "conflict: b:c" in done.stderr, (app / "b:c").read_text()) == (
        1,
        True,
        "mine",
    )
    cli("cp", "by-hand:app/a", "app/b:c", "--overwrite")
    assert (app / "b:c").read_text() == "guest\n"
    cli("exec", "by-hand", "touch app/closed; chmod 0 app/closed")
    done = cli("cp", "by-hand:app", "partly", check=False)
    assert (done.returncode, "skipped: closed (unreadable)" in done.stderr) == (1, True)
    for directory in (".github", ".ssh"):
        (tmp_path / directory).mkdir()
        assert "act on it unasked" in cli("cp", "by-hand:app/a", directory, check=False).stderr
        assert not list((tmp_path / directory).iterdir())


def test_checkpoints_diffs_forks_suspending_and_ports(cli, shared_home):
    cli("exec", "by-hand", "echo one > file")
    cli("checkpoint", "by-hand", "early")
    cli("exec", "by-hand", "echo two > file")
    assert cli("checkpoint", "by-hand") == "early\n"
    assert cli("diff", "by-hand") == "A /home/agent/file\n"
    assert cli("diff", "by-hand", "file", "--since=early").endswith("-one\n+two\n")
    assert cli("fork", "by-hand", "by-hand-copy", "--count=2") == "by-hand-copy-1\nby-hand-copy-2\n"
    assert "--yes" in cli("checkpoint", "by-hand", "early", "--restore", check=False).stderr
    cli("checkpoint", "by-hand", "early", "--restore", "-y")
    cli("checkpoint", "by-hand", "early", "--remove")
    assert cli("suspend", "by-hand", "--hibernate") == "by-hand is hibernated.\n"
    assert cli("resume", "by-hand") == "by-hand is running.\n"
    assert cli("exec", "by-hand", "cat file") == "one\n"
    url = cli("expose", "by-hand", "8000")
    assert cli("expose", "by-hand") == f"8000 {url}"
    cli("expose", "by-hand", "8000", "--close")
    assert cli("expose", "by-hand") == ""
    shared_home.cli("snapshot", "save", "by-hand", "by-hand")
    shared_home.cli("snapshot", "remove", "by-hand")

    asked = {"_FIRECELL_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    asked["COMP_WORDS"] = "firecell machine diff by-hand-"
    completed = subprocess.check_output(FIRECELL, env=shared_home.environment | asked, text=True)
    assert completed.split() == ["by-hand-copy-1", "by-hand-copy-2"]
    cli("remove", "by-hand", "--replace-with=by-hand-copy-2", "-y")
    assert cli("exec", "by-hand", "cat file") == "two\n"
