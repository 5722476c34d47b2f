"""Fuzzes host names and their patterns. Run it with scripts/soak.

Only BadHostError escapes, what is accepted is in its one form, the C library agrees on what is an
address, and a ceiling covers no pattern that matches more than it does.
"""

import re
import socket
import sys

import atheris

with atheris.instrument_imports(include=["policies.network.hosts"]):
    from policies.network import hosts

CLEAN = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
LABELS = ["a", "example", "com", "1", "127", "*", "A", "_x", "0", "010", "0x7f", "256", "faß"]
LABELS += ["xn--fa-hia", "\u212a", "１", "＊", "a。b", "\u00ad", "-", "", "a" * 63]
STARTS = ["", "", "*.", " ", "https://", "ssh://", "user@", "[", ".", "\ufeff"]
ENDS = ["", "", ":443", ":22", ":25", ".", "/", "/a", ":", ":0", ":65536", "\n", "\0", "]", "%2e"]
PORTS = [22, 25, 80, 443]


def label(source):
    if source.ConsumeIntInRange(0, 7) < 7:
        return source.PickValueInList(LABELS)
    return source.ConsumeUnicode(source.ConsumeIntInRange(1, 6))


def entry(source):
    name = ".".join(label(source) for _ in range(source.ConsumeIntInRange(1, 5)))
    return source.PickValueInList(STARTS) + name + source.PickValueInList(ENDS)


def parsed(parse, text):
    try:
        return parse(text)
    except hosts.BadHostError:
        return None


def address_in_libc(host):
    """inet_aton only parses: it neither resolves nor connects."""
    try:
        return socket.inet_ntoa(socket.inet_aton(host))
    except OSError:
        return None


def check_wire(wire):
    host = parsed(hosts.parse_host, wire)
    assert parsed(hosts.parse_host, wire.decode("utf-8", "replace")) == host
    if host is not None:
        assert CLEAN.fullmatch(host)
        assert len(host) <= hosts.MAX_NAME_CHARS
        assert wire.decode().lower() in (host, f"{host}.")
        assert address_in_libc(host) == (host if hosts.is_address(host) else None)
        assert hosts.parse_pattern(wire.decode()) == hosts.Pattern(host)
    if (authority := parsed(hosts.parse_authority, wire)) is not None:
        assert hosts.parse_pattern(wire.decode()) == hosts.Pattern(*authority)


def check_pattern(text):
    check_wire(text.encode("utf-8", "surrogatepass"))
    pattern = parsed(hosts.parse_pattern, text)
    if pattern is not None:
        assert hosts.parse_pattern(str(pattern)) == pattern
        assert pattern.covers(pattern)
        assert "*" in text or "*" not in pattern.host
        assert not any(pattern.is_any_host and pattern.matches_port(p) for p in hosts.MAIL_PORTS)
    return pattern


def check_ceiling(ceiling, chosen):
    if not ceiling.covers(chosen):
        return
    for host in (chosen.host.replace("*", "a"), chosen.host.replace("*", "b.c"), "192.0.2.1"):
        for port in [*PORTS, chosen.port or 1]:
            if chosen.matches(host, port):
                assert ceiling.matches_port(port)
                assert ceiling.matches_host(host) or (
                    ceiling.is_any_host and hosts.is_address(host)
                )


def check(data):
    source = atheris.FuzzedDataProvider(data)
    check_wire(data)
    check_pattern(data.decode("utf-8", "surrogateescape"))
    first, second = check_pattern(entry(source)), check_pattern(entry(source))
    if first and second:
        check_ceiling(first, second)
        check_ceiling(second, first)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
