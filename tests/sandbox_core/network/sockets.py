"""Blocking clients and mock servers on loopback. They share no parser with the proxy."""

import queue
import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass

DEADLINE_S = 10
CUT = (ConnectionError, ssl.SSLEOFError)
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
SWITCH = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")


@dataclass
class Message:
    raw: bytes
    body: bytes = b""

    @property
    def line(self):
        return self.raw.decode("latin-1").partition("\r\n")[0]

    @property
    def status(self):
        return int(self.line.split()[1])

    def all(self, name):
        fields = (line.partition(":") for line in self.raw.decode("latin-1").split("\r\n")[1:])
        return [value.strip() for key, _, value in fields if key.lower() == name]


def request(host, line="GET /", *headers, body=b""):
    length = [f"Content-Length: {len(body)}"] if body else []
    lines = [f"{line} HTTP/1.1", f"Host: {host}", *headers, *length, "", ""]
    return "\r\n".join(lines).encode() + body


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Connection:
    """One end of a connection. A reset raises one of `CUT`, and too long a wait TimeoutError."""

    def __init__(self, connected, host=None):
        connected.settimeout(DEADLINE_S)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.host = host
        self._buffer = bytearray()

    def wrap(self, context, **how):
        self.socket = context.wrap_socket(
            self.socket, suppress_ragged_eofs=False, do_handshake_on_connect=False, **how
        )
        return self

    def start_tls(self, context, **how):
        self.wrap(context, **how).socket.do_handshake()
        return self

    def send(self, data):
        self.socket.sendall(data)
        return self

    def send_eof(self):
        """With TLS, the peer must send nothing until this has returned."""
        if not isinstance(self.socket, ssl.SSLSocket):
            self.socket.shutdown(socket.SHUT_WR)
            return
        self.socket.setblocking(False)
        with suppress(ssl.SSLWantReadError):
            self.socket.unwrap()
        self.socket.settimeout(DEADLINE_S)

    def _more(self):
        try:
            data = self.socket.recv(1024 * 1024)
        except ssl.SSLZeroReturnError:
            data = b""
        self._buffer += data
        return bool(data)

    def read(self, size):
        while len(self._buffer) < size:
            if not self._more():
                raise EOFError
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def until(self, mark):
        while mark not in self._buffer:
            if not self._more():
                raise EOFError
        return self.read(self._buffer.index(mark) + len(mark))

    def rest(self):
        while self._more():
            pass
        return self.read(len(self._buffer))

    def is_cut(self):
        """Waits for the end, and says whether that was a reset."""
        try:
            self.rest()
        except CUT:
            return True
        return False

    def head(self):
        return Message(self.until(b"\r\n\r\n"))

    def chunk(self):
        data = self.read(int(self.until(b"\r\n"), 16))
        assert self.read(2) == b"\r\n"
        return data

    def message(self):
        message = self.head()
        if message.all("transfer-encoding"):
            message.body = b"".join(iter(self.chunk, b""))
        elif length := message.all("content-length"):
            message.body = self.read(int(length[0]))
        return message

    def ask(self, line="GET /", *headers, host=None, body=b""):
        return self.send(request(host or self.host, line, *headers, body=body)).message()

    def echoes(self, data=b"ping\n"):
        return self.send(data).read(len(data)) == data

    def close(self):
        self.socket.close()


def web(server, connection):
    """Answers 200 to anything, and echoes after an upgrade."""
    while True:
        server.requests.append(message := connection.message())
        if message.all("upgrade"):
            return echo(server, connection.send(SWITCH))
        connection.send(OK)


def echo(server, connection):
    while data := connection.socket.recv(65536):
        connection.send(data)


class Server:
    """Runs `handler` on each connection. With None, the test plays the server through `accept`."""

    def __init__(self, handler=web, context=None):
        self.requests = []
        self.hellos = []
        self.connections = []
        self._handler = handler
        self._context = context
        self._accepted = queue.Queue()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._threads = []
        self._start(self._listen)

    @property
    def lines(self):
        return [each.line.removesuffix(" HTTP/1.1") for each in self.requests]

    def accept(self):
        return self._accepted.get(timeout=DEADLINE_S)

    def take(self, connection):
        if self._context is not None:
            if not (hello := connection.socket.recv(65536, socket.MSG_PEEK)):
                raise EOFError
            self.hellos.append(hello)
            connection.start_tls(self._context, server_side=True)
        if self._handler:
            self._handler(self, connection)
        else:
            self._accepted.put(connection)

    def _start(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _listen(self):
        with suppress(OSError):
            while True:
                self.connections.append(connection := Connection(self._listener.accept()[0]))
                self._start(self._serve, connection)

    def _serve(self, connection):
        with suppress(OSError, EOFError):
            self.take(connection)
        if self._handler:
            connection.close()

    def close(self):
        """After the proxy has closed its ends, which is what ends the handlers."""
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(DEADLINE_S)
            assert not thread.is_alive()
        self._listener.close()
        for connection in self.connections:
            connection.close()
