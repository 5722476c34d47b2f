"""QEMU under software emulation, for hosts where KVM cannot boot a guest."""

import json
import os
import re
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyio import DelimiterNotFound, to_thread
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox_core.engines import bundle as files
from sandbox_core.engines import jail, vmm
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.engines.errors import VmmError
from sandbox_core.engines.jail import JAIL
from sandbox_core.engines.launch_plan import EXTRA_DESCRIPTOR, GUEST_MAC, TAP_DESCRIPTOR, Bind, Plan
from sandbox_core.engines.launcher import Launcher
from sandbox_core.system import unix
from sandbox_core.system.cpu import tsc_khz
from sandbox_core.system.private_pages import copy_private_pages
from sandbox_core.system.programs import require_program, run_program

PROGRAM = "qemu-system-x86_64"

# Without erms and fsrm a guest copies memory by words, where QEMU would emulate it byte by byte.
# Five-level paging only lengthens each miss, and nesting only widens what a guest can attack.
_CPU = "max,erms=off,fsrm=off,la57=off,svm=off"
# Neither defends the host. Mitigations are aimed at real processors, and QEMU must translate a
# program anew at each random address, which makes every command several times slower.
_FOR_SPEED = "mitigations=off norandmaps"
# QEMU 7.2 can leave an operand in the flags after cmpxchg16b, and an interrupt just then is a
# double fault. The kernel's allocator runs that instruction all the time, and can do without it.
# Programs still see it, since many are built to need it.
_WITHOUT_CMPXCHG16B = "clearcpuid=cx16"
_KERNEL_ARGUMENTS = (
    f"{vmm.KERNEL_ARGUMENTS} {_FOR_SPEED} {_WITHOUT_CMPXCHG16B} reboot=t firecell_line=serial"
)
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_TRANSLATION_CACHE_MIB = 256
_MAX_QMP_MESSAGE_BYTES = 64 * 1024

# QEMU before 8.2 opens its memory file for writing even to map it privately. That file is shared
# by many machines, so it must not be writable. This seccomp filter has that one call, the only
# openat(..., O_RDWR) without O_CLOEXEC, do nothing and "return" descriptor 0, where the file is
# already open for reading. Should it ever miss, the read-only mount refuses and QEMU ends.
_READ_ONLY_MEMORY_FILTER = b"".join(
    struct.pack("HBBI", *instruction)
    for instruction in (
        (0x20, 0, 0, 0),  # Load the number of the call.
        (0x15, 0, 3, 257),  # Unless it is openat, allow.
        (0x20, 0, 0, 32),  # Load its flags.
        (0x15, 0, 1, os.O_RDWR),  # Unless they are exactly these, allow.
        (0x06, 0, 0, 0x00050000),  # SECCOMP_RET_ERRNO with 0: return 0.
        (0x06, 0, 0, 0x7FFF0000),  # SECCOMP_RET_ALLOW.
    )
)


@dataclass
class QemuBackend(vmm.Backend):
    name = "qemu"

    program: Path
    version: str
    cpu: str = _CPU

    @classmethod
    async def installed(cls) -> "QemuBackend":
        program = require_program(PROGRAM).resolve()
        output = await run_program([program, "--version"], timeout_s=vmm.START_TIMEOUT_S)
        found = re.search(r"version (\S+)", output)
        return cls(program, found[1] if found else "unknown")

    def fingerprint(self) -> str:
        command = self.command(Size(vcpus=1, memory_mib=1, disk_gib=1), JAIL, restoring=True)
        return repr((self.version, command, _KERNEL_ARGUMENTS))

    def vmm(self, bundle: Bundle, size: Size, launcher: Launcher) -> "Qemu":
        return Qemu(bundle, size, (self, launcher))

    def command(self, size: Size, directory: Path, *, restoring: bool) -> list[str]:
        """QEMU's arguments, for a bundle that it sees at `directory`."""
        sockets = directory / files.SOCKETS
        memory = f"size={size.memory_mib}M,mem-path={directory / files.MEMORY},share=off"
        argv = [
            *(str(self.program), "-nodefaults", "-no-user-config", "-no-reboot"),
            *("-display", "none", "-sandbox", _SANDBOX),
            *("-machine", "microvm,acpi=on,rtc=on,memory-backend=ram,suppress-vmdesc=on"),
            # The default firmware puts ACPI tables where the initramfs may then overwrite them.
            *("-bios", "qboot.rom"),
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
            argv += [
                "-drive",
                f"{drive},{'discard=unmap' if name == files.DISK else 'readonly=on'}",
            ]
            argv += ["-device", f"virtio-blk-device,drive=disk{number}"]
        argv += [
            *("-netdev", f"tap,id=net,fd={TAP_DESCRIPTOR}"),
            *("-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"),
            *("-chardev", f"socket,id=agent,path={sockets / 'agent'},server=on,wait=off"),
            *("-device", "virtio-serial-device,max_ports=2"),
            *("-device", "virtserialport,chardev=agent,nr=1"),
        ]
        if restoring:
            return [*argv, "-S", "-incoming", f"unix:{sockets / 'state'}"]
        # An emulated guest on a busy host fails to measure its clock, and hangs or drifts.
        timing = f"tsc_early_khz={tsc_khz()} tsc=reliable no_timer_check"
        arguments = f"{_KERNEL_ARGUMENTS} {timing}"
        return [
            *argv,
            *("-kernel", str(directory / files.KERNEL)),
            *("-initrd", str(directory / files.INITRAMFS), "-append", arguments),
        ]


class Qemu(vmm.Vmm[QemuBackend]):
    def _plan(self, uid: int, *, restoring: bool) -> Plan:
        options = [*jail.system_software(), "--seccomp", str(EXTRA_DESCRIPTOR)]
        command = self._backend.command(self.size, self._inside, restoring=restoring)
        plan = jail.bubblewrap_plan(self.bundle, self.size, uid, options, command)
        plan["pass_tap"] = True
        plan["extra"] = _READ_ONLY_MEMORY_FILTER.hex()
        # Through a read-only mount, or its owner could still change the file's mode.
        plan["stdin"] = str(self.bundle / jail.STAGE / files.MEMORY)
        source = str(self.bundle / files.MEMORY)
        plan["binds"] = [Bind(source=source, target=plan["stdin"], writable=False)]
        return plan

    async def boot(self) -> None:
        with self._step("start", vmm.START_TIMEOUT_S):
            await self._launch(restoring=False)
            await self._execute("query-status")

    async def restore(self) -> None:
        with self._step("restore", vmm.START_TIMEOUT_S):
            await self._launch(restoring=True)
            state = await to_thread.run_sync((self.bundle / files.STATE).read_bytes)
            async with await self._connect("state") as stream:
                await stream.send(state)
                async for _ in stream:  # QEMU hangs up when it has loaded the state, or failed to.
                    pass
            await self._execute("query-status")

    async def pause(self) -> None:
        with self._step("pause", vmm.CONTROL_TIMEOUT_S):
            await self._execute("stop")

    async def resume(self) -> None:
        with self._step("resume", vmm.CONTROL_TIMEOUT_S):
            await self._execute("cont")

    async def is_stalled(self) -> bool:
        with self._step("tell its state", vmm.CONTROL_TIMEOUT_S):
            state = await self._execute("query-status")
        return isinstance(state, dict) and state.get("status") == "io-error"

    async def save(self, target: Bundle) -> None:
        # A migration would send all of memory, which takes seconds. Despite its name, this
        # command needs no Xen: it saves all but memory. The pages that the guest has written are
        # exactly those that QEMU's private mapping no longer shares with the file.
        with self._step("save", vmm.SAVE_TIMEOUT_S):
            async with self._monitor() as monitor:
                state = str(self._inside / files.NEW_STATE)
                await monitor.execute("xen-save-devices-state", filename=state, live=False)
                pid = unix.peer_pid(monitor.stream)
            await to_thread.run_sync(self._save_memory, pid, target)

    def _save_memory(self, pid: int, target: Bundle) -> None:
        try:
            copy_private_pages(pid, self.bundle / files.MEMORY, target / files.MEMORY)
        except LookupError as error:
            raise VmmError(str(error)) from error

    async def connect_agent(self) -> ByteStream:
        return await self._connect("agent")

    async def _execute(self, command: str, **arguments: object) -> object:
        async with self._monitor() as monitor:
            return await monitor.execute(command, **arguments)

    @asynccontextmanager
    async def _monitor(self) -> AsyncIterator["Monitor"]:
        # A connection for each step: then an answer cannot be left over from a cancelled one.
        async with await self._connect("qmp") as stream:
            monitor = Monitor(stream)
            await monitor.execute("qmp_capabilities")
            yield monitor


class Monitor:
    """A client for QMP: https://www.qemu.org/docs/master/interop/qmp-spec.html"""

    def __init__(self, stream: UNIXSocketStream) -> None:
        self.stream = stream
        self._lines = BufferedByteReceiveStream(stream)

    async def execute(self, command: str, **arguments: object) -> object:
        await self.stream.send(json.dumps({"execute": command, "arguments": arguments}).encode())
        while "return" not in (message := await self._receive()):
            if "error" in message:
                raise VmmError(f"QEMU refused {command}: {message['error']}")
        return message["return"]

    async def _receive(self) -> dict[str, Any]:
        try:
            line = await self._lines.receive_until(b"\n", _MAX_QMP_MESSAGE_BYTES)
            return dict(json.loads(line))
        except (DelimiterNotFound, ValueError, TypeError, RecursionError) as error:
            raise VmmError("QEMU's monitor sent something that is not QMP") from error
