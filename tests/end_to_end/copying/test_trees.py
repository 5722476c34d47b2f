"""copy_in and copy_out of plain trees."""

import hashlib
import os
import random
import stat
import subprocess

import pytest

from tests.support.mcp import Machine

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("size_bytes", [0, 256 * 1024, 50 * 1024 * 1024])
async def test_random_bytes_keep_their_hash(project, size_bytes):
    content = random.Random(size_bytes).randbytes(size_bytes)
    digest, there = hashlib.sha256(content).hexdigest(), f"{project.name}/there"
    (project.path / "sent").write_bytes(content)
    sent = await project.copy_in(source=f"{project.name}/sent", destination=there)
    assert await project.run("sha256sum <there; ls -A") == f"{digest}  -\nthere\n"
    back = await project.copy_out(source=there, destination=f"{project.name}/back")
    assert hashlib.sha256((project.path / "back").read_bytes()).hexdigest() == digest
    assert sent["size_bytes"] == back["size_bytes"] == size_bytes
    assert sorted(os.listdir(project.path)) == ["back", "sent"]


async def test_a_tree_goes_in_and_out(project):
    project.write({f"many/{i % 7}/{i}": str(i) for i in range(300)} | {"run": "echo ran"})
    (project.path / "run").chmod(0o755)
    (project.path / "empty").mkdir()
    (project.path / "link").symlink_to("many/1/1")
    assert (await project.copy_in())["files"] == 302
    assert await project.run("./run; cat link; find . ! -user agent") == "ran\n1"
    back = project.path.with_name(f"{project.name}-back")
    assert (await project.copy_out(destination=back.name))["files"] == 302
    subprocess.run(["diff", "-r", "--no-dereference", project.path, back], check=True)
    assert (back / "run").stat().st_mode & stat.S_IXUSR


async def test_what_is_left_out_is_named(project):
    project.write({".gitignore": "*.log\nbuild/\n", "src/.gitignore": "!keep.log\n"})
    project.write(dict.fromkeys(["src/a.log", "src/keep.log", "build/a", "build/b", "big"], ""))
    project.write({".env": "KEY=1", ".env.example": "KEY="})
    (project.path / "exit").symlink_to("../..")
    os.mkfifo(project.path / "pipe")
    result = await project.copy_in(include=["build/a", ".env"], exclude=["big"])
    assert result["skipped"] == [
        *(".env (secret)", "exit (unsafe link)", "pipe (not a regular file)", "big (excluded)"),
        *("build/b (ignored)", "src/a.log (ignored)"),
    ]
    listed = await project.run("find * .e* ! -type d | LC_ALL=C sort")
    assert listed.split() == [".env.example", "build/a", "src/.gitignore", "src/keep.log"]


async def test_the_ignore_files_above_a_source_apply_both_ways(project):
    project.write({".gitignore": "*.log", ".git/info/exclude": "*.tmp"})
    project.write(dict.fromkeys(["src/a", "src/a.log", "src/a.tmp"], ""))
    assert (await project.copy_in(source=f"{project.name}/src"))["files"] == 1
    await project.run("touch b b.log b.tmp")
    assert await project.changes(destination=f"{project.name}/src") == (1, [], [])


async def test_git_works_in_the_guest_without_its_credentials(project):
    project.write({".gitignore": "logs\nobjects\n"})
    script = """
        git init -q --template=; git add .
        git -c user.name=A -c user.email=a@example.com commit -qm A
        git remote add origin https://me:SECRET@example.com/a.git
        git config http.extraheader 'Authorization: SECRET'
    """
    subprocess.run(["sh", "-ec", script], cwd=project.path, check=True)
    assert (await project.copy_in())["skipped"] == [".git/config (copied without credentials)"]
    shown = await project.run("! grep -r SECRET . && git status -s && git remote get-url origin")
    assert shown == "https://example.com/a.git\n"
    assert "SECRET" in project.read(".git/config")


async def test_getting_a_fix_back(project):
    project.write({"a": "0", "same": "0", "gone": "0", "run": "0", ".gitignore": "*.log"})
    project.write({".vscode/tasks.json": "0"})
    await project.copy_in()
    assert (await project.copy_out(changed_only=True))["skipped"] == []
    await project.run("printf 1 >a; printf 1 >new; touch x.log same; rm gone; chmod +x run")

    review = project.path.with_name(f"{project.name}-review")
    assert await project.changes(destination=review.name) == (3, ["gone"], [])
    assert sorted(os.listdir(review)) == ["a", "new", "run"]
    assert await project.changes() == (3, ["gone"], [])
    assert [project.read(name) for name in ("a", "new", "gone")] == ["1", "1", "0"]
    (project.path / "gone").unlink()
    assert await project.changes() == (0, [], [])

    for text in ("2", "0"):  # A second fix, and then none after all.
        await project.run(f"printf {text} >a")
        assert await project.changes() == (1, [], [])
        assert project.read("a") == text

    await project.run("printf 1 >.vscode/tasks.json")
    result = await project.copy_out(changed_only=True, overwrite=True)
    assert result["skipped"] == [".vscode/tasks.json (protected)", "x.log (ignored)"]
    assert "Protected paths" in str(result["notes"])

    await project.run("rm -r .vscode; mkdir __pycache__; touch __pycache__/a.pyc; printf 3 >a")
    result = await project.copy_out(changed_only=True, exclude=[".vscode"])
    assert (result["written"], result.get("notes", [])) == (["a"], [])


async def test_the_users_work_is_kept(project):
    project.write(dict.fromkeys(["both", "removed", "ours", "later"], "0"))
    await project.copy_in()
    await project.run("for name in both removed added later; do printf guest >$name; done")
    project.write(dict.fromkeys(["both", "ours", "added"], "user"))
    (project.path / "removed").unlink()
    assert await project.changes() == (1, [], ["added", "both", "removed"])
    project.write({"later": "user"})
    assert await project.changes() == (0, [], ["added", "both", "removed"])
    assert (await project.copy_out())["conflicts"] == ["added", "both", "later", "ours"]
    assert {project.read(name) for name in ("both", "ours", "added", "later")} == {"user"}
    await project.changes(overwrite=True)
    assert [project.read(name) for name in ("both", "ours", "later")] == ["guest", "user", "user"]


async def test_what_comes_out_is_harmless(project):
    project.write({"private": "0"})
    (project.path / "private").chmod(0o600)
    await project.copy_in()
    await project.run(
        r"touch $'a\e[2J' $'b\xe2\x80\xae' $'c\xf3\xa0\x81\x81' $'d\xff' setuid; mkfifo pipe;"
        "chmod 6777 setuid; echo 1 >private; chmod 666 private; ln -s /etc exit; git init -q"
    )
    arguments = {"machine": project.machine.name, "source": project.name}
    result = await project.machine.tools.client.call_tool(
        "copy_out", arguments | {"destination": project.name}
    )
    assert sorted(os.listdir(project.path)) == ["private", "setuid"]
    assert (project.path / "setuid").stat().st_mode & 0o7100 == 0o100
    assert (project.path / "private").stat().st_mode & 0o777 == 0o600
    skipped = result.structured_content["skipped"]
    assert len(skipped) == 7
    assert not set("\x1b\u202e\U000e0041") & set("".join(skipped) + result.content[0].text)
    assert sum(result.structured_content["sanitized"].values()) >= 3


async def test_mistakes_are_explained(project):
    async def code(tool, source, destination, machine=project.machine):
        return (await machine.error(tool, source=source, destination=destination)).split(":")[0]

    project.write({"a": "0"})
    file = f"{project.name}/a"
    assert await code("copy_in", "nope", "a") == "not_found"
    assert await code("copy_in", file, "/tmp") == "invalid_argument"
    assert await code("copy_in", "..", "a") == "policy_denied"
    assert await code("copy_in", file, "a", Machine(project.machine.tools, "nope")) == "not_found"
    assert await code("copy_out", "nope", file) == "not_found"
    assert await code("copy_out", "/etc/hostname", project.name) == "invalid_argument"
    assert await code("copy_out", "/etc/hostname", "../a") == "policy_denied"
    assert await code("copy_in", file, "/opt/a")
    await project.copy_in(source=file, destination="/opt/a", user="root")
