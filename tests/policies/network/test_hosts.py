import socket
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.network.hosts import (
    MAIL_PORTS,
    BadHostError,
    Pattern,
    is_address,
    parse_authority,
    parse_host,
    parse_pattern,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

LONGEST = ".".join(["a" * 63] * 3 + ["a" * 61])
LABELS = ["a", "Example", "_x", "faß", "\u212a", "1", "１", "0", "010", "0x7f", "*", "", "\u00ad"]

names = st.lists(st.sampled_from(LABELS), min_size=1, max_size=4).map(".".join)
entries = st.tuples(
    st.sampled_from(["", "", "*.", " ", "https://"]),
    names,
    st.sampled_from(["", "", ".", ":443", ":25", "/", "\r\n"]),
).map("".join)


@pytest.mark.parametrize(
    ("raw", "host"),
    [
        ("example.com", "example.com"),
        ("EXAMPLE.Com.", "example.com"),
        ("_service.a-b.example", "_service.a-b.example"),
        ("xn--fa-hia.example", "xn--fa-hia.example"),
        ("1.0x7f.example", "1.0x7f.example"),
        ("db", "db"),
        ("192.0.2.1.", "192.0.2.1"),
        (f"{LONGEST}.", LONGEST),
    ],
)
def test_a_host_is_brought_to_one_form(raw, host):
    assert parse_host(raw) == parse_host(raw.encode()) == host


@pytest.mark.parametrize(
    ("refused", "allowed"),
    [
        ("evil.example\0.good.example", "evil.example.good.example"),
        ("good.example\r\nx", "good.examplex"),
        ("good.example\n", "good.example"),
        (" good.example", "good.example"),
        ("good%2eexample", "good.example"),
        ("good.example@evil.example", "evil.example"),
        ("[good.example]", "good.example"),
        ("[2001:db8::1]", "192.0.2.1"),
        ("good.example:80", "good.example"),
        ("*.good.example", "a.good.example"),
        ("\u212a.example", "K.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("good.example..", "good.example."),
        (".good.example", "good.example"),
        ("-a.example", "a-a.example"),
        ("a-.example", "a-a.example"),
        ("", "a"),
        (".", "a."),
        ("a" * 64, "a" * 63),
        (f"{LONGEST}a", LONGEST),
    ],
)
def test_a_guests_name_is_read_strictly(refused, allowed):
    assert parse_host(allowed)
    for raw in (refused, refused.encode()):
        with pytest.raises(BadHostError):
            parse_host(raw)


@pytest.mark.parametrize(
    "spelling",
    ["3221225985", "0xC0000201", "0300.0.2.1", "0xc0.0.2.1", "192.0.513", "192.0.2.01", "a.0x"],
)
def test_an_address_has_only_one_spelling(spelling):
    assert is_address(parse_host("192.0.2.1"))
    for parse in (parse_host, parse_pattern):
        with pytest.raises(BadHostError, match="plain IPv4"):
            parse(spelling)


@pytest.mark.parametrize("port", [b"", b"0", b"080", b"+80", b"65536", b"80\n", b"80:80", b"\xb2"])
def test_a_host_header_has_a_plain_port_or_none(port):
    assert parse_authority(b"Example.com.") == ("example.com", None)
    assert parse_authority(b"Example.com:65535") == ("example.com", 65535)
    with pytest.raises(BadHostError, match="bad port"):
        parse_authority(b"example.com:" + port)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("EXAMPLE.com", "example.com"),
        ("example.com.", "example.com"),
        ("*.Example.com.:5432", "*.example.com:5432"),
        (" \texample.com\u00a0\r\n", "example.com"),
        ("\ufeffexample.com", "example.com"),
        ("HTTPS://example.com/", "example.com"),
        ("https://example.com:8443", "example.com:8443"),
        ("postgres://db.example:5432", "db.example:5432"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("*.bu\u0308cher.example.", "*.xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("\u212a.example", "k.example"),
        ("例え。example", "xn--r8jz45g.example"),
    ],
)
def test_an_entry_is_read_as_people_type_it(typed, clean):
    assert str(parse_pattern(typed)) == clean


@pytest.mark.parametrize(
    ("refused", "cause", "allowed"),
    [
        ("https://me:hunter2@example.com", "password", "https://example.com"),
        ("https://example.com/hunter2", "path", "https://example.com/"),
        ("example.com?hunter2", "query", "example.com"),
        ("192.0.2.0/24", "prefix length", "192.0.2.1"),
        ("a.example b.example", "space", " a.example "),
        ("a.example,b.example", "comma", "a.example"),
        ("[2001:db8::1]:443", "IPv6", "192.0.2.1:443"),
        ("ssh://example.com", "no port", "ssh://example.com:22"),
        ("https://*", "protocol", "https://*:443"),
        ("example.com:0", "bad port", "example.com:1"),
        ("*example.com", "whole first label", "*.example.com"),
        ("a.*.example.com", "whole first label", "*.example.com"),
        ("*.*", "whole first label", "*"),
        ("*.", "not a host name", "*"),
        ("＊.example.com", "international", "*.example.com"),
        (".example.com", "starts with a dot", "*.example.com"),
        ("*.192.0.2.1", "before an address", "192.0.2.1"),
        ("\u202ehunter2.example", "international", "é.example"),
        ("\ud800.example", "international", "é.example"),
        ("hunter2\0.example", "not a host name", "a.example"),
        ("", "not a host name", "a"),
        ("é" * 1025, "too long", "é" * 10),
    ],
)
def test_a_bad_entry_is_explained_and_never_quoted(refused, cause, allowed):
    assert parse_pattern(allowed)
    with pytest.raises(BadHostError, match=cause) as caught:
        parse_pattern(refused)
    assert caught.value.remedy
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "matched", "unmatched"),
    [
        ("example.com", "example.com", "a.example.com"),
        ("*.example.com", "a.example.com", "example.com"),
        ("*.example.com", "a.b.example.com", "badexample.com"),
        ("*.example.com", "a.example.com", "a.example.com.evil.example"),
        ("*", "db", "192.0.2.1"),
        ("192.0.2.1", "192.0.2.1", "192.0.2.10"),
    ],
)
def test_a_wildcard_is_whole_labels_and_neither_the_apex_nor_an_address(entry, matched, unmatched):
    assert parse_pattern(entry).matches(matched, 443)
    assert not parse_pattern(entry).matches(unmatched, 443)


@pytest.mark.parametrize(
    ("entry", "ports"),
    [("a.example", [80, 443]), ("a.example:22", [22]), ("*:22", [22]), ("*", [22, 80, 443])],
)
def test_ports_are_part_of_a_pattern(entry, ports):
    pattern = parse_pattern(entry)
    assert [port for port in (22, 25, 80, 443) if pattern.matches("a.example", port)] == ports


@pytest.mark.parametrize("port", sorted(MAIL_PORTS))
def test_a_mail_port_opens_only_for_a_named_server(port):
    named = parse_pattern(f"mail.example:{port}")
    assert named.matches("mail.example", port)
    assert not parse_pattern("*").matches("mail.example", port)
    assert not parse_pattern("*").covers(named)
    with pytest.raises(BadHostError, match="mail port"):
        parse_pattern(f"*:{port}")


def test_the_narrower_pattern_is_the_more_specific():
    ordered = ["*", "*:443", "*.example", "*.b.example", "a.b.example", "a.b.example:443"]
    ranks = [parse_pattern(entry).specificity for entry in ordered]
    assert ranks == sorted(set(ranks))


@pytest.mark.parametrize("port", [22, 25, 80, 443])
def test_the_suggested_entry_allows_what_was_tried(port):
    assert parse_pattern(str(Pattern.of("a.example", port))).matches("a.example", port)


def test_a_ceiling_covers_exactly_the_patterns_that_match_no_more_than_it():
    written = ["*", "*.example", "*.a.example", "example", "a.example", "ba.example", "192.0.2.1"]
    patterns = []
    for host, port in product(written, ["", ":22", ":25", ":443"]):
        with suppress(BadHostError):
            patterns.append(parse_pattern(host + port))
    hosts = [host.replace("*", labels) for host in written for labels in ("x", "x.y")]
    targets = list(product(hosts, [22, 25, 80, 443, 5432]))

    def within(ceiling, host, port):
        names_an_address = ceiling.is_any_host and is_address(host)
        return ceiling.matches_port(port) and (ceiling.matches_host(host) or names_an_address)

    for ceiling, chosen in product(patterns, repeat=2):
        expected = all(within(ceiling, *target) for target in targets if chosen.matches(*target))
        assert ceiling.covers(chosen) == expected, (ceiling, chosen)


@seeded
@given(entries | st.text())
def test_a_pattern_survives_being_written_out(text):
    try:
        pattern = parse_pattern(text)
    except BadHostError:
        return
    assert parse_pattern(str(pattern)) == pattern


@seeded
@given(names.map(str.encode) | st.binary())
def test_a_host_is_what_was_sent_and_an_address_only_if_libc_thinks_so(raw):
    try:
        host = parse_host(raw)
    except BadHostError:
        return
    assert raw.decode().lower() in (host, f"{host}.")
    assert parse_pattern(host).matches(host, 443)
    try:
        address = socket.inet_ntoa(socket.inet_aton(host))
    except OSError:
        address = None
    assert address == (host if is_address(host) else None)
