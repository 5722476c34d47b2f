"""A checkout of any usual shape arrives as git on the host sees it."""

import pytest

from tests.support.projects import Project

pytestmark = pytest.mark.anyio

HISTORY = """
    git init -q -b main $options origin; cd origin
    mkdir src docs; echo 1 >src/a; echo 1 >docs/b; git add .; git commit -qm one; git tag -am v1 v1
    echo 2 >src/a; git commit -qam two; git config uploadpack.allowFilter true; cd ..
"""
SUBMODULE = """
    git clone -q origin super; cd super
    git -c protocol.file.allow=always submodule -q add ../origin lib; git commit -qm three; cd ..
"""
SHAPES = {
    "clone": "git clone -q origin app",
    "worktree": "git -C origin worktree add -q ../app -b topic",
    "detached": "git clone -q origin app; git -C app checkout -q v1",
    "with a submodule": f"{SUBMODULE} mv super app",
    "shallow": "git clone -q --depth 1 file://$PWD/origin app",
    "partial": "git clone -q --filter=blob:none file://$PWD/origin app",
    "sparse": "git clone -q origin app; git -C app sparse-checkout set --sparse-index src",
    "borrowing": "git clone -q --shared origin app",
    "split index": "mv origin app; git -C app update-index --split-index --index-version 4",
    "sha256": "mv origin app",
    "filtered": """
        git clone -q origin app; cd app
        git config filter.large.clean 'echo pointer'; git config filter.large.required true
        echo '*.bin filter=large' >.gitattributes; echo content >a.bin
        git add .; git commit -qm three
    """,
    "pointers": """
        git clone -q origin app; cd app
        echo '*.bin filter=lfs' >.gitattributes; echo pointer >a.bin
        git add .; git commit -qm three
    """,
    "crlf": "git clone -q -c core.autocrlf=true origin app",
}
VIEW = "git status -s; git rev-parse HEAD; git branch --show-current; git for-each-ref"


def checkout_in(project, name="app"):
    """It has the same path from the workspace as from the machine's home."""
    inner = Project(project.machine, project.path / name)
    inner.name = f"{project.name}/{name}"
    return inner


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_clean_checkout_arrives_clean_and_working(project, shape):
    options = "--object-format=sha256" if shape == "sha256" else ""
    project.on_host(f"options={options}\n{HISTORY}\n{SHAPES[shape]}")
    app = checkout_in(project)
    await app.copy_in()
    commit = "echo 3 >src/a; git commit -qam new; git show --format= --name-status"
    shown = await app.run(f"set -e; {VIEW}; git fsck --no-dangling; {commit}")
    assert shown == app.on_host(VIEW) + "M\tsrc/a\n"
    if shape == "with a submodule":
        assert await app.run("git -C lib log -1 --format=%s") == "two\n"


async def test_a_repository_outside_the_workspace_must_point_back(project, tmp_path):
    Project(None, tmp_path).on_host(
        f"{HISTORY}{SUBMODULE} git -C origin worktree add -q {project.path}/app"
    )
    project.write({"stranger/.git": f"gitdir: {tmp_path}/origin/.git/worktrees/app\n"})
    project.write({"other/.git": f"gitdir: {tmp_path}/super/.git/modules/lib\n"})
    result = await project.copy_in()
    assert result["skipped"][-2:] == [
        f"{name}/.git/ (not a usable repository)" for name in ("other", "stranger")
    ]
    assert await project.run("ls -d */.git; git -C app log -1 --format=%s") == "app/.git\ntwo\n"


async def test_what_git_tracks_arrives_and_what_is_withheld_is_not_deleted(project):
    names = ["sample.log", ".npmrc", ".env.test", ".aws/config", "edited.key", "large"]
    project.write(dict.fromkeys(names, "committed") | {".gitignore": "*.log", "a": "0"})
    project.on_host("ln -s /etc/hosts link; git init -q; git add -f .; git commit -qm one")
    project.write({"edited.key": "SECRET", ".env": "SECRET", ".aws/credentials": "SECRET"})
    project.write({"other.log": ""})

    result = await project.copy_in(exclude=["large"])
    commit = "echo 1 >a; git commit -qam two; git show --format= --name-status"
    assert await project.run(f"! grep -r SECRET . && git status -s && {commit}") == "M\ta\n"
    assert await project.run("readlink link") == "/etc/hosts\n"
    assert sorted(result["tracked_secrets"]) == [".aws/config", ".env.test", ".npmrc"]
    assert sorted(result["skipped"]) == [
        *(".aws/credentials (secret)", ".env (secret)", "edited.key (secret)"),
        *("large (excluded)", "other.log (ignored)"),
    ]
    assert await project.changes() == (1, [], [])

    bare = await project.copy_in(destination=f"{project.name}-bare", exclude=[".git"])
    assert "tracked_secrets" not in bare
    assert await project.run(f"cd ../{project.name}-bare; find * .[a-z]* ! -type d") == (
        "a\nlarge\nsample.log\n.gitignore\n"
    )


async def test_commits_in_the_machine_outlive_another_copy_in(project):
    project.write({"a": "0", "b": "0"})
    project.on_host("git init -q; git add .; git commit -qm host")
    await project.copy_in()
    await project.run("echo 1 >a; git commit -qam machine; git branch topic; echo 1 >b")
    state = "git reflog; git for-each-ref; git status -s; cat a b"
    before = await project.run(state)
    result = await project.copy_in()
    assert await project.run(state) == before
    assert sorted(result["conflicts"]) == [".git/", "a", "b"]

    assert (await project.copy_in(overwrite=True))["conflicts"] == []
    assert await project.run(VIEW) == project.on_host(VIEW)


async def test_what_is_only_staged_is_work_too(project):
    project.write({"a": "0"})
    project.on_host("git init -q; git add .; git commit -qm host")
    await project.copy_in()
    await project.run("printf staged >a; git add a; printf 0 >a")
    assert (await project.copy_in())["conflicts"] == [".git/"]
    assert await project.run("git show :a") == "staged"


async def test_a_repository_with_no_work_in_it_follows_the_host(project):
    project.write({"old/name": "0", "a": "0", "was-file": "0", "untracked": "0"})
    project.on_host("git init -q; git add old a was-file; git commit -qm one; git branch topic")
    await project.copy_in()
    await project.run("git status; git diff; git log")
    assert (await project.copy_in())["files"] == 0

    project.on_host("""
        git branch -qD topic; git switch -qc topic/two; git mv old new; git rm -q was-file
        mkdir was-file; touch was-file/b; git add was-file; git commit -qm two
        echo 1 >a; git stash -q; rm untracked
    """)
    result = await project.copy_in()
    assert (result["conflicts"], result["deleted"]) == ([], ["untracked"])
    view = f"rm -f untracked; {VIEW}; git stash list; ls"
    assert await project.run(view) == project.on_host(view)


async def test_a_merge_that_is_under_way_can_be_finished(project):
    project.on_host("""
        git init -q -b main; echo 0 >a; git add a; git commit -qm base
        git switch -qc topic; echo 1 >a; git commit -qam topic
        git switch -q main; echo 2 >a; git commit -qam main; ! git merge -q topic
    """)
    await project.copy_in()
    finish = "git status -s; echo 3 >a; git commit -qa --no-edit; git log -1 --format=%p | wc -w"
    assert await project.run(finish) == "UU a\n2\n"


async def test_no_program_that_a_repository_names_runs_on_the_host(project, tmp_path):
    ran = tmp_path / "ran"
    project.write({"a": "0", ".npmrc": "0", ".gitattributes": "* filter=spy"})
    project.on_host(f"""
        git init -q; git add .; git commit -qm one; touch a
        printf '#!/bin/sh\\ntouch {ran}; cat' >.git/spy; chmod +x .git/spy
        for hook in post-index-change reference-transaction; do cp .git/spy .git/hooks/$hook; done
        for key in core.fsmonitor filter.spy.clean core.pager gc.recentObjectsHook
        do git config $key $PWD/.git/spy; done
    """)
    await project.copy_in(exclude=[".npmrc"])
    assert not ran.exists()
    assert await project.run("git status -s; find .git -name spy -o -name hooks") == ""
    project.on_host("git status </dev/null")
    assert ran.exists()
