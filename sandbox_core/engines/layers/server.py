"""A layer server shows one layered file to one VMM, as if it were a plain file.

The launcher forks it in the VMM's pid namespace and cgroups, so it needs no daemon and ends with
the VMM. It has no capabilities, and sees only the VMM's bundle. The VMM cannot see or signal it.
"""

import errno
import gc
import os
import select
import shutil
import signal
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandbox_core.engines import own_root
from sandbox_core.engines.launch_plan import Served
from sandbox_core.engines.layers import fuse, orders
from sandbox_core.engines.layers.layered_file import LayeredFile

PROCESS_NAME = "firecell-layers"
_UPKEEP_S = 5
_DEVICE_DESCRIPTOR = 3


def start(served: Served, log: int) -> None:
    """Mount the file at its target, and leave a child to serve it."""
    source, target = Path(served["source"]), Path(served["target"])
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch()
    device = fuse.mount(str(target))
    if os.fork() != 0:
        os.close(device)
        return
    try:
        for number in range(_DEVICE_DESCRIPTOR):
            os.dup2(log, number)
        os.dup2(device, _DEVICE_DESCRIPTOR)
        os.closerange(_DEVICE_DESCRIPTOR + 1, os.sysconf("SC_OPEN_MAX"))
        # When the host shuts down, the daemon needs it to save the machine.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        own_root.confine(source.parent, PROCESS_NAME)
        os.umask(0o077)
        gc.freeze()  # A collection would write to every page that it shares with the launcher.
        mounted = target.relative_to(source.parent)
        _Server(Path(source.name), mounted, mapped=served["mapped"]).run()
    except BaseException as error:
        os.write(2, "".join(traceback.format_exception_only(error)).encode(errors="replace"))
    finally:
        os._exit(1)


class _Server:
    def __init__(self, path: Path, mounted: Path, *, mapped: bool) -> None:
        self._path = path
        self._mounted = mounted
        # A running machine's memory does not outlive a power cut, so it is never synced.
        self._file = LayeredFile(path, durable=not mapped)
        self._fuse = fuse.FuseFile(_DEVICE_DESCRIPTOR, self._file, mapped=mapped)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(orders.socket_of(path)))
        self._listener.listen()
        # Oldest first, with the errno of any failed update.
        self._connections: dict[socket.socket, int] = {}
        self._poller = select.poll()
        for each in (_DEVICE_DESCRIPTOR, self._listener):
            self._poller.register(each, select.POLLIN)

    def run(self) -> None:
        upkeep_at = time.monotonic() + _UPKEEP_S
        while True:
            ready = dict(self._poller.poll(max(0, upkeep_at - time.monotonic()) * 1000))
            if ready.pop(_DEVICE_DESCRIPTOR, None):
                self._fuse.answer()
            if ready:
                # In this order, what a daemon that has died asked for is done before anything else.
                for connection in [each for each in self._connections if each.fileno() in ready]:
                    self._obey(connection)
                if self._listener.fileno() in ready:
                    connection = self._listener.accept()[0]
                    self._connections[connection] = 0
                    self._poller.register(connection, select.POLLIN)
            if time.monotonic() >= upkeep_at:
                with suppress(OSError):  # The disk is full. The guest's own flush will say so.
                    self._file.free_unused()
                upkeep_at = time.monotonic() + _UPKEEP_S

    def _obey(self, connection: socket.socket) -> None:
        message, result = b"", False
        with suppress(ConnectionError):
            message = connection.recv(orders.MAX_MESSAGE_BYTES)
        if not message:
            self._poller.unregister(connection)
            del self._connections[connection]
            connection.close()
            return
        try:
            if not self._connections[connection]:
                result = self._carry_out(message)
        except OSError as error:
            self._connections[connection] = error.errno or errno.EIO
        if message[:1] != orders.UPDATE:
            with suppress(ConnectionError):
                connection.send(orders.ANSWER.pack(self._connections[connection], result))

    def _carry_out(self, message: bytes) -> bool:
        match message[:1]:
            case orders.UPDATE:
                self._file.update(_pieces(message))
            case orders.BEGIN_MERGE:
                self._file.begin_merge()
            case orders.MERGE_STEP:
                return self._file.merge_step()
            case orders.SAVE:
                outbox = orders.outbox_of(self._path)
                shutil.rmtree(outbox, ignore_errors=True)  # A daemon may have died during a save.
                outbox.mkdir()
                self._file.save_to(outbox)
            case orders.RELOAD:
                self._reload()
            case orders.PING:
                pass
            case _:
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return False

    def _reload(self) -> None:
        """Truncating a file is the one way to drop the private pages of another process.

        The kernel asks this process as it does so. So a child does it, while this one answers.
        """
        pid = os.fork()
        if pid == 0:
            status = 1
            try:
                os.close(_DEVICE_DESCRIPTOR)  # Or it could wait for ever for a killed parent.
                for size_bytes in (0, self._file.size_bytes):
                    os.truncate(self._mounted, size_bytes)
                status = 0
            finally:
                os._exit(status)
        child, poller = os.pidfd_open(pid), select.poll()
        for each in (_DEVICE_DESCRIPTOR, child):
            poller.register(each, select.POLLIN)
        self._fuse.may_truncate = True
        while child not in dict(poller.poll()):
            self._fuse.answer()
        self._fuse.may_truncate = False
        os.close(child)
        if os.waitpid(pid, 0)[1] != 0:  # The file may be left empty, so its guest must end.
            raise RuntimeError(f"{self._path} could not be reloaded")


def _pieces(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 1
    while at < len(message):
        offset, length = orders.PIECE.unpack_from(message, at)
        at += orders.PIECE.size + length
        yield offset, message[at - length : at]
