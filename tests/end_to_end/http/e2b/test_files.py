"""Files and watches, through E2B's own SDK."""

import io
import os

import anyio
import e2b
import pytest

from tests.support.clock import scaled
from tests.support.hosted import eventually

pytestmark = pytest.mark.slow


def test_files_go_in_and_out_whole(box):
    data = os.urandom(1_500_000) + bytes(3_000_000)
    for name, options in {"a": {}, "b": {"use_octet_stream": True}, "c": {"gzip": True}}.items():
        assert (
            box.files.write(f"d/{name}", io.BytesIO(data), **options).path == f"/home/user/d/{name}"
        )
        assert box.files.read(f"~/d/{name}", format="bytes") == data
    names = ['é "1".txt', "/tmp/new/100%.txt", "empty"]
    box.files.write_files([{"path": name, "data": name.removesuffix("empty")} for name in names])
    assert [box.files.read(name) for name in names] == [*names[:2], ""]

    assert box.files.write("x", "secret", user="root").path == "/root/x"
    assert box.files.read("/root/x", user="root") == "secret"
    for path in ("/root/x", "d"):
        with pytest.raises(e2b.InvalidArgumentException):
            box.files.read(path)
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("nothing")


def test_files_are_described_listed_moved_and_removed(box):
    assert [box.files.make_dir("d/sub") for _ in range(2)] == [True, False]
    box.files.write("d/f", "hello", metadata={"by": "me"})
    box.commands.run("ln -s sub d/link; ln -s nothing d/broken; touch d/sub/{1..1100}")
    info = box.files.rename("d/f", "d/g")
    assert (info.path, info.size, info.permissions) == ("/home/user/d/g", 5, "-rw-r--r--")
    assert (info.owner, info.group, info.metadata) == ("user", "user", {"by": "me"})
    assert [(each.name, each.type.value, each.symlink_target) for each in box.files.list("d")] == [
        ("broken", "symlink", "/home/user/d/nothing"),
        ("g", "file", None),
        ("link", "dir", "/home/user/d/sub"),
        ("sub", "dir", None),
    ]
    assert len(box.files.list("d", depth=2)) == 1104
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.write("d/g", "not written", metadata={"long": "x" * 5000})
    assert box.files.read("d/g") == "hello"
    for _ in range(2):
        box.files.remove("d")
    assert not box.files.exists("d")


def test_a_directory_is_watched_by_polling_and_by_a_stream(box):
    box.files.make_dir("d/sub")
    watch, seen = box.files.watch_dir("d", recursive=True, include_entry=True), []
    box.files.write("d/sub/f", "hello")
    eventually(lambda: seen.extend(watch.get_new_events()) or len(seen) == 3)
    assert [(each.type.value, each.name, each.entry.size) for each in seen] == [
        ("create", "sub/f", 5),
        ("write", "sub/f", 5),
        ("chmod", "sub/f", 5),
    ]
    watch.stop()

    async def stream():
        files, removed = (await e2b.AsyncSandbox.connect(box.sandbox_id)).files, anyio.Event()
        watch = await files.watch_dir(
            "d/sub",
            lambda event: (event.type.value, event.name) == ("remove", "f") and removed.set(),
        )
        await files.remove("d/sub/f")
        with anyio.fail_after(scaled(30)):
            await removed.wait()
        await watch.stop()

    anyio.run(stream)
