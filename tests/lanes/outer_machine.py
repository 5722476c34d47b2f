"""A machine with a working /dev/kvm, for a host that has none.

QEMU emulates AMD's virtualization, so real Firecracker runs inside an emulated guest. That proves
behaviour and says nothing of speed. The outer machine is an ordinary firecell guest, with a disk
that holds this checkout and the cache.
"""

import dataclasses
import itertools
import os
import shutil
import subprocess
import tarfile
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.config import Config
from sandbox_core.engines.bundle import Size
from sandbox_core.engines.engines import open_engines
from sandbox_core.guest.client import Command
from sandbox_core.images import debian
from sandbox_core.images.cache import entry_name
from sandbox_core.images.kit import ensure_kit
from tests.lanes.firecracker_binaries import for_outer_machine, pip
from tests.support import unprivileged

CHECKOUT = Path(__file__).parents[2]
# With two processors, nesting is reported to be unreliable.
_SIZE = Size(vcpus=1, memory_mib=6144, disk_gib=16)
# Without cx16, which QEMU gets wrong, for the kernels of the guests within it too.
_CPU = "max,erms=off,fsrm=off,la57=off,cx16=off,vendor=AuthenticAMD"
_PACKAGES = ("python3", "python3-venv", "bubblewrap", "e2fsprogs", "kmod", "mount")
_REQUIREMENTS = ("hypothesis", "psutil", "pytest", "pytest-timeout")
_POLL_S = 1
_PASSED_ON = ("FIRECELL_TEST_SEED", "FIRECELL_TEST_WRITTEN_MIB")
_SITE = "opt/venv/lib/python3.13/site-packages"

ENVIRONMENT = {
    "FIRECELL_CACHE": "/mnt/cache",
    "TMPDIR": "/mnt/tmp",
    "FIRECELL_DEADLINE_SCALE": "4",
    **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
}
PYTHON = "/opt/venv/bin/python"
FIRECRACKER = Path("/mnt/firecracker")

# The writable disk is mounted again without the overlay, so that hard links work as on a host.
_PREPARE = f"""
set -e
mount /dev/vdd /mnt
mount -o ro /dev/vda /media
modprobe -d /media -a kvm_amd fuse tun nf_tables nft_tproxy
chown -R {unprivileged.UID} /mnt/cache /mnt/checkout
mkdir -m 1777 /mnt/tmp
mount -o remount,bind,rw /sys/fs/cgroup
echo +io > /sys/fs/cgroup/cgroup.subtree_control
echo +cpu +memory +io > /sys/fs/cgroup/jobs/cgroup.subtree_control
echo /mnt/checkout > /{_SITE}/checkout.pth
"""


async def _image(cache):
    inputs = [(CHECKOUT / name).read_bytes() for name in ("constraints.txt", "pyproject.toml")]

    async def build(directory):
        await pip(
            *("install", CHECKOUT, *_REQUIREMENTS, "-c", CHECKOUT / "constraints.txt"),
            *("--target", directory / "site", "--python-version", "3.13", "--no-compile"),
        )
        for package in ("mcp_server", "policies", "sandbox_core"):
            shutil.rmtree(directory / "site" / package)  # The checkout's own are used.
        with tarfile.open(directory / "site.tar", "w") as tar:
            tar.add(directory / "site", ".")
        shutil.rmtree(directory / "site")
        commands = (
            'chroot "$1" python3 -m venv --without-pip /opt/venv',
            f"tar-in '{directory / 'site.tar'}' /{_SITE}",
            # Here at native speed, rather than at each import under emulation.
            f'chroot "$1" python3 -m compileall -qq -j0 /{_SITE} || true',
            'mkdir "$1/home/agent"',
        )
        recipe = debian.Recipe("the lane's image", "apt", _PACKAGES, commands)
        await debian.build_disk(recipe, directory / "image.img", None, ignore_progress)
        (directory / "site.tar").unlink()

    name = entry_name("lane-image", *inputs, *_PACKAGES, *_REQUIREMENTS)
    return await cache.ensure(name, build, ignore_progress) / "image.img"


def _stage(payload, kit, firecracker):
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (payload / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, payload / "checkout" / name)
    for entry in {path.parent for path in kit.files}:
        shutil.copytree(entry, payload / "cache" / entry.name)
    shutil.copytree(firecracker, payload / "firecracker")
    subprocess.run(["chmod", "-R", "a+rX", payload], check=True)


class OuterMachine:
    def __init__(self, guest):
        self._guest = guest
        self._jobs = itertools.count()

    async def run(self, command, environment, timeout_s):
        """The exit code and the output, which is also printed as it comes."""
        job, printed = f"lane-{next(self._jobs)}", 0
        spec = Command(f"exec 2>&1; {command}", "root", env=environment, timeout_s=timeout_s)
        await self._guest.agent.start(job, spec, 0)
        while True:
            # Not a long wait in the guest. With nesting it can sleep through its own timers, until
            # the next request interrupts it.
            await anyio.sleep(_POLL_S)
            report = await self._guest.agent.read(job)
            output = (report.stdout.head + report.stdout.tail).decode(errors="replace")
            print(output[printed:], end="", flush=True)
            printed = len(output)
            if report.end is not None:
                return report.end.exit_code, output


@asynccontextmanager
async def outer_machine(home, cache):
    kit = await ensure_kit(cache, None, ignore_progress)
    payload = home.path / "payload"
    _stage(payload, kit, await for_outer_machine(cache))
    outer_kit = dataclasses.replace(kit, image_disk=await _image(cache))
    async with open_engines(home, cache, Config()) as engines:
        engine = dataclasses.replace(await engines.get("qemu"), cpu=_CPU)
        guest = engine.new_guest(engine.manifest("lane", _SIZE))
        try:
            await engine.create_bundle(guest, outer_kit, "-d", payload)
            await engine.start(guest, restoring=False)
            await guest.agent.ping(timeout_s=120)
            await guest.agent.refresh("outer")
            outer = OuterMachine(guest)
            code, output = await outer.run(_PREPARE, {}, 120)
            assert code == 0, output
            yield outer
        finally:
            await guest.destroy()
