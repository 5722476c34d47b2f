"""`diff_machine(since="copy_in")`."""

import pytest

pytestmark = pytest.mark.anyio


async def diff(machine, project):
    result = await machine.call("diff_machine", since="copy_in", path=project.name)
    top = f"/home/agent/{project.name}/"
    files = {
        kind: [path.removeprefix(top) for path in paths]
        for kind, paths in result["files"].items()
        if paths and "more" not in kind
    }
    return files, result.get("patch") or "", result.get("notes", [])


async def test_it_shows_the_work_and_not_what_was_copied(project, machine):
    project.write({name: f"{name} 1\n" for name in ("edit", "same", "gone", "run", "d/e/f")})
    (project.path / "picture").write_bytes(b"\0\1")
    project.on_host("ln -s edit link; ln -s edit kept; git init -q; git add .; git commit -qm one")
    await project.copy_in()
    assert await diff(machine, project) == ({}, "", [])

    await project.run(
        "echo edit 2 > edit; echo same 1 > same; rm -r gone d; chmod +x run; ln -sf same link; "
        "echo new > added; echo > picture; git add -A; git commit -qm two; touch ../elsewhere"
    )
    project.write({"edit": "the host's own\n"})
    files, patch, notes = await diff(machine, project)
    assert files == {
        "added": ["added"],
        "modified": ["edit", "link", "picture", "run"],
        "deleted": ["d/e/f", "gone"],
    }
    assert all(line in patch for line in ("-edit 1\n+edit 2\n", "-gone 1\n", "+new\n"))
    assert "leaves out 2 " in notes[0]
    everywhere = await machine.call("diff_machine", since="copy_in")
    assert "/home/agent/elsewhere" not in everywhere["files"]["added"]


async def test_each_fork_and_restore_compares_with_its_own_copy(project, machine):
    project.write({"a": "first\n", "b": "b\n"})
    await project.copy_in()
    await project.run("echo mine > b")
    await machine.call("checkpoint", name="first")
    fork = await machine.fork()

    project.write({"a": "second\n"})
    await project.copy_in()
    await project.run("echo third > a")
    await fork.run(f"echo forked > {project.name}/a")
    files, patch, _ = await diff(machine, project)
    assert (files, "-second\n+third\n" in patch) == ({"modified": ["a", "b"]}, True)
    assert "-first\n+forked\n" in (await diff(fork, project))[1]
    await fork.call("destroy_machine")

    await machine.call("restore_checkpoint", name="first")
    await project.run("echo again > a")
    assert "-first\n+again\n" in (await diff(machine, project))[1]


async def test_what_cannot_be_listed_is_not_called_deleted(project, machine):
    project.write({"loop/a": "a\n", "file/b": "b\n"})
    await project.copy_in()
    await project.run("rm -r loop file; ln -s loop loop; touch file")
    files, _, _ = await diff(machine, project)
    assert (files["modified"], files["deleted"]) == (["loop/a"], ["file/b"])


async def test_a_machine_with_no_copy_says_so(machine):
    empty = await machine.tools.create()
    assert "Leave out `since`" in await empty.error("diff_machine", since="copy_in")
    await empty.call("destroy_machine")
