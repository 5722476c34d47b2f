"""Reads the server name from the start of a TLS stream (RFC 8446 4.1.2, RFC 6066 3). No I/O.

A hello may be passed on to a server with another parser, so anything that two parsers could read
differently is refused. OpenSSL cannot do this for us: it lets trailing messages through.
"""

import io

from policies.network.hosts import BadHostError, parse_host

MAX_MESSAGE_BYTES = 16 * 1024
# The caller parses afresh after each read, so tiny records would make the work quadratic. This is
# twice what the largest hello takes in the smallest records that TLS can negotiate.
MAX_HELLO_RECORDS = 64
_RECORD_HEADER_BYTES = 5
MAX_HELLO_BYTES = MAX_MESSAGE_BYTES + MAX_HELLO_RECORDS * _RECORD_HEADER_BYTES

_HANDSHAKE_RECORD = b"\x16\x03"
_MESSAGE_HEADER_BYTES = 4
_CLIENT_HELLO = 1
_VERSION_AND_RANDOM_BYTES = 34
_SERVER_NAME_EXTENSION = 0
_ALPN_EXTENSION = 16
_HOST_NAME = 0


class IncompleteHelloError(Exception):
    """More bytes are needed. Never raised for `MAX_HELLO_BYTES` or more."""


class BadHelloError(ValueError):
    """The message never quotes the input, which comes from a guest."""


def looks_like_tls(start: bytes) -> bool:
    """Two bytes settle it. A lone first byte that fits counts, so that splitting hides nothing."""
    return bool(start) and _HANDSHAKE_RECORD.startswith(start[:2])


def server_name(data: bytes) -> str | None:
    """The name in the ClientHello that `data` starts with, or None if it has none.

    Records after the hello, such as early data, are not read.
    """
    extension = _extensions(data).get(_SERVER_NAME_EXTENSION)
    if extension is None:
        return None
    names = _Reader(_Reader(extension).last_vector(2))
    if names.number(1) != _HOST_NAME:
        raise BadHelloError("the TLS hello has an unknown kind of server name")
    try:
        return parse_host(names.last_vector(2))
    except BadHostError as error:
        raise BadHelloError(f"the TLS hello's server name {error.cause}") from None


def offers_protocols(data: bytes) -> bool:
    """Of a hello that `server_name` has taken."""
    return _ALPN_EXTENSION in _extensions(data)


def _hello_body(data: bytes) -> bytes:
    """Join the records that hold the first message. A fault is raised as soon as it shows."""
    message, offset = bytearray(), 0
    for _ in range(MAX_HELLO_RECORDS):
        start = offset + _RECORD_HEADER_BYTES
        header = data[offset:start]
        if header and not looks_like_tls(header):
            raise BadHelloError("the TLS hello has a record that is not of a handshake")
        if len(header) < _RECORD_HEADER_BYTES:
            raise IncompleteHelloError
        record_bytes = int.from_bytes(header[3:], "big")
        if record_bytes == 0:
            raise BadHelloError("the TLS hello has an empty record")
        promised_bytes = len(message) + record_bytes
        if promised_bytes > MAX_MESSAGE_BYTES:
            raise BadHelloError(f"the TLS hello is over {MAX_MESSAGE_BYTES} bytes")
        offset = start + record_bytes
        message += data[start:offset]
        if len(message) == _message_bytes(message, promised_bytes):
            return bytes(message[_MESSAGE_HEADER_BYTES:])
        if len(data) < offset:
            raise IncompleteHelloError
    raise BadHelloError(f"the TLS hello is split over more than {MAX_HELLO_RECORDS} records")


def _message_bytes(message: bytearray, promised_bytes: int) -> int | None:
    """The whole size of a hello that starts like this, once its header has come."""
    if message and message[0] != _CLIENT_HELLO:
        raise BadHelloError("the TLS handshake does not start with a hello")
    if len(message) < _MESSAGE_HEADER_BYTES:
        return None
    size_bytes = _MESSAGE_HEADER_BYTES + int.from_bytes(message[1:_MESSAGE_HEADER_BYTES], "big")
    if size_bytes > MAX_MESSAGE_BYTES:
        raise BadHelloError(f"the TLS hello is over {MAX_MESSAGE_BYTES} bytes")
    if size_bytes < promised_bytes:
        raise BadHelloError("the TLS hello has trailing bytes in its last record")
    return size_bytes


def _extensions(data: bytes) -> dict[int, bytes]:
    hello = _Reader(_hello_body(data))
    hello.take(_VERSION_AND_RANDOM_BYTES)
    hello.vector(1)  # Session ID
    hello.vector(2)  # Cipher suites
    hello.vector(1)  # Compression methods
    # Before TLS 1.3, a hello may stop here.
    reader = _Reader(b"" if hello.at_end else hello.last_vector(2))
    extensions: dict[int, bytes] = {}
    while not reader.at_end:
        kind = reader.number(2)
        if kind in extensions:
            raise BadHelloError("the TLS hello repeats an extension")
        extensions[kind] = reader.vector(2)
    return extensions


class _Reader(io.BytesIO):
    @property
    def at_end(self) -> bool:
        return self.tell() == len(self.getvalue())

    def take(self, size_bytes: int) -> bytes:
        if len(data := self.read(size_bytes)) < size_bytes:
            raise BadHelloError("the TLS hello has a field that is cut short")
        return data

    def number(self, size_bytes: int) -> int:
        return int.from_bytes(self.take(size_bytes), "big")

    def vector(self, length_bytes: int) -> bytes:
        return self.take(self.number(length_bytes))

    def last_vector(self, length_bytes: int) -> bytes:
        content = self.vector(length_bytes)
        if not self.at_end:
            raise BadHelloError("the TLS hello has a second name or other trailing bytes")
        return content
