"""What neither a guest nor a misled model can reach."""

import os
import sys
from pathlib import Path

import pytest

from sandbox_core.workspace import Workspace, protection

pytestmark = pytest.mark.anyio


def tree_of(*paths):
    tree = {}
    for path in paths:
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = b"guest"
    return tree


async def assert_protected(guest, workspace, path, allowed="src/main.py"):
    guest.tree = tree_of(path, allowed)
    result = await guest.copy_out(overwrite=True)
    assert (result.files, len(result.skipped)) == (1, 1)
    assert (workspace / allowed).read_bytes() == b"guest"
    direct = guest.copy_out(path, source=f"/guest/{allowed}", overwrite=True)
    assert await guest.refusal(direct) in ("policy_denied", "invalid_argument")
    assert not (workspace / path).exists() or (workspace / path).read_bytes() == b"host"


@pytest.mark.parametrize(
    "path",
    [
        *(".git/hooks/pre-commit", "a/b/.git/config", "a/.git", "bare/HEAD", ".gitmodules"),
        *(".GIT/config", ".g\u200cit/config", ".git./config", ".git::$DATA/x", "GIT~1/config"),
        *(".mcp.json", ".claude/settings.json", "CLAUDE.md", ".cursor/mcp.json", ".vſcode/a"),
        *(".vscode/tasks.json", ".envrc", ".env", ".github/workflows/ci.yml", ".gitlab-ci.yml"),
        *("env/pyvenv.cfg", "src/__pycache__/main.pyc", "node_modules/.bin/eslint"),
        *("state/firecell/policy.toml", "STATE/Firecell/policy.toml"),
    ],
)
async def test_what_the_host_would_run_is_never_written(guest, workspace, path):
    await assert_protected(guest, workspace, path)


async def test_lookalikes_are_written(guest):
    paths = [".gitignore", ".gitattributes", ".env.example", "head/a", "a.txt~", "my.git/README"]
    guest.tree = tree_of(*paths)
    assert (await guest.copy_out()).files == len(paths)


@pytest.mark.parametrize(
    ("marker", "path"),
    [("env/pyvenv.cfg", "env/bin/python"), ("bare/HEAD", "bare/hooks/update")],
)
async def test_a_virtualenv_or_repository_of_any_name(guest, workspace, write, marker, path):
    write(marker)
    await assert_protected(guest, workspace, path, allowed="other/" + path.partition("/")[2])


@pytest.mark.parametrize("path", ["ci/hooks/pre-push", "common.gitconf", "lint.sh", "real/a.json"])
async def test_what_the_users_own_settings_point_to(guest, workspace, write, path):
    write(".git/config", b'[core]\nhooksPath = "ci/hooks"\n[include]\npath = ../common.gitconf\n')
    write(".git/hooks/README")
    (workspace / ".git/hooks/pre-commit").symlink_to("../../lint.sh")
    (workspace / ".claude").symlink_to("real")
    await assert_protected(guest, workspace, path)


async def test_what_a_link_among_the_users_settings_points_to(guest, workspace, write):
    write(".claude/skills/other/SKILL.md")
    write("node_modules/.package-lock.json")
    (workspace / ".claude/skills/deploy").symlink_to("../../skills/deploy")
    (workspace / "node_modules/own").symlink_to("../packages/own")
    await assert_protected(guest, workspace, "skills/deploy/SKILL.md", "packages/own/index.js")


async def test_a_link_on_the_way_to_a_protected_place_is_kept(guest, workspace):
    (workspace / ".claude").symlink_to("hop/claude")
    (workspace / "hop").symlink_to("real")
    guest.tree = {"hop": "evil", "state": "evil", "other": "evil"}
    result = await guest.copy_out(overwrite=True)
    assert (result.skipped, result.files) == (["hop (protected)", "state (protected)"], 1)


@pytest.mark.parametrize(
    "path", ["tools/git", "python/lib/os.py", "policies/x.py", "uvloop.py", "uvloop/__init__.py"]
)
async def test_firecells_own_code_and_programs(guest, workspace, monkeypatch, path):
    monkeypatch.setenv("PATH", f"{workspace}/tools:{workspace}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "prefix", f"{workspace}/python")
    monkeypatch.setattr(protection, "CODE_ROOT", workspace)
    await assert_protected(guest, workspace, path)


@pytest.mark.parametrize("path", ["..", "../outside", "/", "exit", "exit/new", "state/firecell/a"])
async def test_no_path_leaves_the_workspace(guest, workspace, write, path):
    write("inside/a")
    (workspace / "exit").symlink_to("../outside")
    (workspace / "alias").symlink_to("inside")
    assert await guest.refusal(guest.copy_in(path)) == "policy_denied"
    assert await guest.refusal(guest.copy_out(path)) == "policy_denied"
    for allowed in ("alias", "inside/../inside", f"{workspace}/inside"):
        assert (await guest.copy_in(allowed)).files == 1
        await guest.copy_out(allowed)


async def test_a_link_does_not_hide_what_a_path_is(guest, workspace, write):
    write(".env")
    write(".git/HEAD")
    (workspace / "notes").symlink_to(".env")
    (workspace / "docs").symlink_to(".git")
    assert await guest.refusal(guest.copy_in("notes")) == "policy_denied"
    assert await guest.refusal(guest.copy_out("docs/hooks")) == "policy_denied"


async def test_a_link_that_appears_during_copy_in_is_not_followed(guest, workspace, write):
    async def race(request, answer):
        if not (workspace / "z").is_symlink():
            (workspace / "z").rename(workspace / "moved")
            (workspace / "z").symlink_to(".ssh")
        return answer

    write("large", bytes(4 * 1024 * 1024))
    write("z/a")
    write(".ssh/a", b"secret")
    guest.script["put_files"] = race
    assert await guest.refusal(guest.copy_in()) == "not_ready"
    assert list(guest.received()) == ["large"]


async def test_no_argument_sends_a_secret(guest, write):
    secrets = [".env", "a/.ENV.local", "id_ed25519", ".aws/config", "a.key", "state/firecell/key"]
    secrets += ["prod.env", ".env.js", "kubeconfig/prod"]
    others = [".env.example", "id_ed25519.pub", "key.py"]
    others += ["go.env", "id_rsa_test.go", "kubeconfig/load.go"]
    for path in secrets + others:
        write(path)
    write("deploy", b"-----BEGIN OPENSSH " + b"PRIVATE KEY-----\n")
    write("ca.pem", b"-----BEGIN CERTIFICATE-----\n")
    write("both.pem", b"-----BEGIN CERTIFICATE-----\n-----BEGIN " + b"PRIVATE KEY-----\n")
    result = await guest.copy_in(include=["*", *secrets])
    assert sorted(guest.received()) == sorted([*others, "ca.pem"])
    assert len(result.skipped) == len(secrets) + 2
    for path in [*secrets, "deploy"]:
        assert await guest.refusal(guest.copy_in(path)) == "policy_denied"


@pytest.mark.parametrize("home", ["", "users/me"])
async def test_a_workspace_with_the_home_in_it_turns_copying_off(
    guest, workspace, monkeypatch, home
):
    monkeypatch.setenv("HOME", str(workspace / home))
    assert await guest.refusal(guest.copy_in()) == "policy_denied"
    assert await guest.refusal(guest.copy_out()) == "policy_denied"
    assert guest.requests == []
    monkeypatch.setenv("HOME", str(workspace.parent))
    await guest.copy_in()


async def test_the_root_is_no_workspace(guest, workspace):
    guest.workspace = Workspace(guest, Path("/"), [])
    assert await guest.refusal(guest.copy_in(str(workspace))) == "policy_denied"
