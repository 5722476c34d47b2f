import ssl
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_core.network.client_hello import (
    MAX_HELLO_BYTES,
    MAX_HELLO_RECORDS,
    MAX_MESSAGE_BYTES,
    BadHelloError,
    IncompleteHelloError,
    looks_like_tls,
    server_name,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]
START = b"\x03\x03" + bytes(32) + b"\0" + b"\0\2\xc0\x2b" + b"\1\0"
hosts = st.sampled_from([None, "a", "Example.COM", "_a.b-c.example", "a." * 120 + "example"])


def real_hello(host, version=ssl.TLSVersion.TLSv1_3):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname, context.maximum_version = False, version
    context.set_alpn_protocols(["h2", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=host).do_handshake()
    return outgoing.read()


def names_seen_by_openssl(data):
    context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), []
    context.sni_callback = lambda _socket, name, _context: seen.append(name)
    incoming.write(data)
    with suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return [name and name.lower().removesuffix(".") for name in seen]


def vector(length_bytes, content):
    return len(content).to_bytes(length_bytes, "big") + content


def extension(kind, content):
    return kind.to_bytes(2, "big") + vector(2, content)


def sni(*names, kind=b"\0", trailer=b""):
    return extension(0, vector(2, b"".join(kind + vector(2, name) for name in names)) + trailer)


def message(*extensions, trailer=b""):
    return b"\1" + vector(3, START + vector(2, b"".join(extensions)) + trailer)


def records(content, cuts=()):
    edges = pairwise(sorted({0, len(content), *cuts}))
    return b"".join(b"\x16\x03\x01" + vector(2, content[start:end]) for start, end in edges)


NAME = sni(b"hunter2.example")
GOOD = message(NAME)


def padded(size_bytes):
    return message(extension(21, bytes(size_bytes - len(GOOD) - 4)), NAME)


def test_tls_is_told_from_other_protocols_by_its_first_bytes():
    hello = real_hello("example.com")
    assert all(looks_like_tls(hello[:size_bytes]) for size_bytes in (1, 2, 3, len(hello)))
    others = [b"", b"GET / HTTP/1.1", b"SSH-2.0", b"\0\0\0\x08", b"\x16\x00", b"\x17\x03"]
    assert not any(map(looks_like_tls, others))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("cuts", [(), (1, 2, 3, 4, 100)])
def test_a_real_hello_is_incomplete_at_every_split_and_then_gives_its_name(version, cuts):
    hello = records(real_hello("Example.com", version)[5:], cuts)
    for size_bytes in range(len(hello)):
        with pytest.raises(IncompleteHelloError):
            server_name(hello[:size_bytes])
    assert server_name(hello) == "example.com"


def test_a_hello_may_have_no_name():
    assert server_name(real_hello(None)) is None
    assert server_name(real_hello("192.0.2.1")) is None
    assert server_name(records(b"\1" + vector(3, START))) is None
    assert server_name(records(message(extension(21, NAME)))) is None


def test_the_name_is_brought_to_its_one_form():
    assert server_name(records(message(sni(b"EXAMPLE.com.")))) == "example.com"


def test_records_after_the_hello_are_not_read():
    early_data = b"\x14\x03\x03\0\1\1" + b"\x17\x03\x03" + vector(2, bytes(MAX_HELLO_BYTES))
    assert server_name(records(GOOD) + early_data) == "hunter2.example"


BAD = {
    "two name extensions": records(message(NAME, sni(b"b.example"))),
    "another extension twice": records(message(NAME, extension(21, b""), extension(21, b""))),
    "two names": records(message(sni(b"hunter2.example", b"b.example"))),
    "no names": records(message(sni())),
    "empty name": records(message(sni(b""))),
    "unknown kind of name": records(message(sni(b"hunter2.example", kind=b"\1"))),
    "NUL in the name": records(message(sni(b"hunter2.example\0.b.example"))),
    "name not in ASCII": records(message(sni(b"hunter2\xff.example"))),
    "address in hex": records(message(sni(b"0xc0000201"))),
    "bytes after the names": records(message(sni(b"hunter2.example", trailer=b"\0"))),
    "bytes after the extensions": records(message(NAME, trailer=b"\0")),
    "bytes after the message": records(GOOD + b"\0"),
    "two hellos in a record": records(GOOD + GOOD),
    "extension cut short": records(message(NAME[:-1])),
    "empty message": records(b"\1\0\0\0"),
    "another message": records(b"\2" + GOOD[1:]),
    "empty record": b"\x16\x03\x01\0\0" + records(GOOD),
    "alert between records": records(GOOD[:9]) + b"\x15\x03\x01\0\2\1\0" + records(GOOD[9:]),
    "not TLS": b"GET /hunter2 HTTP/1.1\r\n",
    "promise of a large record": b"\x16\x03\x01\x40\x01",
    "promise of a large message": records(b"\1\xff\xff\xff"),
}


@pytest.mark.parametrize("data", BAD.values(), ids=BAD)
def test_a_malformed_or_ambiguous_hello_is_refused_and_never_quoted(data):
    assert server_name(records(GOOD)) == "hunter2.example"
    with pytest.raises(BadHelloError) as caught:
        server_name(data)
    assert "hunter2" not in str(caught.value)


def test_the_largest_hello_fits_and_one_more_byte_or_record_does_not():
    cuts = range(MAX_HELLO_RECORDS)
    largest = records(padded(MAX_MESSAGE_BYTES), cuts)
    assert len(largest) == MAX_HELLO_BYTES
    assert server_name(largest) == "hunter2.example"
    with pytest.raises(BadHelloError, match="bytes"):
        server_name(records(padded(MAX_MESSAGE_BYTES + 1), cuts))
    with pytest.raises(BadHelloError, match="records"):
        server_name(records(padded(500), range(MAX_HELLO_RECORDS + 1)))


def test_one_byte_records_are_refused_early():
    drip = records(padded(500), range(500))
    with pytest.raises(BadHelloError, match="records"):
        server_name(drip[: MAX_HELLO_RECORDS * 6])


@seeded
@given(hosts, st.sampled_from(VERSIONS), st.lists(st.integers(0, 600), max_size=40))
def test_a_hello_in_any_records_gives_the_name_that_openssl_sees(host, version, cuts):
    content = real_hello(host, version)[5:]
    # OpenSSL wants the first record to reach the hello's version.
    hello = records(content, [6 + cut % (len(content) - 6) for cut in cuts])
    assert [server_name(hello)] == names_seen_by_openssl(hello) == [host and host.lower()]


@seeded
@given(st.integers(0, len(GOOD) + 4), st.integers(0, 255))
def test_openssl_never_sees_another_name_in_a_damaged_hello(offset, byte):
    hello = bytearray(records(GOOD))
    assert names_seen_by_openssl(hello) == ["hunter2.example"]
    hello[-1 - offset] = byte
    try:
        name = server_name(bytes(hello))
    except (BadHelloError, IncompleteHelloError):
        return
    assert names_seen_by_openssl(hello) in ([], [name])
