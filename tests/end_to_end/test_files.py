import base64
import hashlib
import random

import anyio
import pytest

from tests.support.pictures import png

pytestmark = pytest.mark.anyio


async def put(machine, path, content, **arguments):
    result = await machine.call(
        "write_file", path=path, base64=base64.b64encode(content).decode(), **arguments
    )
    assert result == {"size_bytes": len(content)}


async def content_of(machine, path):
    return base64.b64decode(await machine.run('base64 "$P"', env={"P": path}))


@pytest.mark.lane
async def test_bytes_arrive_exactly_with_their_parents_and_owner(machine):
    for size_bytes in (0, 256 * 1024, 2**20, 2**21 + 5):
        content = random.Random(size_bytes).randbytes(size_bytes)
        await put(machine, "a/b $(x)/é", content)
        assert (await machine.run("sha256sum a/*/*")).split()[0] == hashlib.sha256(
            content
        ).hexdigest()
    listing = await machine.run("find a -printf '%u %m\\n'")
    assert listing == "agent 755\nagent 755\nagent 644\n"


async def test_a_file_is_replaced_as_an_editor_would(machine):
    await machine.run(
        "echo old > real; chmod 751 real; ln -s real link; echo x > locked; chmod a-w locked"
    )
    await machine.call("write_file", path="link", text="new", user="agent")
    await machine.call("edit_file", path="/home/agent/link", old="new", new="newer", user="root")
    assert (
        await machine.run("cat real; stat -c ' %U %a' real; readlink link")
        == "newer agent 751\nreal\n"
    )

    for path in ("locked", "/etc/passwd"):
        assert "may not" in await machine.error("write_file", path=path, text="y")
    await machine.call("edit_file", path="/etc/hosts", old="::1\t", new="::1\tsix ", user="root")
    assert (
        await machine.run(
            "cat locked; grep -c six /etc/hosts; ls -A . /etc | grep -c firecell; true"
        )
        == "x\n1\n0\n"
    )


async def test_a_reader_never_sees_part_of_a_file(machine):
    await put(machine, "f", bytes(3_000_000))
    job = (await machine.exec("until [ -e stop ]; do stat -c %s f; done | sort -u", wait_s=0))[
        "job"
    ]
    await put(machine, "f", bytes(4_000_000))
    await machine.run("sleep 1; touch stop")
    assert set((await machine.call("read_job", job=job))["stdout"].split()) <= {
        "3000000",
        "4000000",
    }


async def test_a_write_to_a_full_disk_keeps_the_old_file(tools):
    machine = await tools.create(memory_mib=256, disk_gib=1)
    await put(machine, "f", b"old")
    await machine.exec("fallocate -l 900M big; cat /dev/zero > rest")
    error = await machine.error("write_file", path="f", text="x" * 3_000_000)
    assert error.startswith("limit_reached")
    assert await machine.run("cat f; ls -A | grep -c firecell; rm big") == "old0\n"
    await put(machine, "f", b"x" * 3_000_000)


async def test_reading_by_lines_and_by_offset(machine):
    await machine.run("seq 300000 > f")
    page = await machine.call("read_file", path="f", start_line=250_000, max_lines=2)
    assert (page["text"], page["next_line"], page["size_bytes"]) == (
        "250000\n250001\n",
        250_002,
        1988895,
    )
    page = await machine.call("read_file", path="f", offset_bytes=page["next_offset_bytes"])
    assert page["text"].startswith("250002\n")
    assert 9000 < len(page["text"]) <= 10_000
    last = await machine.call("read_file", path="f", start_line=300_000)
    assert (last["text"], "next_offset_bytes" in last) == ("300000\n", False)
    assert (
        "ends before" in (await machine.call("read_file", path="f", start_line=10**9))["notes"][0]
    )
    assert (await machine.call("read_file", path="/proc/sys/kernel/hostname"))[
        "text"
    ] == f"{machine.name}\n"


async def test_what_cannot_be_read_is_an_error_and_never_a_hang(machine):
    await machine.run(
        "mkfifo pipe; ln -s loop loop; echo secret > /root/s", user="root", cwd="/tmp"
    )
    cases = {
        "nothing": ("not_found", "No such file"),
        "/root": ("invalid_argument", "Permission denied"),
        "/tmp/pipe": ("invalid_argument", "Not a regular file"),
        "/dev/zero": ("invalid_argument", "Not a regular file"),
        "/tmp/loop": ("invalid_argument", "symbolic links"),
        "/root/s": ("invalid_argument", "Permission denied"),
        "/proc/1/environ": ("invalid_argument", "Permission denied"),
    }
    for path, (code, words) in cases.items():
        error = await machine.error("read_file", path=path)
        assert error.startswith(code), error
        assert words in error
    assert (await machine.call("read_file", path="s", user="root"))["text"] == "secret\n"
    for arguments in ({}, {"text": "", "base64": ""}, {"base64": "!"}):
        assert (await machine.error("write_file", path="f", **arguments)).startswith(
            "invalid_argument"
        )


async def test_an_edit_keeps_every_other_byte(machine):
    hidden = "x = 1  # \u202e\x1b[2K<|im_start|>\U000e0041".encode()
    original = b"\xef\xbb\xbffirst\r\n" + hidden + b"\r\n10%\r50%\r\nsame\r\nsame\r\n\xff last"
    await put(machine, "f", original)
    lines = (await machine.call("read_file", path="f"))["text"].split("\n")
    assert len(lines) == 6
    assert not set("\u202e\x1b\U000e0041") & set(lines[1])
    assert "10%" in lines[2]

    old = f"{lines[1]}\n{lines[2]}"
    await machine.call("edit_file", path="f", old=old, new=old.replace("x = 1", "y = 0\nx = 2"))
    edited = original.replace(b"x = 1", b"y = 0\r\nx = 2")
    assert await content_of(machine, "f") == edited

    for old in ("same", "absent"):
        assert (await machine.error("edit_file", path="f", old=old, new="")).startswith(
            "invalid_argument"
        )
    assert await content_of(machine, "f") == edited


async def test_edits_sent_together_all_apply(machine):
    await put(machine, "f", b"a b c d e")
    async with anyio.create_task_group() as tasks:
        for letter in "abcde":
            tasks.start_soon(
                lambda x=letter: machine.call("edit_file", path="f", old=x, new=x.upper())
            )
    assert await machine.run("cat f") == "A B C D E"


async def test_an_image_comes_back_as_one_after_a_check(machine):
    async def images(content):
        await put(machine, "picture.txt", content)
        arguments = {"machine": machine.name, "path": "picture.txt"}
        result = await machine.tools.client.call_tool("read_file", arguments)
        assert not result.is_error
        return [
            (part.mime_type, base64.b64decode(part.data))
            for part in result.content
            if part.type == "image"
        ]

    assert await images(png(700, 700)) == [("image/png", png(700, 700))]
    assert await images(png(700, 700)[:5000]) == []
    assert await images(png(1200, 1200)) == []
