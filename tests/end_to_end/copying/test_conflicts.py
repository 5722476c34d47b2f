"""Work on either side outlives a copy, a restore and a dry run."""

import io
import tarfile

import pytest

from sandbox_core.api.base import MODEL
from sandbox_core.api.copies import CopyIn, CopyOut
from sandbox_core.api.hosted import OfferDownload, OfferUpload
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import FirecellError
from sandbox_core.rpc.client import SocketHost
from sandbox_core.workspace import Workspace
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.tar import tar_in, tar_out

pytestmark = pytest.mark.anyio


class Meddler:
    """The real daemon, with something else done just before the nth step of one kind."""

    def __init__(self, home, project, operation, nth, meddle):
        self._daemon = SocketHost(home.home)
        self._project = project
        self._operation, self._left, self._meddle = operation, nth, meddle

    async def call(self, tenant, request, progress=ignore_progress, caller=MODEL):
        self._left -= request.operation == self._operation
        if self._left == 0 and request.operation == self._operation:
            await self._meddle()
        return await self._daemon.call(tenant, request, progress, caller)

    async def copy(self, kind):
        project = self._project
        request = kind(machine=project.machine.name, source=project.name, destination=project.name)
        return await Workspace(self, project.path.parent, []).copy("local", request)


async def test_the_machines_work_outlives_another_copy_in(project):
    project.write(dict.fromkeys(["both", "edited", "removed", "ours", "gone", "gone-edited"], "0"))
    await project.copy_in()
    await project.run("for f in both edited added gone-edited; do printf m >$f; done; rm removed")
    project.write(dict.fromkeys(["both", "ours", "added", "new"], "h"))
    project.on_host("rm gone gone-edited")

    result = await project.copy_in()
    assert sorted(result["conflicts"]) == ["added", "both", "edited", "gone-edited", "removed"]
    assert (result["files"], result["deleted"]) == (2, ["gone"])
    assert await project.run("cat added both edited gone-edited ours new gone") == "mmmmhh0"

    assert (await project.copy_in(overwrite=True))["conflicts"] == []
    assert await project.run("cat added both edited removed") == "hh00"


async def test_what_was_copied_out_may_be_replaced_by_the_next_copy_in(project):
    project.write({"a": "0"})
    await project.copy_in()
    await project.run("printf 1 >a")
    await project.changes()
    project.write({"a": "2"})
    assert (await project.copy_in())["conflicts"] == []
    assert await project.run("cat a") == "2"


async def test_a_tree_that_was_removed_whole_is_copied_afresh(project):
    project.write({"a": "0", "sub/b": "0"})
    await project.copy_in()
    await project.run("rm -r ./*")
    assert (await project.copy_in())["files"] == 2


async def test_a_file_and_a_directory_never_replace_each_other(project):
    project.write({"was-file": "0", "was-directory/a": "0", "other": "0"})
    await project.copy_in()
    await project.run("rm -r was-*; mkdir was-file; touch was-file/work was-directory")
    project.write({"other": "1"})
    result = await project.copy_in(overwrite=True)
    assert (result["files"], result["conflicts"]) == (1, ["was-file", "was-directory/a"])


async def test_an_edit_in_the_middle_of_a_copy_in_is_kept(project, shared_home):
    project.write({"a": "0"})
    await project.copy_in()
    project.write({"a": "host"})
    meddler = Meddler(shared_home, project, "put_files", 1, lambda: project.run("printf m >a"))
    with pytest.raises(FirecellError, match="changed meanwhile"):
        await meddler.copy(CopyIn)
    assert await project.run("cat a; ls -A") == "ma\n"


async def test_a_deletion_conflicts_with_an_edit_on_the_host(project):
    project.write({"edited": "0", "untouched": "0"})
    await project.copy_in()
    await project.run("rm edited untouched")
    project.write({"edited": "user"})
    assert await project.changes() == (0, ["untouched"], ["edited"])


async def test_what_the_user_has_taken_back_does_not_return_unannounced(project):
    project.write({"a": "0"})
    await project.copy_in()
    await project.run("printf 1 >a; touch new")
    await project.changes()
    project.on_host("printf 0 >a; rm new")
    assert await project.changes() == (0, [], ["a", "new"])
    assert project.on_host("ls; cat a") == "a\n0"


async def test_a_restore_takes_back_the_machines_work_and_never_the_users(project):
    project.write(dict.fromkeys(["undone", "users", "both"], "0"))
    await project.copy_in()
    await project.machine.call("checkpoint", name=project.name)
    project.write({"users": "user", "both": "user"})
    await project.copy_in()
    await project.run("printf 1 >>undone; printf 1 >>both; touch new")
    assert await project.changes() == (3, [], [])

    await project.machine.call("restore_checkpoint", name=project.name)
    assert await project.changes() == (1, ["new"], ["both"])
    assert [project.read(name) for name in ("undone", "users", "both")] == ["0", "user", "user1"]


@pytest.mark.parametrize(("kind", "step"), [(CopyIn, "put_files"), (CopyOut, "get_files")])
async def test_a_restore_in_the_middle_fails_the_copy(project, shared_home, kind, step):
    project.write({str(i): "0" for i in range(300)})
    await project.copy_in()
    await project.run("for f in *; do printf 1 >$f; done")
    await project.machine.call("checkpoint", name=project.name)
    await project.run("for f in *; do printf 2 >$f; done")
    if kind is CopyIn:
        await project.changes()
        project.write({str(i): "3" for i in range(300)})
    on_host = project.on_host("cat ./*")

    def restore():
        return project.machine.call("restore_checkpoint", name=project.name)

    with pytest.raises(FirecellError, match=r"not_ready: .* was restored"):
        await Meddler(shared_home, project, step, 2, restore).copy(kind)
    assert (project.on_host("cat ./*"), await project.run("cat *")) == (on_host, "1" * 300)
    await project.machine.call("delete_saved_state", name=project.name)


@pytest.mark.parametrize("change", ["printf 2 >same", "touch new", "rm same"])
async def test_a_tree_that_changes_while_it_is_read_is_not_written(project, shared_home, change):
    project.write({"a": "0", "same": "0"})
    await project.copy_in()
    await project.run("printf 1 >a")
    with pytest.raises(FirecellError, match="changed during the copy"):
        await Meddler(shared_home, project, "get_files", 1, lambda: project.run(change)).copy(
            CopyOut
        )
    assert project.read("a") == "0"

    unwanted = "mkdir __pycache__"
    await Meddler(shared_home, project, "get_files", 1, lambda: project.run(unwanted)).copy(CopyOut)
    assert project.read("a") == "1"


async def test_nothing_of_a_dry_run_comes_out(project):
    project.write({"a": "0"})
    await project.copy_in()
    machine, command = project.machine, f"printf dry >{project.name}/a; echo done; sleep 600"
    job = (await machine.exec(command, rollback="always", wait_s=1))["job"]
    assert "`rollback`" in await machine.error(
        "copy_out", source=project.name, destination=project.name
    )
    await machine.call("send_to_job", job=job, signal="KILL")
    assert (await machine.call("read_job", job=job, wait_s=50))["rolled_back"]
    assert await project.changes() == (0, [], [])
    assert project.read("a") == "0"


async def test_a_single_file_is_reported_by_the_name_that_it_got(project):
    project.write({"ci.yml": "0"})
    await project.copy_in()
    paths = {"source": f"{project.name}/ci.yml", "destination": f"{project.name}/ci.proposed.yml"}
    assert (await project.copy_out(**paths))["written"] == ["ci.proposed.yml"]


@pytest.mark.slow
async def test_a_directory_too_large_for_one_answer_comes_out_whole(project):
    await project.copy_in()
    await project.run("seq -f \"%g$(printf '%0240d' 0)\" 8000 | xargs touch")
    assert (await project.copy_out())["files"] == len(list(project.path.iterdir())) == 8000


async def test_an_archive_is_held_to_the_same_rules(project, shared_home):
    async def upload(**options):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(project.path, ".")

        async def chunks():
            yield packed.getvalue()

        request = OfferUpload(machine=guest.machine, destination=project.name, **options)
        return await tar_in.unpack(guest, request, chunks())

    guest = GuestTree(SocketHost(shared_home.home), "local", MODEL, project.machine.name, "agent")
    project.write({"a": "0", "b": "0", ".npmrc": "0", ".aws/config": "0"})
    project.on_host("git init -q; git add .; git commit -qm host")
    assert "overlooks" in str((await upload()).notes)
    assert await project.run("git status -s; ls -A") == ".git\na\nb\n"
    assert (await upload()).conflicts == []

    await project.run("printf m >a; git commit -qam machine")
    project.write({"b": "h"})
    assert (await upload()).conflicts == [".git/", "a"]
    assert await project.run("git log -1 --format=%s --name-only; cat a b") == "machine\n\na\nmh"

    download = OfferDownload(machine=guest.machine, source=project.name, changed_only=True)
    packing = await tar_out.plan(guest, download)
    assert b"".join([chunk async for chunk in packing.stream()])
    project.write({"a": "merged"})
    assert (await upload()).conflicts == [".git/"]
    assert (await upload(overwrite=True)).conflicts == []
    assert await project.run("git log --all --format=%s; cat a") == "host\nmerged"


@pytest.mark.parametrize("changed_only", [True, False])
async def test_delete_removes_only_what_the_host_has_not_changed(project, changed_only):
    names = ("old/deep/renamed", "edited", "kept/gone", ".github/ci.yml", "stays")
    project.write(dict.fromkeys(names, "1"))
    await project.copy_in()
    await project.run("mv old/deep/renamed new; rm -r old edited kept .github")
    project.write({"edited": "mine", "kept/untracked": "mine"})
    result = await project.copy_out(changed_only=changed_only, delete=True, overwrite=True)
    assert (result["deleted"], result["conflicts"]) == (
        ["kept/gone", "old/deep/renamed"],
        ["edited"],
    )
    assert result["skipped"] == [".github/ci.yml (protected)"]
    left = project.on_host("find . -mindepth 1 -printf '%P\\n' | sort").split()
    assert left == [".github", ".github/ci.yml", "edited", "kept", "kept/untracked", "new", "stays"]
    assert await project.changes(delete=True) == (0, [], ["edited"])


async def test_a_file_that_a_copy_deleted_comes_back_after_a_restore(project):
    project.write({"file": "1", "other": "1"})
    await project.copy_in()
    await project.machine.call("checkpoint", name="before-deleting")
    await project.run("rm file")
    assert await project.changes(delete=True) == (0, ["file"], [])
    assert await project.changes(delete=True) == (0, [], [])
    await project.machine.call("restore_checkpoint", name="before-deleting")
    assert (await project.changes(), project.read("file")) == ((1, [], []), "1")


async def test_delete_spares_a_file_in_another_directory_that_no_copy_wrote(project):
    project.write({"app/file": "1", "app/other": "1", "elsewhere/file": "1"})
    await project.copy_in(source=f"{project.name}/app")
    await project.run("rm file")
    result = await project.changes(destination=f"{project.name}/elsewhere", delete=True)
    assert (result, project.read("elsewhere/file")) == ((0, [], ["file"]), "1")


@pytest.mark.parametrize(
    ("move", "new"), [("mv data .github", ".github"), ("mv data ../big; ln -s ../big data", "data")]
)
async def test_delete_waits_while_a_file_may_have_a_name_that_did_not_come_out(project, move, new):
    project.write({"data/file": "1", "gone": "1"})
    await project.copy_in()
    await project.run(f"rm gone; {move}")
    result = await project.copy_out(changed_only=True, delete=True)
    assert any("still on the host" in note for note in result["notes"])
    assert (project.read("data/file"), project.read("gone")) == ("1", "1")
    await project.copy_out(changed_only=True, delete=True, exclude=[new])
    assert not (project.path / "gone").exists()
