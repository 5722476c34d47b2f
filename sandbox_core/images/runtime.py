"""The runtime: the kernel, and the read-only disk with the guest agent's interpreter.

It is the same for every image, so an image needs no kernel, no Python and no shell.
"""

import lzma
import re
import stat
import tarfile
from pathlib import Path

import zstandard

from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.images import debian
from sandbox_core.images.cache import Cache, entry_name
from sandbox_core.system import architecture

KERNEL = "kernel"
INITRAMFS = "initramfs"
DISK = "runtime.img"

RECIPE = debian.Recipe(
    title="the guest kernel",
    variant="extract",
    packages=(
        *("base-files", "bash-static", "busybox-static", "kmod"),
        f"linux-image-cloud-{architecture.DEBIAN}",
        *("python3.13-minimal", "libpython3.13-stdlib"),
    ),
    commands=(
        'chroot "$1" depmod "$(ls "$1/usr/lib/modules")"',
        'chroot "$1" python3.13 -m compileall -q /usr/lib/python3.13',
        'cd "$1/usr" && rm -rf share/locale share/man lib/udev lib/systemd',
        'cd "$1" && rm -f etc/resolv.conf etc/hostname && mkdir agent disk image machine tools',
        # Hard links, since a machine sees this directory without the rest of the disk.
        'chroot "$1" /usr/bin/busybox --install /tools',
        'cd "$1" && ln -f usr/bin/busybox tools/busybox && ln usr/bin/bash-static tools/bash',
    ),
)

_MODULES = (
    *("virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport"),
    *("squashfs", "overlay", "tcp_diag"),
)

AGENT_COMMAND = ("/usr/bin/python3.13", "-I", "-S", "-B", "-X", "utf8", "/agent")
# Disks are told apart by their order, which `sandbox_core.engines.vmm.files.DISKS` fixes.
_INIT = f"""#!/busybox sh
set -e
/busybox mount -t devtmpfs dev /dev
exec </dev/console >/dev/console 2>&1
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t squashfs -o ro /dev/vda /runtime
/busybox mount -t squashfs -o ro /dev/vdb /runtime/agent
/busybox mount --move /dev /runtime/dev
exec /busybox switch_root /runtime {" ".join(AGENT_COMMAND)}
"""


def entry(mirror: str | None) -> str:
    return entry_name("runtime", repr(RECIPE), debian.SUITE, mirror or "", _INIT, *_MODULES)


async def ensure(cache: Cache, mirror: str | None, progress: Progress) -> Path:
    async def build(directory: Path) -> None:
        await debian.build_disk(RECIPE, directory / DISK, mirror, progress, _write_boot_files)

    return await cache.ensure(entry(mirror), build, progress)


def _write_boot_files(archive: Path, directory: Path) -> None:
    with tarfile.open(archive) as tar:
        modules = _only(tar, r"\./usr/lib/modules/[^/]+/modules\.dep").removesuffix("modules.dep")
        files = {"init": _INIT.encode(), "busybox": _read(tar, "./usr/bin/busybox")}
        for number, path in enumerate(_load_order(_read(tar, f"{modules}modules.dep").decode())):
            # Unpacked here, because a guest may be emulated and would be slow at it.
            files[f"modules/{number:02}.ko"] = lzma.decompress(_read(tar, modules + path))
        (directory / INITRAMFS).write_bytes(_pack_initramfs(files))
        kernel = _read(tar, _only(tar, r"\./boot/vmlinuz-.*"))
        (directory / KERNEL).write_bytes(_unpack_kernel(kernel))


def _pack_initramfs(files: dict[str, bytes]) -> bytes:
    """A cpio archive in which everything belongs to root and is executable.

    https://docs.kernel.org/driver-api/early-userspace/buffer-format.html
    """
    members = [(name, stat.S_IFDIR, b"") for name in ("dev", "modules", "runtime")]
    members += [(name, stat.S_IFREG, content) for name, content in files.items()]
    members.append(("TRAILER!!!", 0, b""))
    archive = bytearray()
    for inode, (name, kind, content) in enumerate(members, start=1):
        fields = (inode, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode("ascii"), content):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)


def _only(tar: tarfile.TarFile, pattern: str) -> str:
    names = [name for name in tar.getnames() if re.fullmatch(pattern, name)]
    if len(names) != 1:
        raise _unexpected(f"{len(names)} files match {pattern}")
    return names[0]


def _read(tar: tarfile.TarFile, name: str) -> bytes:
    file = tar.extractfile(_only(tar, re.escape(name)))
    if file is None:
        raise _unexpected(f"{name} is not a file")
    return file.read()


def _load_order(modules_dep: str) -> list[str]:
    """The files of `_MODULES`, each after those that it needs. Built-in modules have none."""
    needs = {}
    for line in modules_dep.splitlines():
        path, _, dependencies = line.partition(":")
        needs[Path(path).name.partition(".")[0]] = [*reversed(dependencies.split()), path]
    return list(dict.fromkeys(path for name in _MODULES for path in needs.get(name, ())))


def _unpack_kernel(image: bytes) -> bytes:
    """The kernel in the form that both VMMs load directly."""
    payload = architecture.kernel_payload(image)
    if not payload.startswith(zstandard.FRAME_HEADER):
        raise _unexpected("the kernel is not compressed with zstd")
    return zstandard.ZstdDecompressor().decompressobj().decompress(payload)


def _unexpected(what: str) -> FirecellError:
    return not_ready(f"Debian's packages have changed shape: {what}. Upgrade firecell.")
