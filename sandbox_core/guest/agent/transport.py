"""The agent's end of the connection to the host: vsock, a virtio serial port, or two pipes."""

import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from .codec import SYNC, Decoder, Fields, Frame, Marker, ProtocolError, encode
from .loop import Loop
from .protocol import VSOCK_PORT, RefusedError

_READ_BYTES = 256 * 1024
_WRITE_BYTES = 256 * 1024
_PORT_WAIT_S = 60
_MAX_DETAIL_CHARS = 300
# An idle serial port with nobody at the other end is always "ready", so only changes count.
_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET


class HostRequest:
    """One request, to be answered now or later. A late answer to an old conversation is dropped."""

    def __init__(self, transport: "Transport", frame: Frame) -> None:
        self._transport = transport
        self._conversation = transport.conversation
        self.fields = frame.fields
        self.payload = frame.payload
        self._answer: Frame | None = None

    def answer(self, fields: Fields | None = None, payload: bytes = b"") -> None:
        self._send(Frame({"ok": fields or {}}, payload))

    def refuse(self, error: RefusedError) -> None:
        detail = os.fsencode(error.detail[-_MAX_DETAIL_CHARS:]).decode(errors="replace")
        self._send(Frame({"refused": {"reason": error.reason, "detail": detail}}))

    def repeated_by(self, repeat: "HostRequest") -> None:
        """Send this request's answer, now or when it comes, to its repeat."""
        self._conversation, self.fields["id"] = repeat._conversation, repeat.fields["id"]
        if self._answer is not None:
            self._send(self._answer)

    def _send(self, answer: Frame) -> None:
        self._answer, self.payload = answer, b""
        if self._conversation == self._transport.conversation:
            self._transport.send(
                encode(Frame({"id": self.fields["id"], **answer.fields}, answer.payload))
            )


class Transport:
    def __init__(self, loop: Loop, transport: str, handle: Callable[[HostRequest], None]) -> None:
        self._loop = loop
        self._handle = handle
        self._descriptor: int | None = None
        self._output = -1
        self._decoder = Decoder()
        self._unsent = bytearray()
        self.conversation = 0
        if transport == "vsock":
            self._listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
            self._listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
            self._listener.listen()
            self._listener.setblocking(False)
            loop.watch(self._listener.fileno(), select.EPOLLIN, self._accept)
        elif transport == "serial":
            self._attach(_open_serial_port())
        else:
            self._attach(_take_over(0))
            self._output = _take_over(1)
            loop.watch(self._output, _EVENTS, self._flush)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            connection, (peer, _) = self._listener.accept()
            with connection:
                # Anyone else would be a process in the guest, asking to be root.
                if peer == socket.VMADDR_CID_HOST:
                    connection.setblocking(False)
                    self._attach(connection.detach())

    def _attach(self, descriptor: int) -> None:
        if self._descriptor is not None:
            self._loop.unwatch(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = self._output = descriptor
        self._decoder = Decoder()
        self._start_conversation()
        self._loop.watch(descriptor, _EVENTS, self._on_ready)

    def _start_conversation(self) -> None:
        self.conversation += 1
        self._unsent.clear()

    def _on_ready(self) -> None:
        assert self._descriptor is not None
        if self._unsent:
            self._flush()
        while True:
            try:
                data = os.read(self._descriptor, _READ_BYTES)
            except OSError:  # Nothing more for now, or a break, after which the host redials.
                return
            if not data:
                return
            self._decoder.feed(data)
            self._handle_events()

    def _handle_events(self) -> None:
        while True:
            try:
                event = self._decoder.next_event()
            except ProtocolError:
                continue  # The end of a frame that a dead daemon left half sent.
            if event is Marker.NEED_DATA:
                return
            if isinstance(event, Frame):
                self._handle(HostRequest(self, event))
            else:
                self._start_conversation()
                self._unsent += SYNC

    def send(self, data: bytes) -> None:
        self._unsent += data
        self._flush()

    def _flush(self) -> None:
        with suppress(OSError):  # It goes on when the connection is ready again.
            while self._unsent:
                del self._unsent[: os.write(self._output, self._unsent[:_WRITE_BYTES])]


def _take_over(stream: int) -> int:
    """From now on, nothing that is printed or inherited can reach it."""
    descriptor = os.dup(stream)
    os.dup2(2, stream)
    os.set_blocking(descriptor, False)
    return descriptor


def _open_serial_port() -> int:
    """The VMM announces the port some time after its device appears."""
    deadline = time.monotonic() + _PORT_WAIT_S
    while time.monotonic() < deadline:
        for name in os.listdir("/dev"):
            if name.startswith("vport"):
                return os.open(f"/dev/{name}", os.O_RDWR | os.O_NONBLOCK)
        time.sleep(0.01)
    raise TimeoutError("no virtio serial port appeared")
