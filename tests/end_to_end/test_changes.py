"""`effects.files` and `diff_machine`."""

import random

import pytest

from tests.support.mcp import Machine

pytestmark = pytest.mark.anyio


async def changes(machine, command, **arguments):
    result = await machine.exec(command, **arguments)
    assert result["exit_code"] == 0, result
    files = result["effects"].get("files", {})
    return {
        kind: [path.removeprefix("/home/agent/") for path in paths]
        for kind, paths in files.items()
        if "more" not in kind
    }


async def test_each_kind_of_change_is_named(machine):
    steps = [
        ("cat /etc/passwd; ls /usr; touch gone; rm gone", {}),
        (
            "mkdir -p d/e empty; echo 1 > d/e/f; ln -s f link",
            {"added": ["d/e/f", "empty/", "link"]},
        ),
        ("echo 2 > d/e/f", {"modified": ["d/e/f"]}),
        ("sed -i s/2/3/ d/e/f; echo >> .bashrc", {"modified": [".bashrc", "d/e/f"]}),
        (
            "cp -p d/e/f /dev/shm/f; echo 4 > d/e/f; touch -r /dev/shm/f d/e/f",
            {"modified": ["d/e/f"]},
        ),
        ("chmod +x d/e/f; chmod 700 empty", {"modified": ["d/e/f", "empty/"]}),
        ("mv d moved", {"added": ["moved/e/f"], "deleted": ["d/e/f"]}),
        ("echo 5 > moved/e/g", {"added": ["moved/e/g"]}),
        (
            "rm -r moved; mkdir -p moved/e; touch moved/e/h",
            {"added": ["moved/e/h"], "deleted": ["moved/e/f", "moved/e/g"]},
        ),
        (
            "rm .profile; rmdir empty; touch empty",
            {"added": ["empty"], "deleted": [".profile", "empty/"]},
        ),
        (": >> .bash_logout", {}),
        ("touch m.py; python3 -m compileall -q m.py; mkdir -p .cache/x", {"added": ["m.py"]}),
        (r"touch $'bad\xff'", {"added": [r"bad\xff"]}),
    ]
    for command, expected in steps:
        assert await changes(machine, command) == expected, command


async def test_changes_to_the_images_own_directories(machine):
    steps = [
        ("touch /usr/share/doc/jq/new", {"added": ["/usr/share/doc/jq/new"]}),
        (
            "mv /etc/skel /etc/bones; rm -r /etc/bones/.bash* /etc/bones/.local",
            {
                "added": ["/etc/bones/.profile"],
                "deleted": [
                    "/etc/skel/.bash_logout",
                    "/etc/skel/.bashrc",
                    "/etc/skel/.local/lib/",
                    "/etc/skel/.profile",
                ],
            },
        ),
        ("rm -r /etc/profile.d; mkdir /etc/profile.d", {"deleted": ["/etc/profile.d/venv.sh"]}),
    ]
    for command, expected in steps:
        assert await changes(machine, command, user="root") == expected, command


async def test_a_large_tree_is_summarized_and_hides_no_small_change(machine):
    result = await machine.exec(
        "mkdir -p big/tree; cd big/tree; seq 3000 | xargs touch; touch ~/small"
    )
    added = ["/home/agent/big/tree/ (3000 files)", "/home/agent/small"]
    assert result["effects"] == {"files": {"added": added}}
    assert await changes(machine, "rm big/tree/77") == {"deleted": ["big/tree/77"]}
    inside = (await machine.call("diff_machine", path="big"))["files"]
    assert inside["added"][0] == f"/home/agent/big/tree/ ({3000 - len(inside['added'])} files)"
    assert "more_added" not in inside
    assert "/home/agent/big/tree/1" in inside["added"]


async def test_what_git_keeps_is_one_line_but_for_what_can_run_programs(machine):
    await machine.run(
        "git init -q app; cd app; seq 40 | xargs touch; git add .; git commit -qm one"
    )
    commit = "cd app; echo 2 | tee 1 2; git commit -qam two"
    assert await changes(machine, commit) == {"modified": ["app/.git/", "app/1", "app/2"]}
    assert await changes(machine, "cd app; git tag v1; touch .git/hooks/pre-push") == {
        "added": ["app/.git/", "app/.git/hooks/pre-push"]
    }
    inside = await machine.call("diff_machine", path="app/.git/refs/tags")
    assert inside["files"]["added"] == ["/home/agent/app/.git/refs/tags/v1"]


async def test_a_change_that_cannot_be_followed_is_owned_up_to(machine):
    result = await machine.exec(
        "for _ in {1..25}; do mkdir $LONG; cd $LONG; done", env={"LONG": "x" * 200}
    )
    assert "may be wrong" in result["notes"][0]
    assert "notes" not in await machine.exec("touch plain")


LISTING = r"find w \( -type f -printf '%p %s %m %T@\n' \) -o \( -type l -printf '%p %l %T@\n' \)"


async def test_random_changes_agree_with_a_full_listing(machine):
    rng = random.Random(4)
    verbs = [
        "mkdir -p {0}",
        "echo $RANDOM >> {0}",
        "rm -rf {0}",
        "mv -T {0} {1}",
        "cp -rT {0} {1}",
        "mkdir -p {0}",
    ]

    def path():
        return "/".join(["w", *rng.choices("ab", k=rng.randint(1, 3))])

    await machine.run("mkdir w")
    before, kinds = {}, set()
    for _ in range(15):
        script = "; ".join(rng.choice(verbs).format(path(), path()) for _ in range(10))
        result = await machine.exec(f"({script}) 2>/dev/null; {LISTING}")
        after = dict(line.split(" ", 1) for line in result["stdout"].splitlines())
        expected = {
            "added": after.keys() - before.keys(),
            "deleted": before.keys() - after.keys(),
            "modified": {
                name for name in after.keys() & before.keys() if after[name] != before[name]
            },
        }
        for kind, names in expected.items():
            lines = result["effects"].get("files", {}).get(kind, [])
            assert {
                line.removeprefix("/home/agent/") for line in lines if line[-1] != "/"
            } == names, script
            kinds |= {kind} if names else set()
        before = after
    assert len(kinds) == 3


@pytest.mark.lane
async def test_a_patch_since_birth_or_a_checkpoint(machine):
    await machine.run("mkdir app; printf 'one\\ntwo\\n' > app/a; echo bye > app/b")
    await machine.call("checkpoint", name="c")
    await machine.run("printf 'one\\n2' > app/a; rm app/b; printf '\\0' > app/c; touch elsewhere")

    diff = await machine.call("diff_machine", since="c", path="app")
    assert diff["files"] == {
        "added": ["/home/agent/app/c"],
        "modified": ["/home/agent/app/a"],
        "deleted": ["/home/agent/app/b"],
    }
    assert diff["patch"] == (
        "--- a/home/agent/app/a\n+++ b/home/agent/app/a\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"
        "\\ No newline at end of file\n"
        "--- a/home/agent/app/b\n+++ /dev/null\n@@ -1 +0,0 @@\n-bye\n"
        "Binary files /dev/null and b/home/agent/app/c differ\n"
    )
    diff = await machine.call("diff_machine")
    assert diff["files"]["added"] == [
        "/home/agent/app/a",
        "/home/agent/app/c",
        "/home/agent/elsewhere",
    ]
    assert "patch" not in diff


async def test_a_diff_across_branches_forks_and_hibernation(machine, shared_home):
    await machine.run("echo base > shared")
    await machine.call("checkpoint", name="early")
    await machine.run("echo late > shared; touch only-late")
    await machine.call("checkpoint", name="late")
    await machine.call("restore_checkpoint", name="early")
    await machine.run("touch only-now; echo '# mine' >> .profile")
    await machine.call("suspend_machine", hibernate=True)

    diff = await machine.call("diff_machine", since="late", path=".")
    assert diff["files"] == {
        "added": ["/home/agent/only-now"],
        "modified": ["/home/agent/.profile", "/home/agent/shared"],
        "deleted": ["/home/agent/only-late"],
    }
    assert "-late\n+base\n" in diff["patch"]
    assert (await machine.call("diff_machine", path=".profile"))["patch"].endswith(" fi\n+# mine\n")

    child = Machine(machine.tools, (await machine.call("fork_before_risky_op"))["machines"][0])
    await machine.call("destroy_machine")
    await child.run(r"printf 'child \e[31m\n' > shared")
    diff = await child.call("diff_machine", path="/home/agent/")
    assert diff["files"] == {"added": [], "modified": ["/home/agent/shared"], "deleted": []}
    assert diff["patch"].endswith("-base\n+child \\u001b[31m\n")
    assert (len(shared_home.vmms()), shared_home.stray_bundles()) == (1, set())
