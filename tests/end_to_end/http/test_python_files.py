"""Files, copies and saved states in the Python API, on this host and through `firecell serve`."""

import errno
import hashlib
import pickle
import subprocess
import tracemalloc

import httpx2
import pytest

from sandbox_core import Firecell, FirecellError
from tests.support.hosted import SMALL, set_policy
from tests.support.world import start_server

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.fixture
def machine(where):
    with Firecell(**where).create(**SMALL) as machine:
        yield machine


def git(directory, *arguments):
    identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    return subprocess.check_output(["git", "-C", directory, *identity, *arguments], text=True)


@pytest.fixture
def project(tmp_path):
    files = {"app.py": "one\n", "src/lib.py": "", ".gitignore": "*.log\n.env\n", "x.log": ""}
    for name, text in (files | {".env": "KEY=secret"}).items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "project/link").symlink_to("app.py")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(tmp_path / "project", *arguments)
    return tmp_path / "project"


def test_files_are_arranged_listed_and_watched(machine):
    assert [machine.mkdir("d/sub"), machine.mkdir("d/sub")] == [True, False]
    with machine.watch("d") as watch:
        machine.write("d/a", "one two")
        assert [(each.kind, each.name) for each in watch.read(30).events[:1]] == [("create", "a")]
    machine.edit("d/a", "two", "three")
    machine.move("d/a", "d/sub/b")
    assert [each.name for each in machine.list("d", depth=2)] == ["sub", "b"]
    assert (machine.stat("d/sub/b").size_bytes, machine.read_page("d/sub/b").text) == (
        9,
        "one three",
    )
    machine.remove("d", recursive=True)
    machine.run("mkdir many; touch many/{1000..2100}")
    assert [each.name for each in machine.list("many")] == [str(n) for n in range(1000, 2101)]


def test_errors_are_also_the_built_in_ones(machine):
    machine.write("d/f", "")
    for kind, number, call, *arguments in [
        (FileNotFoundError, errno.ENOENT, machine.read, "nothing"),
        (FileNotFoundError, errno.ENOENT, machine.stat, "nothing"),
        (PermissionError, errno.EACCES, machine.read, "/etc/shadow"),
        (PermissionError, errno.EACCES, machine.write, "/etc/new", ""),
        (IsADirectoryError, errno.EISDIR, machine.read, "d"),
        (IsADirectoryError, errno.EISDIR, machine.write, "d", bytes(3 * MIB)),
        (NotADirectoryError, errno.ENOTDIR, machine.list, "d/f"),
        (FileExistsError, errno.EEXIST, machine.mkdir, "d/f"),
        (OSError, errno.ENOTEMPTY, machine.remove, "d"),
    ]:
        with pytest.raises(kind) as caught:
            call(*arguments)
        assert isinstance(caught.value, FirecellError)
        assert (caught.value.errno, caught.value.filename) == (number, arguments[0])
        sent = pickle.loads(pickle.dumps(caught.value))
        assert (str(sent), sent.reason, sent.errno) == (
            str(caught.value),
            caught.value.reason,
            number,
        )


def test_a_file_is_read_whatever_size_it_claims(machine):
    assert machine.stat("/proc/version").size_bytes == 0
    assert machine.read("/proc/version") == machine.run("cat /proc/version").stdout != b""


def test_a_big_file_flows_in_bounded_memory(machine):
    class Digest:
        write = (digest := hashlib.sha256()).update

    sent = hashlib.sha256()

    def pieces():
        for number in range(48):
            sent.update(piece := bytes([number]) * MIB)
            yield piece

    tracemalloc.start()
    try:
        machine.write("big", pieces())
        assert machine.read_into("big", Digest) == 48 * MIB
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()
    assert Digest.digest.digest() == sent.digest()

    def broken():
        yield bytes(3 * MIB)
        raise OSError(errno.EIO, "my own disk")

    with pytest.raises(OSError, match="my own disk") as caught:
        machine.write("big", broken())
    assert not isinstance(caught.value, FirecellError)
    assert machine.stat("big").size_bytes == 48 * MIB


def test_a_project_goes_in_and_comes_out_as_files_or_a_branch(machine, where, project, tmp_path):
    copied = machine.copy_in(project, "app")
    assert {each.split()[0] for each in copied.skipped} == {".env", "x.log"}
    assert machine.run("git status -s; ls -A; cat link", cwd="app").stdout.split() == [
        *(b".git", b".gitignore", b"app.py", b"link", b"src", b"one")
    ]
    machine.run("echo two > app.py; ln -s /etc/passwd out; echo x > .envrc", cwd="app")
    assert "+two" in machine.diff("app/app.py", since="copy_in").patch

    out = machine.copy_out("app", tmp_path / "new")
    names = {each.name for each in (tmp_path / "new").iterdir()}
    assert names == {".gitignore", "app.py", "link", "src"}
    assert {"out", ".envrc"} <= {each.split()[0] for each in out.skipped}

    branched = machine.copy_out("app", project, branch="work")
    assert (len(branched.commits), branched.protected) == (1, [".envrc"])
    assert git(project, "show", "work:app.py") == "two\n"

    (project / "app.py").write_text("mine\n")
    assert machine.copy_out("app", project, changed_only=True).conflicts == ["app.py"]
    assert (project / "app.py").read_text() == "mine\n"
    assert machine.copy_out("app", project, changed_only=True, overwrite=True).written == ["app.py"]

    machine.remove("app/src/lib.py")
    out = machine.copy_out("app", project, changed_only=True)
    assert (out.deleted, "`delete`" in str(out.notes)) == (["src/lib.py"], "url" not in where)


def test_one_file_is_copied_under_another_name(machine, tmp_path):
    (tmp_path / "a").write_text("text")
    machine.copy_in(tmp_path / "a", "b/b")
    machine.copy_out("b/b", tmp_path / "file")
    machine.copy_out("b", tmp_path / "directory")
    assert [(tmp_path / name).read_text() for name in ("file", "directory/b")] == ["text"] * 2
    for call, *paths in [(machine.copy_in, tmp_path / "x", "x"), (machine.copy_out, "x", tmp_path)]:
        with pytest.raises(FileNotFoundError):
            call(*paths)


def test_a_machine_is_found_saved_forked_and_exposed(served, where):
    set_policy(served.sandbox, "acme", more="[ingress]\nallow = true")
    firecell, labels = Firecell(**where), {"task": "a b&c"}
    with firecell.create("one", env={"A": "a"}, labels=labels, **SMALL) as machine:
        machine.checkpoint("clean")
        machine.write("f", "")
        assert machine.diff(since="clean").files.added == ["/home/agent/f"]
        machine.restore("clean")
        assert machine.info().checkpoints == ["clean"]
        machine.delete_checkpoint("clean")
        forks = machine.forks(2, "try")
        assert forks[1].run("echo $A; ls").stdout == b"a\n"
        assert [each.name for each in firecell.machines(labels=labels)] == ["one", "try-1", "try-2"]
        assert firecell.machines(labels={"task": "other"}) == []
        assert machine.set_networks([]) == []

        machine.exec(start_server("127.0.0.1", 8000))
        url = httpx2.URL(machine.expose(8000))
        machine.suspend()
        assert (machine.info().state, machine.info().checkpoints) == ("paused", [])
        host = {"Host": url.netloc.decode()}
        page = httpx2.get(url.copy_with(host="127.0.0.1"), headers=host, trust_env=False)
        assert page.text == "hello from one\n"
        machine.unexpose(8000)
        assert machine.info().ports == {}
