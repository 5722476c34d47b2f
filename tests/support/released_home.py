"""A small home as a release wrote it, which every later release must open.

`python -m tests.support.released_home` writes this release's. Never write one again once it has
been released. What is Debian's, and so also saved memory, is left out, as are private keys.
`unpack` puts today's kernel and image in their place, and keeps the release's own guest agent.
"""

import os
import shutil
import subprocess
import tarfile
from importlib.metadata import version
from pathlib import Path

import anyio

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.engines.bundle import Bundle, link_or_import
from sandbox_core.engines.layers import forms
from sandbox_core.engines.vmm import files
from sandbox_core.engines.vmm.engine import create_empty_memory
from sandbox_core.home import cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit
from tests.support import processes
from tests.support.homes import open_home
from tests.support.mcp import connect

DIRECTORY = Path(__file__).parents[1] / "released_homes"

_KEPT = ("store.sqlite3", "accounts.sqlite3", "policy.toml", "policies", "audit", "bundles")
_LEFT_OUT = {*files.BOOT_FILES, files.MEMORY, files.STATE} - {"agent.img"}
_COPIED_FROM_THE_IMAGE = "upper/etc/ssl/certs/ca-certificates.crt"


async def _furnish(sandbox):
    sandbox.environment |= {"USER": "operator", "SUDO_USER": ""}
    sandbox.set_policy("allow_persistent = true", '[egress]\nallow = ["api.example.com"]')
    sandbox.cli("tenant", "set-policy", "acme", "locked")
    sandbox.cli("token", "create", "acme")
    async with connect(sandbox) as tools:
        machine = await tools.create(
            name="kept", persistent=True, memory_mib=256, disk_gib=1, egress=["api.example.com"]
        )
        await machine.run("echo early > file")
        await machine.call("checkpoint", name="early")
        await machine.run("echo middle > file")
        await machine.call("save_snapshot", name="middle")
        await machine.run("echo late | tee file", request_id="the-last-command")
    sandbox.cli("daemon", "stop")
    sandbox.query("DELETE FROM templates")


def _strip(disk):
    """Leaves only the blocks that are in use, and none that came from the image."""
    draft = disk.with_name("draft")
    subprocess.run(["cp", "--sparse=always", disk, draft], check=True)
    disk.unlink()
    assert subprocess.run(["e2fsck", "-fy", draft], capture_output=True).returncode <= 1
    for command in (
        ["debugfs", "-w", "-R", f"rm {_COPIED_FROM_THE_IMAGE}", draft],
        ["e2image", "-ra", draft, disk],
    ):
        subprocess.run(command, check=True, capture_output=True)
    draft.unlink()
    assert subprocess.run(["grep", "-qF", "BEGIN CERTIFICATE", disk]).returncode == 1


def write():
    processes.adopt_orphans()
    os.environ["FIRECELL_BACKEND"] = "qemu"
    with open_home() as sandbox:
        anyio.run(_furnish, sandbox)
        for name in sandbox.stray_bundles():
            shutil.rmtree(sandbox.home.bundles / name)
        for path in list(sandbox.home.bundles.rglob("*")):
            if path.name in _LEFT_OUT | forms.all_names(files.MEMORY):
                path.unlink()
            elif path == forms.map_of(disk := path.with_name(files.DISK)):
                forms.make_plain(disk)
                _strip(disk)
                forms.make_layered(disk)
        DIRECTORY.mkdir(exist_ok=True)
        archive = DIRECTORY / f"{version('firecell')}.tar.gz"
        options = ["--sparse", "--owner=0", "--group=0", "--numeric-owner"]
        subprocess.run(["tar", *options, "-czf", archive, "-C", sandbox.path, *_KEPT], check=True)


async def unpack(archive, sandbox):
    with tarfile.open(archive) as tar:
        tar.extractall(sandbox.path, filter="data")
    kit = await ensure_kit(Cache(cache_directory()), None, ignore_progress)
    for manifest in sandbox.home.bundles.rglob("manifest.json"):
        bundle = Bundle(manifest.parent)
        for source, name in zip(kit.files, files.BOOT_FILES, strict=True):
            if name in _LEFT_OUT:
                link_or_import(source, bundle / name, sandbox.home.imports)
        create_empty_memory(bundle, bundle.manifest().size)
        (bundle / files.STATE).write_text("left out")
        bundle.seal(files.STATE, "agent.img")


if __name__ == "__main__":
    write()
