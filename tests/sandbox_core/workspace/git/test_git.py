"""Our reading of git's files, checked against git's own."""

import os
import random
import subprocess
import time

import pytest

from sandbox_core.workspace import Workspace
from sandbox_core.workspace.git.config import scrub_config, scrubber_for

pytestmark = pytest.mark.anyio


def git(directory, *arguments, stdin=None):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", directory, *arguments]
    return subprocess.run(
        command, env=environment, input=stdin, capture_output=True, check=True
    ).stdout.decode()


@pytest.mark.parametrize("seed", range(30))
async def test_the_same_files_are_ignored_as_by_git(guest, workspace, write, seed):
    rng = random.Random(seed)
    globs = ["a", "b", "x.log", "*", "**", "*.log", "?", "[ab]", "[!a]*", "[[:digit:]]", "[z-a]"]

    def pattern():
        middle = "/".join(rng.choices(globs, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!", "/", "!/"]) + middle + rng.choice(["", "", "/", " ", "\r"])

    git(workspace, "init", "--template=")
    for directory in ("", "a/", "b/", "a/a/", "a/b/", "a/b/a/"):
        for name in ("x.log", "c", "1", "long"):
            write(directory + name)
    for path in (".git/info/exclude", ".gitignore", "a/.gitignore", "a/b/.gitignore"):
        write(path, "".join(f"{pattern()}\n" for _ in range(3)).encode())
    await guest.copy_in(exclude=[".git"])
    assert (
        sorted(guest.received()) == git(workspace, "ls-files", "-o", "--exclude-standard").split()
    )


@pytest.mark.parametrize(
    "secret",
    [
        '[remote "b"]\n\turl = https://me:SECRET@example.com/a.git',
        '[remote "b"]\n\tpushurl = "https://SECRET@example.com/a.git"',
        '[remote "b"]\n\turl = https://me:SEC@R/SECRET@example.com/a.git',
        '[remote "b"]\n\turl = https://me:SECRET\\\n@example.com/a.git',
        '[remote "b"]\n\turl = https://example.com/a.git?token=SECRET',
        '[remote "b"]\n\tproxy = me:SECRET@example.com:3128',
        '[submodule "b"] url = ssh://me:SECRET@example.com/a.git',
        '[http "https://example.com/"]\n\tExtraHeader = AUTHORIZATION: basic \\\nSECRET',
        '[credential]\n\thelper = "!f() { echo password=SECRET; }; f"',
        '[url "https://SECRET@example.com/"]\n\tinsteadOf = https://example.com/',
        "[core]\n\taskPass = echo SECRET",
        "[some-tool]\n\tlogin = SECRET",
        "# extraheader = SECRET",
    ],
)
def test_credentials_are_taken_out_of_a_config(tmp_path, secret):
    plain = '[core]\n\tbare = false\n[remote "a"]\n\turl = ssh://git@example.com/a.git\n'
    scrubbed = scrub_config(f"{plain}{secret}\n[user]\n\tname = A B\n".encode())
    assert b"SECRET" not in scrubbed
    settings = git(tmp_path, "config", "--file=-", "--list", stdin=scrubbed).splitlines()
    assert settings[:2] == ["core.bare=false", "remote.a.url=ssh://git@example.com/a.git"]
    assert settings[-1] == "user.name=A B"
    assert scrub_config(plain.encode()) == plain.encode()


@pytest.mark.parametrize(
    ("path", "scrubbed"),
    [
        *((p, True) for p in (".git/config", ".git/modules/a/config", ".git/config.old")),
        *((p, True) for p in (".git/logs/HEAD", ".git/FETCH_HEAD", ".gitmodules", "a.git/config")),
        *((p, False) for p in ("config", "logs/a", ".git/objects/ab/cd")),
    ],
)
def test_which_files_are_scrubbed(path, scrubbed):
    assert (scrubber_for(tuple(path.split("/")), b"[core]\n") is not None) == scrubbed


async def test_source_that_quotes_a_config_is_copied_as_it_is(guest, write):
    config = b"[core]\n\trepositoryformatversion = 0\n[http]\n\textraheader = SECRET\n"
    source = b"package git\nconst sample = `\n" + config + b"`\n"
    write("config_test.go", source)
    write("bare/config", b"# A comment\n\n" + config)
    await guest.copy_in()
    assert guest.received()["config_test.go"] == source
    assert b"SECRET" not in guest.received()["bare/config"]


@pytest.mark.parametrize(
    ("path", "start", "unit"),
    [
        ("config.txt", b"", b"\n"),
        ("config.txt", b"[a]", b"\n"),
        ("a.git/config", b"", b"\n"),
        ("a.git/config", b"[", b"a"),
        ("FETCH_HEAD", b"", b"://a:"),
        ("FETCH_HEAD", b"@", b"://a:"),
    ],
)
async def test_no_file_makes_scrubbing_slow(guest, write, path, start, unit):
    write(path, start + unit * 50_000)
    started = time.process_time()
    assert (await guest.copy_in()).files == 1
    assert time.process_time() - started < 2


@pytest.mark.parametrize("layout", ["worktree", "part of a work tree", "included", "global"])
async def test_hooks_are_protected_wherever_the_setting_is(
    guest, tmp_path_factory, monkeypatch, layout
):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    project = main = home / "main"
    git(home, "init", "--template=", "main")
    if layout == "worktree":
        git(main, "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-ma")
        git(main, "worktree", "add", project := home / "linked")
        git(main, "config", "core.hooksPath", "ci")
    elif layout == "part of a work tree":
        (project := main / "web").mkdir()
        git(main, "config", "core.hooksPath", "web/ci")
    elif layout == "included":
        git(main, "config", "include.path", "../common")
        (main / "common").write_text("[core]\nhooksPath = ci\n[include]\npath = ../main/common\n")
    else:
        (home / ".gitconfig").write_text("[core]\nhooksPath = ci\n")
    guest.workspace = Workspace(guest, project, [])
    guest.tree = {"ci": {"pre-commit": b"guest"}, "main.py": b"guest"}
    result = await guest.copy_out()
    assert (result.skipped, result.files) == (["ci/ (protected)"], 1)
