"""What a copy leaves out of a repository is not in its `.git` either, or taken for deleted."""

import errno
import os

import pytest

from tests.support.projects import Project

pytestmark = pytest.mark.anyio


@pytest.fixture
def project(workspace):
    project = Project(None, workspace)
    project.write({"a": "0", "data/b": "0"})
    project.on_host("git init -q -b main; git add .; git commit -qm one")
    return project


@pytest.fixture
def arrived(guest, tmp_path_factory):
    """Runs a script on what the guest was sent."""

    def run(script):
        top = tmp_path_factory.mktemp("arrived")
        (top / ".git/refs").mkdir(parents=True)
        for name, data in guest.received().items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_bytes(data)
        return Project(None, top).on_host(script)

    return run


@pytest.mark.parametrize("pattern", [".git/", ".git/*", ".git/**", "**/.git/**", ".git/objects/"])
async def test_any_way_to_exclude_git_keeps_the_history_out(guest, project, pattern):
    project.on_host("echo SECRET >.npmrc; git add .; git commit -qm two")
    await guest.copy_in(exclude=[pattern])
    assert sorted(guest.received()) == ["a", "data/b"]


async def test_a_pattern_for_the_projects_files_leaves_git_alone(guest, project, arrived):
    await guest.copy_in(exclude=["objects", "logs", "data"])
    assert arrived("git status -s; git log --format=%s; ls") == "one\na\n"


async def test_a_secret_that_was_staged_and_unstaged_stays_out(guest, project, arrived):
    project.on_host("""
        echo undone >a; git commit -qam two; git reset -q --hard HEAD^
        echo SECRET >.env; git add .; git write-tree; git reset -q
    """)
    stored = project.on_host("find .git -type f")
    assert (await guest.copy_in()).skipped == [".env (secret)"]
    assert project.on_host("find .git -type f") == stored
    objects = arrived("git fsck; git cat-file --batch-all-objects --batch | tr -cd '[:print:]'")
    assert ("SECRET" in objects, "undone" in objects) == (False, True)


async def test_what_only_an_unfinished_merge_refers_to_arrives(guest, project, arrived):
    project.on_host("""
        git switch -qc topic; touch c; git add c; git commit -qm two; git switch -q main
        echo edited >a; git merge -q --no-ff --no-commit --autostash topic
    """)
    await guest.copy_in()
    assert arrived("git commit -qm merged; cat a").endswith("edited\n")


@pytest.mark.parametrize(
    "hide", ["git replace --graft HEAD", "git rev-parse HEAD >.git/info/grafts"]
)
async def test_history_that_a_graft_hides_arrives(guest, project, arrived, hide):
    project.on_host(f"echo 1 >a; git commit -qam two; rm -r .git/logs; {hide}")
    await guest.copy_in()
    assert arrived("git --no-replace-objects show HEAD^:a") == "0"


async def test_a_repository_without_commits_arrives(guest, project, arrived):
    project.on_host("rm -rf .git; git init -q; git add a")
    await guest.copy_in()
    assert arrived("git show :a") == "0"


@pytest.mark.parametrize("driver", ["git-crypt", "git-crypt-team", "crypt"])
async def test_a_file_that_git_has_decrypted_is_a_secret(guest, project, arrived, driver):
    project.write({".gitattributes": f"prod.yml filter={driver}", "prod.yml": "SECRET"})
    project.on_host(f"""
        git config filter.{driver}.clean 'tr A-Z N-ZA-M'; git add .; git commit -qm two
    """)
    result = await guest.copy_in(include=["prod.yml"])
    assert (result.skipped[0], len(result.notes)) == ("prod.yml (secret)", 1)
    assert arrived("git status -s; ls") == "a\ndata\n"
    assert await guest.refusal(guest.copy_in("prod.yml")) == "policy_denied"


async def test_what_cannot_be_read_is_not_taken_for_deleted(guest, project, arrived, monkeypatch):
    def refuse_data(path, *arguments, real=os.open, **options):  # Modes would not stop root.
        if path == "data":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    await guest.copy_in(exclude=[".git"])
    guest.tree = {"in": {"a": b"0", "data": {"b": b"0"}}}
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse_data)
        result = await guest.copy_in()
    assert (result.skipped, result.deleted) == (["data (unreadable)"], [])
    assert arrived("git status -s -- data") == ""
