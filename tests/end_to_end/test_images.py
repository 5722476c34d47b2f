"""`firecell image`, on real machines and against a real registry."""

import json
import signal
import subprocess
import tarfile

import pytest

from tests.support import oci
from tests.support.homes import open_home
from tests.support.mcp import connect

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(900)]

LONG_TARGET = "/" + "/".join(["a-long-name"] * 15)
# It has no shell, no libc, no /etc and no /tmp.
LAYERS = [
    [
        oci.directory("app", uid=1000, gid=1000),
        oci.file("app/kept", b"first"),
        oci.file("app/removed"),
        oci.file("app/emptied/old"),
        oci.file("private", b"roots", mode=0o600),
    ],
    [
        oci.file("app/kept", b"second", uid=33, gid=34),
        oci.hard_link("app/same", "app/kept"),
        oci.symlink("app/link", LONG_TARGET),
        oci.whiteout("app/removed"),
        oci.opaque("app/emptied"),
    ],
]
ENV = ["GREETING=two words=$(x)\nand a line", "PATH=/app/bin", "HOME=/nowhere"]


@pytest.fixture(scope="module")
def sandbox():
    """It follows this host's own mirrors, for apt."""
    with open_home() as sandbox:
        sandbox.configure(mirror=None)
        yield sandbox


@pytest.fixture
async def tools(sandbox):
    async with connect(sandbox) as tools:
        yield tools
    assert json.loads(sandbox.cli("machine", "list", "--json").stdout)["machines"] == []
    assert not list(sandbox.home.images("local").glob(".*"))


def image(sandbox, *arguments, check=True):
    return sandbox.cli("image", *map(str, arguments), check=check, input="")


@oci.needs("skopeo", "docker-registry")
async def test_an_image_with_no_bash_comes_from_a_registry_and_can_be_built_on(
    sandbox, tools, tmp_path
):
    with oci.registry() as registry:
        reference = registry.push("team/app", LAYERS, env=ENV, working_dir="/app")
        assert "--insecure" in image(sandbox, "import", "app", reference, check=False).stderr
        image(sandbox, "import", "app", reference, "--insecure")
    assert (await tools.call("list_machines"))["images"] == ["base", "full", "data", "app"]

    machine = await tools.create(image="app", memory_mib=256)
    seen = await machine.run('pwd; whoami; echo "$HOME $GREETING"; ls . emptied; readlink link')
    assert seen == (
        "/app\nagent\n/home/agent two words=$(x)\nand a line\n"
        f".:\nemptied\nkept\nlink\nsame\n\nemptied:\n{LONG_TARGET}\n"
    )
    owners = await machine.run("stat -c '%u:%g %a %h' kept; stat -c '%u:%g %a' / /tmp; cat same")
    assert owners == "33:34 644 2\n0:0 755\n0:0 1777\nsecond"
    assert "Permission denied" in (await machine.exec("cat /private"))["stderr"]
    assert await machine.run("cat /private", user="root") == "roots"
    result = await machine.exec("cd /tmp; export A=1; touch new", shell="one")
    assert result["effects"]["files"] == {"added": ["/tmp/new"]}
    await machine.call("write_file", path="note", text="hello")
    assert await machine.run("echo $PWD $A; cat ~/note", shell="one") == "/tmp 1\nhello"

    profiles = "echo export A=1 > ~agent/.profile; echo 'tar() { echo GNU; }' > ~root/.profile"
    (tmp_path / "script").write_text(f"echo more > added; {profiles}")
    image(sandbox, "build", "app", "--from=app", "--script", tmp_path / "script", "--replace")
    built = await tools.create(image="app", memory_mib=256)
    image(sandbox, "remove", "app", "-y")
    assert await built.run("cat added; echo $A $PATH") == "more\n1 /app/bin:/run/firecell/bin\n"
    child = await machine.fork()
    assert await child.run("test ! -e added && cat kept") == "second"
    assert "base, full" in await tools.error("create_isolated_machine", image="app")
    for each in (machine, built, child):
        await each.call("destroy_machine")


@oci.needs("skopeo")
async def test_hostile_layers_reach_nothing_on_the_host(sandbox, tools, tmp_path):
    (victim := tmp_path / "victim").write_text("untouched")
    layers = [
        [
            oci.symlink("way-out", str(tmp_path)),
            oci.symlink(".firecell.json", str(victim)),
            oci.file("../" * 20 + f"{tmp_path}/climbed", b"x"),
            oci.member("disk", tarfile.BLKTYPE, devmajor=254, devminor=0),
            oci.file("ordinary", b"arrived"),
            oci.directory("closed", mode=0o700),
            oci.file("etc/passwd", b"node:x:1000:1000::/home/node:/bin/sh"),
        ],
        [oci.file("way-out/victim", b"overwritten")],
    ]
    oci.write_archive(tmp_path / "image.tar", layers, kind="docker", working_dir="/closed")
    image(sandbox, "import", "hostile", tmp_path / "image.tar", "--tenant=other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["image.tar", "victim"]
    assert victim.read_text() == "untouched"

    assert "no image `hostile`" in await tools.error("create_isolated_machine", image="hostile")
    async with connect(sandbox, "--tenant=other") as theirs:
        machine = await theirs.create(image="hostile", memory_mib=256)
        assert await machine.run(f"cat /ordinary {victim}") == "arrivedoverwritten"
        assert await machine.run("whoami; pwd") == "agent\n/home/agent\n"
        assert await machine.run("pwd", user="root") == "/closed\n"
        await machine.call("destroy_machine")


async def test_a_build_installs_packages_and_runs_its_script_in_a_machine(sandbox, tools, tmp_path):
    script = tmp_path / "set up.sh"
    script.write_text("echo trying; false; echo never")
    failed = image(sandbox, "build", "mine", "--script", script, check=False)
    assert ("trying" in failed.stderr, "never" in failed.stderr) == (True, False)
    assert "mine" not in image(sandbox, "list").stdout

    script.write_text(f"mkdir -p {tmp_path}; hello > {tmp_path}/made; rm /usr/bin/rg")
    script.write_text(script.read_text() + "; echo 192.0.2.1 added.test >> /etc/hosts")
    assert (
        "xattr" not in image(sandbox, "build", "mine", "--package=hello", "--script", script).stderr
    )
    assert not (tmp_path / "made").exists()
    assert "--replace" in image(sandbox, "build", "mine", "--package=hello", check=False).stderr
    machine = await tools.create(image="mine", memory_mib=256)
    check = f"cat {tmp_path}/made; ! which rg; stat -c %U /opt/venv; python -c 'print(1)'; hostname"
    assert await machine.run(check) == f"Hello, world!\nagent\n1\n{machine.name}\n"
    assert not any((await machine.call("diff_machine"))["files"].values())
    await machine.run("getent hosts added.test localhost && ! grep making /etc/hosts")
    await machine.call("destroy_machine")


async def test_a_build_whose_terminal_is_closed_leaves_nothing(sandbox, tools, tmp_path):
    (tmp_path / "script").write_text("echo begun; sleep 600")
    command = [*sandbox.command, "image", "build", "cut", "--script", tmp_path / "script"]
    with subprocess.Popen(command, env=sandbox.environment, stderr=subprocess.PIPE) as build:
        assert b"begun\n" in iter(build.stderr.readline, b"")
        build.send_signal(signal.SIGHUP)
        assert b"no image was made" in build.stderr.read()
