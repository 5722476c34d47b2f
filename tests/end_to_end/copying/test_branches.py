"""Work comes back as a branch, and nothing else of the user's repository changes."""

from contextlib import asynccontextmanager

import pytest

from tests.support.mcp import Machine, connect
from tests.support.projects import Project

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

HISTORY = """
    git init -q -b main $options .; git config user.name Ada; git config user.email ada@example.com
    mkdir -p src .github/workflows; echo 2 >src/old; echo 3 >src/gone; echo 1 >run
    echo 1 >.github/workflows/ci.yml; echo build >.gitignore
    echo "*.sh text" >.gitattributes; git add .; git commit -qm one
"""
# All of the checkout, but for its objects and that one branch.
STATE = r"find . -path ./.git/objects -prune -o -type f ! -name topic -exec cksum {} + | sort"
WHOLE_STATE = r"find . -type f -exec cksum {} + | sort"


@pytest.fixture
async def app(project):
    project.on_host(HISTORY)
    await project.copy_in()
    return project


async def refusal(project, **arguments):
    paths = {"source": project.name, "destination": project.name, "branch": "topic"}
    before = project.on_host(WHOLE_STATE)
    error = await project.machine.error("copy_out", **paths | arguments)
    assert project.on_host(WHOLE_STATE) == before
    return error


async def test_commits_and_what_is_uncommitted_become_a_branch(app):
    await app.run(
        "git mv src/old src/new; git rm -q src/gone; git commit -qm 'Rename it'; chmod +x run; "
        "echo 2 >.github/workflows/ci.yml; ln -s run link; mkdir build __pycache__; "
        "touch build/out __pycache__/a.pyc scratch"
    )
    for hook in ("reference-transaction", "post-commit"):
        app.on_host(f"printf '#!/bin/sh\\ntouch ran' >.git/hooks/{hook}; chmod +x .git/hooks/*")
    app.on_host("echo edited >run; git add run")
    before, in_machine = app.on_host(STATE), await app.run(WHOLE_STATE)

    result = await app.copy_out(branch="topic", exclude=["scratch"])
    assert (app.on_host(STATE), await app.run(WHOLE_STATE)) == (before, in_machine)
    assert await app.run("ls -A /tmp | grep -c firecell || :") == "0\n"
    assert app.on_host("git diff --summary main topic; git fsck --no-dangling").splitlines() == [
        " create mode 120000 link",
        " mode change 100644 => 100755 run",
        " delete mode 100644 src/gone",
        " rename src/{old => new} (100%)",
    ]
    assert app.on_host("git log --format='%an %cn' main..topic") == "Ada Ada\n" * 2
    assert result["commits"] == app.on_host("git log --format='%h %s' main..topic").splitlines()
    assert (result["branch"], result["protected"]) == ("topic", [".github/workflows/ci.yml"])
    assert result["written"] == [".github/workflows/ci.yml", "link", "run", "src/new"]
    assert result["deleted"] == ["src/gone", "src/old"]


async def test_a_branch_follows_the_machine_and_only_moves_forward(app):
    async def copy_after(command):
        await app.run(command)
        commits = (await app.copy_out(branch="topic"))["commits"]
        assert app.on_host("git show topic:run") == await app.run("cat run")
        return len(commits)

    assert await copy_after("true") == 0
    assert await copy_after("echo 2 >run") == 1
    assert await copy_after("true") == 0
    assert await copy_after("echo 3 >run") == 1
    assert await copy_after("echo 4 >run; git commit -qam four") == 2
    await app.run("git commit -q --amend -m other")
    assert "only moves forward" in await refusal(app)
    assert len((await app.copy_out(branch="other"))["commits"]) == 1

    app.on_host("git branch -f other $(git commit-tree -p other -m mine other^{tree})")
    await app.run("git commit -q --allow-empty -m five")
    assert "only moves forward" in await refusal(app, branch="other")


async def test_a_protected_path_is_listed_even_if_a_later_commit_takes_it_back(app):
    await app.run("echo x >.envrc; git add .; git commit -qm in; git rm -q .envrc")
    result = await app.copy_out(branch="topic")
    assert (result["protected"], result["written"]) == ([".envrc"], [])


async def test_no_name_reaches_another_ref_or_passes_for_one(app, tmp_path):
    app.on_host(
        f"git tag v1; git remote add origin .; git worktree add -q {tmp_path}/side -b side; "
        "git symbolic-ref refs/heads/alias refs/heads/main; git branch group/one; "
        f"git worktree add -q {tmp_path}/busy -b busy; cd {tmp_path}/busy; "
        "git commit -q --allow-empty -m two; git rebase -q --exec false main 2>/dev/null || :"
    )
    await app.run("echo 2 >run")
    for name in (
        *("main", "side", "busy", "alias", "MAIN", "v1", "origin/main", "group", "group/one/two"),
        *("../HEAD", "a/../../config", "-f", "--upload-pack=x", "a b", "a\nb", "a.lock", "$(id)"),
        *("HEAD", "FETCH_HEAD", "refs/tags/v2", "abcdef0", "@{-1}", "a\u202eb", "a//b", "a/"),
    ):
        assert (await refusal(app, branch=name)).startswith("invalid_argument: `branch`"), name
    assert (await app.copy_out(branch="group/fix-é"))["branch"] == "group/fix-é"


COMMIT_TREE = "git update-ref HEAD $(git commit-tree -p HEAD -m hostile $tree)"
ENTRY = (
    "blob=$(echo x | git hash-object -w --stdin); "
    "tree=$(python3 -c \"import sys; sys.stdout.buffer.write(b'100644 {}\\0' + "
    "bytes.fromhex('$blob'))\" | git hash-object -w --literally -t tree --stdin); "
) + COMMIT_TREE
# Each is what the machine's `git pack-objects` does instead.
FALSE_PACKS = {
    "garbage": r"cat >/dev/null; printf 'PACK\0\0\0\2\0\0\0\1'; seq 100000",
    "cut short": '/usr/bin/git "$@" | head -c -30',
    "lacks a file": "cat >/dev/null; git rev-parse HEAD HEAD: | /usr/bin/git pack-objects --stdout",
    "too many": r"cat >/dev/null; printf 'PACK\0\0\0\2\377\377\377\377'",
    "too large": "cat >/dev/null; truncate -s 2G /dev/stdout",
}


@pytest.mark.parametrize("name", [".GIT", "..", "a/b"])
async def test_a_commit_that_would_write_outside_the_work_tree_is_refused(app, name):
    await app.run(ENTRY.format(name))
    assert (await refusal(app)).startswith("policy_denied")
    await app.run("git reset -q --hard HEAD~; " + ENTRY.format("plain"))
    assert len((await app.copy_out(branch="topic"))["commits"]) == 2


@asynccontextmanager
async def packing_by(project, script):
    wrapper = (
        f'#!/bin/bash\nif [[ $* = *pack-objects* ]]; then {script}; else /usr/bin/git "$@"; fi'
    )
    install = "mkdir -p ~/.local/bin; cat >~/.local/bin/git; chmod +x ~/.local/bin/git"
    await project.machine.run(install, stdin=wrapper)
    try:
        yield
    finally:
        await project.run("rm ~/.local/bin/git")


async def test_a_false_pack_changes_nothing(app):
    await app.run("echo 2 >run; git commit -qam two")
    smuggled = (await app.run("echo smuggled | git hash-object -w --stdin")).strip()
    for name, script in FALSE_PACKS.items():
        async with packing_by(app, script):
            expected = "limit_reached" if name.startswith("too") else "policy_denied"
            assert (await refusal(app)).startswith(expected), name
    async with packing_by(app, f'{{ cat; echo {smuggled}; }} | /usr/bin/git "$@"'):
        assert len((await app.copy_out(branch="topic"))["commits"]) == 1
    assert app.on_host(f"git cat-file -e {smuggled} || echo absent") == "absent\n"


async def test_an_unsafe_gitmodules_is_refused_also_if_the_host_has_its_content(app):
    await app.run(r"""printf '[submodule "../../x"]\npath = x\nurl = -u./x\n' >notes""")
    await app.run("git add notes; git commit -qm notes")
    await app.copy_out(branch="topic")
    await app.run("git mv notes .gitmodules")
    assert (await refusal(app)).startswith("policy_denied")
    blob = (await app.run("git rev-parse HEAD:notes")).strip()
    async with packing_by(app, f'grep -v {blob} | /usr/bin/git "$@"'):
        assert (await refusal(app)).startswith("policy_denied")


async def test_a_few_objects_that_stand_for_a_billion_files_are_refused(app):
    await app.run(
        "tree=$(git rev-parse HEAD:src); for _ in $(seq 9); do tree=$(for n in $(seq 10); do "
        f"printf '040000 tree %s\\t%0200d\\n' $tree $n; done | git mktree); done; {COMMIT_TREE}"
    )
    assert (await refusal(app)).startswith("policy_denied")


SHAPES = {
    "worktree": "git -C origin worktree add -q ../app -b side",
    "shallow": "git clone -q --depth 1 file://$PWD/origin app",
    "partial and sparse": "git clone -q --sparse --filter=blob:none file://$PWD/origin app",
    "sha256": "mv origin app",
    "unborn": "git init -q app; echo 1 >app/run",
    "moved on": "git clone -q origin app",
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_checkout_of_any_usual_shape_gets_the_branch(project, shape):
    options = "--object-format=sha256" if shape == "sha256" else ""
    project.on_host(
        f"options={options}; mkdir origin; (cd origin; {HISTORY} "
        "git commit -q --allow-empty -m two; "
        f"git config uploadpack.allowFilter true)\n{SHAPES[shape]}"
    )
    app = Project(project.machine, project.path / "app")
    app.name = f"{project.name}/app"
    await app.copy_in()
    if shape == "moved on":
        app.on_host("touch later; git add later; git commit -qm later")
    await app.run("echo 2 >run; mkdir more; touch more/new")
    result = await app.copy_out(branch="topic")
    assert (result["written"], result["deleted"]) == (["more/new", "run"], [])
    assert len(result["commits"]) == 1
    assert app.on_host("git show topic:run; git fsck --no-dangling") == "2\n"


async def test_a_change_that_no_commit_has_is_reported(project):
    project.on_host(
        f"{HISTORY} git config filter.large.clean 'echo pointer'; "
        "echo '*.bin filter=large' >.gitattributes; echo content | tee a.bin b.bin >c.bin; "
        "git add .; git commit -qm two"
    )
    await project.copy_in(exclude=["run"])
    await project.run(
        "for each in clean dirty; do git clone -q . $each; done; git add clean dirty 2>/dev/null; "
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),absent; mkdir absent; "
        "git init -q new; touch dirty/file absent/file new/file run; echo other >a.bin; rm b.bin"
    )
    result = await project.copy_out(branch="topic")
    assert result["skipped"] == [
        *(f"{name}/ (a repository of its own)" for name in ("new", "absent", "dirty")),
        *(f"{name} (changed, but git does not look at it)" for name in ("a.bin", "b.bin", "run")),
    ]
    assert any(note.startswith("The copy is incomplete") for note in result["notes"])


async def test_a_small_change_adds_little_and_leaves_out_what_the_machine_ignores(project):
    project.on_host(f"{HISTORY} head -c 1M /dev/urandom >large; git add .; git commit -qm two")
    await project.copy_in()
    await project.run(
        "echo 2 | tee run a.log; echo '*.log' >.git/own; git config core.excludesFile .git/own"
    )
    assert (await project.copy_out(branch="topic"))["written"] == ["run"]
    assert int(project.on_host("cat .git/objects/pack/*.pack | wc -c")) < 1000


async def test_a_profile_does_not_reach_the_packing(app):
    await app.run("echo 2 >run; echo 'sed() { :; }; rm() { :; }; cat() { echo; }' >>~/.bashrc")
    assert (await app.copy_out(branch="topic"))["written"] == ["run"]
    assert await app.run("type -t rm; ls -A /tmp | grep -c firecell || :") == "function\n0\n"


async def test_each_side_must_be_a_checkout_with_no_conflict(app):
    assert "`source` must be the top" in await refusal(app, source=f"{app.name}/src")
    assert "`destination` must be the top" in await refusal(app, destination=f"{app.name}/src")
    await app.run(
        "git checkout -qb side; echo 2 >run; git commit -qam two; git checkout -q main; "
        "echo 3 >run; git commit -qam three; ! git merge side"
    )
    assert "unresolved conflicts" in await refusal(app)
    await app.run("echo 4 >run; git commit -qam merged")
    assert len((await app.copy_out(branch="topic"))["commits"]) == 3


async def test_commits_carry_the_name_in_the_users_own_settings(project, shared_home, tmp_path):
    settings = tmp_path / "gitconfig"
    settings.write_text("[user]\nname = Grace\nemail = grace@example.com\n")
    project.on_host(f"{HISTORY} git config --remove-section user")
    shared_home.environment["GIT_CONFIG_GLOBAL"] = str(settings)
    try:
        async with connect(shared_home, "--workspace", str(project.path.parent)) as tools:
            own = Project(Machine(tools, project.machine.name), project.path)
            await own.copy_in()
            await own.run("git commit -q --allow-empty -m two; echo 2 >run")
            await own.copy_out(branch="topic")
    finally:
        del shared_home.environment["GIT_CONFIG_GLOBAL"]
    assert project.on_host("git log --format=%ae main..topic") == "grace@example.com\n" * 2
