"""QEMU under software emulation, for hosts where KVM cannot boot a guest."""

import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyio import DelimiterNotFound, to_thread
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox_core.config import Config
from sandbox_core.engines.bundle import MIB, SOCKETS, Bundle, Size
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.launch_plan import (
    EXTRA_DESCRIPTOR,
    GUEST_MAC,
    STAGE,
    TAP_DESCRIPTOR,
    Bind,
    Plan,
)
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.layers import client, forms
from sandbox_core.engines.process import START_TIMEOUT_S
from sandbox_core.engines.vmm import files, jail
from sandbox_core.engines.vmm.engine import KERNEL_ARGUMENTS, VmmEngine, fuse_obstacle
from sandbox_core.engines.vmm.guest import VmmGuest
from sandbox_core.engines.vmm.jail import JAIL
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.system import architecture, seccomp, unix
from sandbox_core.system.files import require_room
from sandbox_core.system.jailed import system_software
from sandbox_core.system.private_pages import private_ranges, read_ranges
from sandbox_core.system.programs import require_program, run_program

# Neither defends the host. Mitigations are aimed at real processors, and QEMU must translate a
# program anew at each random address, which makes every command several times slower.
_FOR_SPEED = "mitigations=off norandmaps"
# Freed memory goes back to the host in runs of 256 KiB. With the usual 2 MiB, some never would.
_FREE_PAGES = "page_reporting.page_reporting_order=6"
_KERNEL_ARGUMENTS = (
    f"{KERNEL_ARGUMENTS} {_FOR_SPEED} {_FREE_PAGES} {architecture.QEMU_KERNEL_ARGUMENTS} "
    "firecell_line=serial"
)
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_TRANSLATION_CACHE_MIB = 256
_MAX_QMP_MESSAGE_BYTES = 64 * 1024
# Each save must look at every page that QEMU has written since it last reloaded its memory. A
# reload costs the guest a fault for each page that it goes on to use.
_RELOAD_AFTER_BYTES = 16 * MIB

# A plain memory file is shared by many machines, so it must not be writable. But QEMU before 8.2
# opens it for writing even to map it privately. This seccomp filter has that one call, the only
# openat(..., O_RDWR) without O_CLOEXEC, do nothing and "return" descriptor 0, where the file is
# already open for reading. Should it ever miss, the read-only mount refuses and QEMU ends. QEMU
# also punches a hole there before it drops a page that its guest has freed.
_READ_ONLY_MEMORY_FILTER = seccomp.pretend_success(
    seccomp.Call(architecture.SYS_OPENAT, argument=2, value=os.O_RDWR),
    seccomp.Call(architecture.SYS_FALLOCATE, argument=0, value=0),
)


class QemuGuest(VmmGuest):
    # By the order of a save that has failed, or of an earlier daemon.
    _may_be_reloading = True

    async def connect_agent(self) -> ByteStream:
        return await self.connect("agent")

    async def _pause(self) -> None:
        await self.execute("stop")

    async def _resume(self) -> None:
        if self._may_be_reloading:
            await to_thread.run_sync(self._wait_for_reload)
            self._may_be_reloading = False
        await self.execute("cont")

    def _wait_for_reload(self) -> None:
        if client.is_served(self.bundle / files.MEMORY):
            with closing(client.ServedFile(self.bundle / files.MEMORY)) as memory:
                memory.ping()

    async def _is_stalled(self) -> bool:
        state = await self.execute("query-status")
        return isinstance(state, dict) and state.get("status") == "io-error"

    async def _save(self, target: Bundle, final: bool) -> None:
        # A migration would send all of memory, which takes seconds. Despite its name, this
        # command needs no Xen: it saves all but memory. The pages that the guest has written are
        # exactly those that QEMU's private mapping no longer shares with the file.
        async with self._monitor() as monitor:
            state = str(self.inside / files.NEW_STATE)
            await monitor.execute("xen-save-devices-state", filename=state, live=False)
            pid = unix.peer_pid(monitor.stream)
        try:
            await to_thread.run_sync(self._save_memory, pid, target, final)
        except LookupError as error:
            raise EngineError(str(error)) from error

    def _save_memory(self, pid: int, target: Bundle, final: bool) -> None:
        ranges = private_ranges(pid, files.MEMORY, self.manifest.size.memory_mib * MIB)
        size_bytes = sum(each.size_bytes for each in ranges)
        require_room(target.path, size_bytes)
        with (
            client.open_layered(self.bundle / files.MEMORY) as memory,
            closing(read_ranges(pid, ranges)) as pieces,
        ):
            memory.update(pieces)
            memory.save_to(target.path)
            is_due = size_bytes > _RELOAD_AFTER_BYTES and not final
            if is_due and isinstance(memory, client.ServedFile):
                self._may_be_reloading = True
                memory.reload()
                self._may_be_reloading = False

    async def execute(self, command: str) -> object:
        async with self._monitor() as monitor:
            return await monitor.execute(command)

    @asynccontextmanager
    async def _monitor(self) -> AsyncIterator["Monitor"]:
        # A connection for each step: then an answer cannot be left over from a cancelled one.
        async with await self.connect("qmp") as stream:
            monitor = Monitor(stream)
            await monitor.execute("qmp_capabilities")
            yield monitor


@dataclass
class Qemu(VmmEngine[QemuGuest]):
    name = "qemu"
    guest_class = QemuGuest
    # Only a layer server can reload it.
    maps_plain_memory = False

    program: Path
    cpu: str = architecture.QEMU_CPU

    @classmethod
    async def installed(
        cls, home: Home, launcher: Launcher, cache: Cache, config: Config
    ) -> "Qemu":
        program = require_program(architecture.QEMU_PROGRAM).resolve()
        output = await run_program([program, "--version"], timeout_s=START_TIMEOUT_S)
        found = re.search(r"version (\S+)", output)
        has_fuse = await fuse_obstacle() is None
        return cls(home, launcher, found[1] if found else "unknown", has_fuse, program)

    def fingerprint(self) -> str:
        command = self.command(Size(vcpus=1, memory_mib=1, disk_gib=1), JAIL, restoring=True)
        return repr((self.version, command, _KERNEL_ARGUMENTS))

    def _plan(self, guest: QemuGuest, uid: int, restoring: bool) -> Plan:
        is_plain = not forms.is_layered(guest.bundle / files.MEMORY)
        options = [*system_software(), *(("--seccomp", str(EXTRA_DESCRIPTOR)) if is_plain else ())]
        command = self.command(guest.manifest.size, guest.inside, restoring=restoring)
        plan = jail.bubblewrap_plan(guest.bundle, guest.manifest.size, uid, options, command)
        plan["pass_tap"] = True
        if is_plain:
            plan["extra"] = _READ_ONLY_MEMORY_FILTER.hex()
            # Through a read-only mount, or its owner could still change the file's mode.
            plan["stdin"] = str(guest.bundle / STAGE / files.MEMORY)
            source = str(guest.bundle / files.MEMORY)
            plan["binds"] = [Bind(source=source, target=plan["stdin"], writable=False)]
        return plan

    async def _load(self, guest: QemuGuest, restoring: bool) -> None:
        if restoring:
            state = await to_thread.run_sync((guest.bundle / files.STATE).read_bytes)
            async with await guest.connect("state") as stream:
                await stream.send(state)
                async for _ in stream:  # QEMU hangs up when it has loaded the state, or failed to.
                    pass
        await guest.execute("query-status")

    def command(self, size: Size, directory: Path, *, restoring: bool) -> list[str]:
        """QEMU's arguments, for a bundle that it sees at `directory`."""
        sockets = directory / SOCKETS
        memory = f"size={size.memory_mib}M,mem-path={directory / files.MEMORY},share=off"
        argv = [
            *(str(self.program), "-nodefaults", "-no-user-config", "-no-reboot"),
            *("-display", "none", "-sandbox", _SANDBOX),
            *architecture.QEMU_MACHINE,
            *("-accel", f"tcg,tb-size={_TRANSLATION_CACHE_MIB}"),
            *("-cpu", self.cpu, "-smp", str(size.vcpus), "-m", str(size.memory_mib)),
            *("-object", f"memory-backend-file,id=ram,{memory}"),
            *("-global", "virtio-mmio.force-legacy=false"),
            # A state that holds only devices has no such section.
            *("-global", "migration.send-configuration=off"),
            *("-chardev", "stdio,id=console", "-serial", "chardev:console"),
            *("-qmp", f"unix:{sockets / 'qmp'},server=on,wait=off"),
        ]
        for number, name in enumerate(files.DISKS):
            drive = f"id=disk{number},file={directory / name},if=none,format=raw,file.locking=off"
            access = "discard=unmap" if name == files.DISK else "readonly=on"
            argv += ["-drive", f"{drive},{access}"]
            argv += ["-device", f"virtio-blk-device,drive=disk{number}"]
        argv += [
            *("-netdev", f"tap,id=net,fd={TAP_DESCRIPTOR}"),
            *("-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"),
            *("-chardev", f"socket,id=agent,path={sockets / 'agent'},server=on,wait=off"),
            *("-device", "virtio-serial-device,max_ports=2"),
            *("-device", "virtserialport,chardev=agent,nr=1"),
            # Last, so that the others are where a state that was saved without it has them.
            *("-device", "virtio-balloon-device,free-page-reporting=on"),
        ]
        if restoring:
            return [*argv, "-S", "-incoming", f"unix:{sockets / 'state'}"]
        arguments = f"{_KERNEL_ARGUMENTS} {architecture.emulated_clock_arguments()}"
        return [
            *argv,
            *("-kernel", str(directory / files.KERNEL)),
            *("-initrd", str(directory / files.INITRAMFS), "-append", arguments),
        ]


class Monitor:
    """A client for QMP: https://www.qemu.org/docs/master/interop/qmp-spec.html"""

    def __init__(self, stream: UNIXSocketStream) -> None:
        self.stream = stream
        self._lines = BufferedByteReceiveStream(stream)

    async def execute(self, command: str, **arguments: object) -> object:
        await self.stream.send(json.dumps({"execute": command, "arguments": arguments}).encode())
        while "return" not in (message := await self._receive()):
            if "error" in message:
                raise EngineError(f"QEMU refused {command}: {message['error']}")
        return message["return"]

    async def _receive(self) -> dict[str, Any]:
        try:
            line = await self._lines.receive_until(b"\n", _MAX_QMP_MESSAGE_BYTES)
            return dict(json.loads(line))
        except (DelimiterNotFound, ValueError, TypeError, RecursionError) as error:
            raise EngineError("QEMU's monitor sent something that is not QMP") from error
