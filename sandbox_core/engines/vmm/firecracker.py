"""Firecracker on KVM. It refuses an API field that it does not know."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import ByteStream

from sandbox_core.config import Config
from sandbox_core.engines.bundle import MIB, SOCKETS, Bundle, Manifest, Size
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.launch_plan import GUEST_MAC, TAP, Plan
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.layers import client, forms
from sandbox_core.engines.process import START_TIMEOUT_S
from sandbox_core.engines.vmm import files, firecracker_api, jail
from sandbox_core.engines.vmm.engine import KERNEL_ARGUMENTS, VmmEngine, fuse_obstacle
from sandbox_core.engines.vmm.firecracker_release import Binaries, find_release
from sandbox_core.engines.vmm.guest import VmmGuest
from sandbox_core.engines.vmm.jail import JAIL
from sandbox_core.errors import not_ready
from sandbox_core.guest.agent.protocol import VSOCK_PORT
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.system import architecture, unix
from sandbox_core.system.files import PAGE_BYTES, extents, require_room, tracks_single_pages
from sandbox_core.system.private_pages import peak_bytes
from sandbox_core.system.programs import run_program

# Earlier releases have known faults in restoring from a memory file and in vsock after a pause.
_OLDEST_SAFE_VERSION = (1, 17)
# The first releases with `track_dirty_pages` in a load, with `free_page_reporting`, with `discard`
# and with `sync_snapshot_files`.
_RENAMED_TRACKING_VERSION = (1, 13)
_FREE_PAGES_VERSION = (1, 14)
_DISCARD_VERSION = _UNSYNCED_SNAPSHOT_VERSION = (1, 17)
_KERNEL_ARGUMENTS = (
    f"{KERNEL_ARGUMENTS} {architecture.FIRECRACKER_KERNEL_ARGUMENTS} firecell_line=vsock"
)
_MAX_VSOCK_ANSWER_BYTES = 32
_PIECE_BYTES = MIB
# Exists if Firecracker keeps a record of changed pages.
_HAS_RECORD = "has-record"
# Exists while that can be trusted. A failed save ends that, until a full one has been completed.
_TRACKING = "tracking"


class FirecrackerGuest(VmmGuest):
    async def connect_agent(self) -> ByteStream:
        stream = await self.connect("agent")
        try:
            await stream.send(f"CONNECT {VSOCK_PORT}\n".encode())
            # The agent never speaks first, so nothing can follow this line.
            answer = b""
            while not answer.endswith(b"\n") and len(answer) < _MAX_VSOCK_ANSWER_BYTES:
                answer += await stream.receive(_MAX_VSOCK_ANSWER_BYTES)
            if not answer.startswith(b"OK "):
                raise ConnectionRefusedError
        except BaseException as error:
            await anyio.aclose_forcefully(stream)
            if isinstance(error, anyio.EndOfStream | anyio.BrokenResourceError):
                raise ConnectionRefusedError from error
            raise
        return stream

    async def request(self, method: str, path: str, body: dict[str, object]) -> None:
        async with await self.connect("api") as stream:
            await firecracker_api.request(stream, method, path, body)

    async def _pause(self) -> None:
        await self.request("PATCH", "/vm", {"state": "Paused"})

    async def _resume(self) -> None:
        await self.request("PATCH", "/vm", {"state": "Resumed"})

    async def _save(self, target: Bundle, final: bool) -> None:
        # Firecracker writes into a memory file of the right size in place. So this one gathers
        # every changed page until a save is complete, over any number of tries and daemons.
        async with await self.connect("api") as stream:
            as_diff = await to_thread.run_sync(self._prepare_snapshot, unix.peer_pid(stream))
            body: dict[str, object] = {
                "snapshot_type": "Diff" if as_diff else "Full",
                "snapshot_path": str(self.inside / files.NEW_STATE),
                "mem_file_path": str(self.inside / files.NEW_MEMORY),
            }
            if _has(self.manifest.vmm_version, _UNSYNCED_SNAPSHOT_VERSION):
                body["sync_snapshot_files"] = False  # Both are copied, and then thrown away.
            await firecracker_api.request(stream, "PUT", "/snapshot/create", body)
        if as_diff:
            await to_thread.run_sync((self.bundle / _TRACKING).touch)

    def _prepare_snapshot(self, pid: int) -> bool:
        as_diff = (self.bundle / _TRACKING).exists()
        gathered = self.bundle / files.NEW_MEMORY
        at_most_bytes = self.manifest.size.memory_mib * MIB
        if as_diff:  # Pages that the guest has since freed count as changed too.
            at_most_bytes = min(at_most_bytes, peak_bytes(pid))
        require_room(gathered, at_most_bytes - gathered.stat().st_blocks * 512)
        (self.bundle / _TRACKING).unlink(missing_ok=True)
        return as_diff

    def _complete_save(self, target: Bundle) -> None:
        size_bytes = self.manifest.size.memory_mib * MIB
        with (
            (self.bundle / files.NEW_MEMORY).open("r+b") as gathered,
            client.open_layered(self.bundle / files.MEMORY) as memory,
        ):
            require_room(target.path, os.fstat(gathered.fileno()).st_blocks * 512)
            is_diff = (self.bundle / _TRACKING).exists()
            # All before any is read, since the kernel may report what it reads ahead as written.
            changed = list(extents(gathered.fileno())) if is_diff else [(0, size_bytes)]
            memory.update(_pieces(gathered.fileno(), changed, size_bytes))
            memory.save_to(target.path)
        os.truncate(self.bundle / files.NEW_MEMORY, 0)
        if (self.bundle / _HAS_RECORD).exists():
            (self.bundle / _TRACKING).touch()
        super()._complete_save(target)

    async def save_as_template(self, target: Bundle) -> None:
        await super().save_as_template(target)
        if await to_thread.run_sync(forms.is_layered, target / files.MEMORY):
            await to_thread.run_sync(forms.make_plain, target / files.MEMORY)


def _pieces(
    file: int, ranges: Iterable[tuple[int, int]], size_bytes: int
) -> Iterator[tuple[int, bytes]]:
    for start, end in ranges:
        for offset in range(start, end, _PIECE_BYTES):
            length = min(_PIECE_BYTES, end - offset)
            data = os.pread(file, length, offset)
            if len(data) != length or end > size_bytes or (offset | length) % PAGE_BYTES:
                raise EngineError("the VMM saved something other than its guest's pages")
            yield offset, data


@dataclass
class Firecracker(VmmEngine[FirecrackerGuest]):
    name = "firecracker"
    guest_class = FirecrackerGuest
    maps_plain_memory = True

    binaries: Binaries
    diff_snapshots: bool

    @classmethod
    async def installed(
        cls, home: Home, launcher: Launcher, cache: Cache, config: Config
    ) -> "Firecracker":
        directory = config.firecracker_directory
        binaries = Binaries.in_directory(directory) if directory else find_release(cache)
        if binaries is None:
            raise not_ready("Firecracker is not installed. Run `firecell setup`.")
        allow_old = config.unsafe_allow_old_firecracker
        output = await run_program([binaries.firecracker, "--version"], timeout_s=START_TIMEOUT_S)
        found = re.search(r"Firecracker v(\d+\.\d+\S*)", output)
        if not found or (_numbers(found[1]) < _OLDEST_SAFE_VERSION and not allow_old):
            raise not_ready(
                f"{binaries.firecracker} is {found[0] if found else 'not Firecracker'}, and "
                "releases before 1.17 have known security faults. Remove `firecracker_directory` "
                "from config.toml and run `firecell setup`, or accept the risk with "
                "`unsafe_allow_old_firecracker = true`."
            )
        diffs = config.diff_snapshots and await to_thread.run_sync(tracks_single_pages, home.path)
        has_fuse = await fuse_obstacle() is None
        return cls(home, launcher, found[1], has_fuse, binaries, diffs)

    def manifest(self, image: str, size: Size) -> Manifest:
        host = {"cpu_features": architecture.cpu_features(), "host_kernel": os.uname().release}
        return super().manifest(image, size).model_copy(update=host)

    def fingerprint(self) -> str:
        requests = self.boot_requests(Size(vcpus=1, memory_mib=1, disk_gib=1), JAIL)
        return repr((self.version, requests))

    def _plan(self, guest: FirecrackerGuest, uid: int, restoring: bool) -> Plan:
        bundle, size, binaries = guest.bundle, guest.manifest.size, self.binaries
        for name in (_HAS_RECORD, _TRACKING) if self.diff_snapshots else ():
            (bundle / name).touch()
        arguments = ["--api-sock", str(guest.inside / SOCKETS / "api"), "--level", "Warning"]
        if os.geteuid() == 0:
            return jail.jailer_plan(bundle, size, uid, binaries, arguments)
        options = ["--ro-bind", str(binaries.firecracker), "/firecracker"]
        for device in ("/dev/kvm", "/dev/net/tun"):
            options += ["--dev-bind", device, device]
        command = ["/firecracker", *arguments]
        return jail.bubblewrap_plan(bundle, size, uid, options, command)

    async def _load(self, guest: FirecrackerGuest, restoring: bool) -> None:
        if restoring:
            memory = {"backend_type": "File", "backend_path": str(guest.inside / files.MEMORY)}
            is_renamed = _has(self.version, _RENAMED_TRACKING_VERSION)
            body: dict[str, object] = {
                "snapshot_path": str(guest.inside / files.STATE),
                "mem_backend": memory,
                "track_dirty_pages" if is_renamed else "enable_diff_snapshots": self.diff_snapshots,
            }
            await guest.request("PUT", "/snapshot/load", body)
        else:
            for path, body in self.boot_requests(guest.manifest.size, guest.inside).items():
                await guest.request("PUT", path, body)
        # Where no cgroup slows its disk. A size of 0 lifts the limit that a saved state has.
        limits, drive = self.launcher.cgroups, f"disk{files.DISKS.index(files.DISK)}"
        bytes_per_s = 0 if "io" in limits.controllers else limits.disk_mib_per_s * MIB
        limiter = {"bandwidth": {"size": bytes_per_s, "refill_time": 1000}}
        await guest.request(
            "PATCH", f"/drives/{drive}", {"drive_id": drive, "rate_limiter": limiter}
        )

    def boot_requests(self, size: Size, directory: Path) -> dict[str, dict[str, object]]:
        """What to PUT, in order, to boot a bundle that Firecracker sees at `directory`."""
        devices: dict[str, dict[str, object]] = {
            f"/drives/disk{number}": {
                "drive_id": f"disk{number}",
                "path_on_host": str(directory / name),
                "is_root_device": False,
                "is_read_only": name != files.DISK,
                "cache_type": "Writeback" if name == files.DISK else "Unsafe",
            }
            for number, name in enumerate(files.DISKS)
        }
        if _has(self.version, _DISCARD_VERSION):
            devices[f"/drives/disk{files.DISKS.index(files.DISK)}"]["discard"] = True
        if _has(self.version, _FREE_PAGES_VERSION):
            balloon = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
            devices["/balloon"] = dict(balloon)
        return {
            "/machine-config": {
                "vcpu_count": size.vcpus,
                "mem_size_mib": size.memory_mib,
                "track_dirty_pages": self.diff_snapshots,
            },
            "/boot-source": {
                "kernel_image_path": str(directory / files.KERNEL),
                "initrd_path": str(directory / files.INITRAMFS),
                "boot_args": _KERNEL_ARGUMENTS,
            },
            **devices,
            "/network-interfaces/net": {
                "iface_id": "net",
                "host_dev_name": TAP,
                "guest_mac": GUEST_MAC,
            },
            "/vsock": {"guest_cid": 3, "uds_path": str(directory / SOCKETS / "agent")},
            "/actions": {"action_type": "InstanceStart"},
        }


def _has(version: str, first: tuple[int, int]) -> bool:
    """Whether it has what came with the release `first`. A build from before that may not."""
    return _numbers(version) > first if "-" in version else _numbers(version) >= first


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
