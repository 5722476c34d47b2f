"""Blocking peers in HTTP/2, with which tests that were written for HTTP/1 run over that too."""

import http.client
import socket
import threading
from collections import defaultdict, deque
from contextlib import closing, suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from tests.sandbox_core.network.sockets import Connection, Message, request

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Peer:
    """It sends whatever it is told to, however malformed."""

    def __init__(self, connection, scheme="https", *, is_client=True):
        self.connection = connection
        self.scheme = scheme
        self.codec = H2Connection(
            H2Configuration(
                is_client,
                "latin-1",
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        self.opens_windows = True
        self._events = defaultdict(deque)
        self.codec.initiate_connection()
        self.flush()
        if not is_client:
            self.codec.receive_data(connection.read(len(PREFACE)))

    def flush(self):
        self.connection.send(self.codec.data_to_send())

    def _pump(self):
        head = self.connection.read(9)
        frame = head + self.connection.read(int.from_bytes(head[:3]))
        for event in self.codec.receive_data(frame):
            if isinstance(event, events.DataReceived) and self.opens_windows:
                self.codec.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            is_own = not isinstance(event, events.RequestReceived | events.WindowUpdated)
            self._events[getattr(event, "stream_id", 0) if is_own else 0].append(event)
        with suppress(OSError):
            self.flush()

    def next(self, stream_id, kind=events.Event):
        """The next such event of that stream. A request counts as one of the connection, 0."""
        while True:
            while not self._events[stream_id]:
                self._pump()
            if isinstance(event := self._events[stream_id].popleft(), kind):
                return event

    def sync(self):
        """Returns when the proxy has read all that was sent."""
        self.codec.ping(b"12345678")
        self.flush()
        self.next(0, events.PingAckReceived)

    def head(self, stream_id, headers, ends=False):
        self.codec.send_headers(stream_id, headers, end_stream=ends)
        self.flush()

    def start(self, line="GET /", *headers, host=None, ends=True):
        """A header is a line of HTTP/1, or else a pair that is sent as it is."""
        method, path = line.split(" ", 1)
        pairs = [each.split(": ", 1) if isinstance(each, str) else None for each in headers]
        fields = [(p[0].lower(), p[1]) if p else h for p, h in zip(pairs, headers, strict=True)]
        authority = host or self.connection.host
        pseudo = {":method": method, ":scheme": self.scheme, ":authority": authority, ":path": path}
        stream_id = self.codec.get_next_available_stream_id()
        self.head(stream_id, [*pseudo.items(), *fields], ends)
        return stream_id

    def data(self, stream_id, body, ends=False):
        """Stops if the stream is reset."""
        rest = memoryview(body)
        while (stream := self.codec.streams.get(stream_id)) and not stream.closed:
            size = min(self.codec.local_flow_control_window(stream_id), 16384)
            if rest and not size:
                self._pump()
                continue
            piece, rest = rest[:size], rest[size:]
            self.codec.send_data(stream_id, piece, end_stream=ends and not rest)
            self.flush()
            if not rest:
                break

    def body(self, stream_id):
        """With its trailers. A reset raises as one of the connection would."""
        pieces, trailers = [], []
        while not isinstance(event := self.next(stream_id), events.StreamEnded):
            if isinstance(event, events.StreamReset):
                raise ConnectionResetError
            pieces.append(getattr(event, "data", b""))
            trailers = getattr(event, "headers", trailers)
        return b"".join(pieces), trailers

    def answer(self, stream_id):
        head = self.next(stream_id, events.ResponseReceived | events.StreamReset)
        if isinstance(head, events.StreamReset):
            raise ConnectionResetError
        (_, status), *headers = head.headers
        lines = [f"HTTP/2 {status}", *map(": ".join, headers), "", ""]
        return Message("\r\n".join(lines).encode("latin-1"), self.body(stream_id)[0])

    def ask(self, line="GET /", *headers, host=None, body=b""):
        length = [f"Content-Length: {len(body)}"] if body else []
        stream_id = self.start(line, *headers, *length, host=host, ends=not body)
        if body:
            self.data(stream_id, body, ends=True)
        return self.answer(stream_id)

    def is_cut(self):
        return self.connection.is_cut()


def in_http2(handler):
    """A handler of HTTP/1 behind a server of HTTP/2, which takes one request at a time."""

    def handle(server, connection):
        peer = Peer(connection, is_client=False)
        while True:
            asked = peer.next(0, events.RequestReceived)
            fields = dict(asked.headers)
            line = f"{fields[':method']} {fields[':path']}"
            lines = [": ".join(h) for h in asked.headers if not h[0].startswith((":", "content-l"))]
            sent = request(fields[":authority"], line, *lines, body=peer.body(asked.stream_id)[0])
            status, headers, body = _through(handler, server, fields[":method"], sent)
            peer.head(asked.stream_id, [(":status", str(status)), *headers])
            peer.data(asked.stream_id, body, ends=True)

    return handle


def _through(handler, server, method, sent):
    def run():
        with closing(theirs), suppress(OSError, EOFError):
            handler(server, Connection(theirs))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours, theirs = socket.create_connection(listener.getsockname()), listener.accept()[0]
    threading.Thread(target=run, daemon=True).start()
    with ours, http.client.HTTPResponse(ours, method=method) as response:
        ours.sendall(sent)
        response.begin()
        headers = [(name.lower(), value) for name, value in response.getheaders()]
        kept = [each for each in headers if each[0] not in ("connection", "transfer-encoding")]
        return response.status, kept, response.read()
