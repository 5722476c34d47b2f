"""Fuzzes the reader of TLS hellos. Run it with scripts/soak.

Only its two errors escape, more bytes never change a verdict, an honest hello gives its name, and
OpenSSL never sees another name than the one that was read.
"""

import ssl
import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(
    include=["sandbox_core.network.client_hello", "policies.network.hosts"]
):
    from sandbox_core.network import client_hello

BAD, INCOMPLETE = object(), object()
GOOD_NAMES = [b"example.com", b"Other.Example.", b"_a.b", b"192.0.2.1"]
BAD_NAMES = [b"", b"a\0.example", b"a..b", b"0x7f.1", b"\xff"]
SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def vector(length_bytes, content):
    return len(content).to_bytes(length_bytes, "big") + content


def extension(kind, content):
    return kind.to_bytes(2, "big") + vector(2, content)


def name_extension(*names):
    return extension(0, vector(2, b"".join(b"\0" + vector(2, name) for name in names)))


def message(extensions, trailer=b""):
    start = b"\x03\x03" + bytes(32) + vector(1, b"") + vector(2, b"\xc0\x2b") + vector(1, b"\0")
    return b"\x01" + vector(3, start + vector(2, b"".join(extensions)) + trailer)


def records(source, content):
    smallest_bytes = len(content) // client_hello.MAX_HELLO_RECORDS + 1
    step_bytes = smallest_bytes + source.PickValueInList([20_000, 0, 1, 2, 40, 512])
    return b"".join(
        b"\x16\x03\x01" + vector(2, content[start : start + step_bytes])
        for start in range(0, len(content), step_bytes)
    )


def noise(source):
    return source.ConsumeBytes(source.ConsumeIntInRange(0, 12))


def any_extension(source):
    match source.ConsumeIntInRange(0, 4):
        case 0:
            return name_extension(source.PickValueInList(GOOD_NAMES + BAD_NAMES))
        case 1:
            return name_extension(*(noise(source) for _ in range(source.ConsumeIntInRange(0, 2))))
        case 2:
            return extension(source.ConsumeUInt(1), noise(source))
        case 3:
            return extension(21, bytes(source.ConsumeIntInRange(16_280, 16_340)))
    return noise(source)


def damaged(source, data):
    for _ in range(source.ConsumeIntInRange(0, 2)):
        start = source.ConsumeIntInRange(0, min(len(data), 255))
        end = start + source.ConsumeIntInRange(0, 2)
        data = data[:start] + source.ConsumeBytes(source.ConsumeIntInRange(0, 2)) + data[end:]
    return data


def verdict(data):
    try:
        return client_hello.server_name(data)
    except client_hello.IncompleteHelloError:
        assert len(data) < client_hello.MAX_HELLO_BYTES
        return INCOMPLETE
    except client_hello.BadHelloError:
        return BAD


def names_seen_by_openssl(data):
    seen, incoming = [], ssl.MemoryBIO()
    SERVER.sni_callback = lambda _socket, name, _context: seen.append(name)
    incoming.write(data)
    with suppress(ssl.SSLError):
        SERVER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return [name and name.lower().removesuffix(".") for name in seen]


def check_stream(source, data):
    result = verdict(data)
    assert verdict(data[: source.ConsumeIntInRange(0, len(data))]) in (INCOMPLETE, result)
    if result is not INCOMPLETE:
        assert verdict(data + noise(source)) == result
    if result not in (BAD, INCOMPLETE):
        assert client_hello.looks_like_tls(data)
        assert names_seen_by_openssl(data) in ([], [result])


def check(data):
    source = atheris.FuzzedDataProvider(data)
    extensions = [any_extension(source) for _ in range(source.ConsumeIntInRange(0, 3))]
    hostile = damaged(source, message(extensions, noise(source) * source.ConsumeBool()))
    check_stream(source, damaged(source, records(source, hostile)))
    check_stream(source, data)

    name = source.PickValueInList(GOOD_NAMES)
    decoy = extension(source.ConsumeIntInRange(1, 65535), noise(source) + name_extension(b"decoy"))
    honest = records(source, message([decoy, name_extension(name)]))
    assert verdict(honest) == name.decode().lower().removesuffix(".")
    assert verdict(honest[: source.ConsumeIntInRange(0, len(honest) - 1)]) is INCOMPLETE


if __name__ == "__main__":
    # Without this, the comparison with OpenSSL could pass by never happening.
    sample = b"\x16\x03\x01" + vector(2, message([name_extension(b"example.com")]))
    assert names_seen_by_openssl(sample) == ["example.com"]
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
