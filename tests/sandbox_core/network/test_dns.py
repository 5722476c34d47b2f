from ipaddress import IPv4Address

import dns.flags
import dns.message
import dns.name
import pytest
from dns.rcode import FORMERR, NOERROR, NOTIMP, NXDOMAIN, REFUSED
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_core.network.dns import (
    FAKE_IP_RANGE,
    MAX_FAKE_IPS,
    MAX_PACKET_BYTES,
    TTL_S,
    FakeIpTable,
    answer,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

ADDRESS = IPv4Address("198.18.0.1")
QUERY = dns.message.make_query("example.com", "A", id=7).to_wire()
# These two have the same first choice.
FIRST, SECOND = "h259.example", "h332.example"


def ask(query, address=ADDRESS):
    """The reply as dnspython reads it, and the names that were resolved for it."""
    asked = []

    def resolve(name):
        asked.append(name)
        return address

    packet = answer(query if isinstance(query, bytes) else query.to_wire(), resolve)
    return packet and dns.message.from_wire(packet), asked


def query_for(labels, rdtype="A", **options):
    return dns.message.make_query(dns.name.Name([*labels, b""]), rdtype, **options)


def test_an_address_is_given_for_the_name_as_it_was_spelt():
    query = dns.message.make_query("ExAmple.COM", "A")
    reply, asked = ask(query)
    assert query.is_response(reply)
    assert asked == ["example.com"]
    assert dns.flags.to_text(reply.flags) == "QR RD RA"
    assert reply.question[0].to_text() == "ExAmple.COM. IN A"
    assert [str(records) for records in reply.answer] == [f"ExAmple.COM. {TTL_S} IN A {ADDRESS}"]


@pytest.mark.parametrize("rdtype", ["AAAA", "HTTPS", "SVCB", "TXT", "MX", "ANY", "AXFR"])
def test_other_types_are_empty_for_a_name_that_resolves(rdtype):
    reply, _ = ask(dns.message.make_query("example.com", rdtype))
    assert (reply.rcode(), reply.answer) == (NOERROR, [])
    assert reply.flags & dns.flags.RA


@pytest.mark.parametrize("rdtype", ["A", "AAAA"])
def test_a_name_that_does_not_resolve_does_not_exist(rdtype):
    reply, asked = ask(dns.message.make_query("example.com", rdtype), address=None)
    assert (reply.rcode(), reply.answer, asked) == (NXDOMAIN, [], ["example.com"])


@pytest.mark.parametrize(
    ("refused", "allowed"),
    [
        ([b"example.com"], [b"example", b"com"]),
        ([b"example", b"com."], [b"example", b"com"]),
        ([b"a\0", b"example"], [b"a0", b"example"]),
        ([b"a\n", b"example"], [b"a_", b"example"]),
        (["\u212a".encode(), b"example"], [b"K", b"example"]),
        ([b"*", b"example"], [b"a", b"example"]),
        ([b"192", b"0", b"2", b"1"], [b"192", b"0", b"2", b"1", b"example"]),
        ([b"0xc0000201"], [b"0xg"]),
        ([b"1", b"2", b"0", b"192", b"in-addr", b"ARPA"], [b"arpa", b"example"]),
        ([], [b"a"]),
    ],
)
def test_what_is_not_a_host_name_is_never_resolved(refused, allowed):
    assert ask(query_for(allowed))[0].answer
    query = query_for(refused)
    reply, asked = ask(query)
    assert query.is_response(reply)
    assert (reply.rcode(), asked) == (NXDOMAIN, [])


@pytest.mark.parametrize(
    ("packet", "rcode"),
    [
        pytest.param(QUERY[:2] + b"\x10\0" + QUERY[4:], NOTIMP, id="status"),
        pytest.param(QUERY[:4] + b"\0\0" + QUERY[6:], FORMERR, id="no question"),
        pytest.param(QUERY[:4] + b"\0\2" + QUERY[6:] + QUERY[12:], FORMERR, id="two questions"),
        pytest.param(QUERY[:12] + b"\xc0\x0c" + QUERY[-4:], FORMERR, id="pointer loop"),
        pytest.param(QUERY[:12] + b"\1a\xc0\x04" + QUERY[-4:], FORMERR, id="pointer to header"),
        pytest.param(QUERY[:12] + b"\x40" + b"a" * 64 + QUERY[-5:], FORMERR, id="long label"),
        pytest.param(QUERY[:12] + b"\1a" * 128 + QUERY[-5:], FORMERR, id="long name"),
        pytest.param(QUERY[:-2] + b"\0\3", REFUSED, id="chaos"),
    ],
)
def test_an_odd_query_gets_the_error_that_fits(packet, rcode):
    assert ask(QUERY)[0].rcode() == NOERROR
    reply, asked = ask(packet)
    assert (reply.id, reply.rcode(), reply.answer, asked) == (7, rcode, [], [])


def test_a_query_cut_short_is_dropped_or_called_malformed():
    for size_bytes in range(len(QUERY)):
        reply, asked = ask(QUERY[:size_bytes])
        assert (reply and reply.rcode(), asked) == (None if size_bytes < 12 else FORMERR, [])


def test_responses_and_oversized_packets_are_dropped():
    assert ask(answer(QUERY, lambda name: ADDRESS)) == (None, [])
    assert ask(QUERY.ljust(MAX_PACKET_BYTES + 1, b"\xff")) == (None, [])
    assert ask(QUERY.ljust(MAX_PACKET_BYTES, b"\xff"))[0].answer


def test_the_longest_name_fits_in_a_reply():
    query = query_for([b"a" * 63] * 3 + [b"a" * 61], use_edns=0)
    assert ask(query)[0].answer
    assert len(answer(query.to_wire(), lambda name: ADDRESS)) <= MAX_PACKET_BYTES


@seeded
@given(
    st.lists(
        st.sampled_from([b"a", b"Example", b"_b"]) | st.binary(min_size=1, max_size=5), max_size=4
    ),
    st.just(1) | st.integers(0, 65535),
    st.sampled_from([0, dns.flags.RD, dns.flags.RD | dns.flags.AD, dns.flags.CD | dns.flags.TC]),
    st.sampled_from([False, 0]),
)
def test_dnspython_takes_each_reply_for_the_answer_to_its_query(labels, rdtype, flags, edns):
    query = query_for(labels, rdtype, flags=flags, use_edns=edns, id=7)
    reply, asked = ask(query)
    assert query.is_response(reply)
    assert reply.question[0].name.labels == (*labels, b"")
    assert reply.flags & ~0xF == dns.flags.QR | dns.flags.RA | flags & (dns.flags.RD | dns.flags.CD)
    assert asked in ([], [query.question[0].name.to_text(omit_final_dot=True).lower()])
    assert reply.rcode() == (NOERROR if asked else NXDOMAIN)
    assert bool(reply.answer) == (bool(asked) and rdtype == 1)


@seeded
@given(st.integers(4, len(QUERY)), st.integers(0, 3), st.binary(max_size=4))
def test_a_damaged_query_resolves_only_what_dnspython_reads_in_it(start, cut_bytes, junk):
    packet = QUERY[:start] + junk + QUERY[start + cut_bytes :]
    _, asked = ask(packet)
    if asked:
        (question,) = dns.message.from_wire(packet, question_only=True).question
        assert asked == [question.name.to_text(omit_final_dot=True).lower()]


def test_first_choices_never_change():
    table = FakeIpTable()
    assert str(table.address("example.com")) == "198.19.96.102"
    assert str(table.address("db.internal")) == "198.19.149.172"


def test_names_that_collide_get_an_address_each_and_keep_it():
    table = FakeIpTable()
    first, second = table.address(FIRST), table.address(SECOND)
    assert first == FakeIpTable().address(SECOND) != second
    assert (table.name(first), table.name(second)) == (FIRST, SECOND)
    assert (table.address(FIRST), table.address(SECOND)) == (first, second)


def test_a_full_table_is_one_to_one_and_forgets_what_was_used_longest_ago():
    table = FakeIpTable()
    names = [f"h{number}.example" for number in range(MAX_FAKE_IPS)]
    addresses = [table.address(name) for name in names]
    assert [table.name(address) for address in addresses] == names
    assert all(address in FAKE_IP_RANGE for address in addresses)
    assert not {address.packed[3] for address in addresses} & {0, 255}

    table.address(names[0])
    table.name(addresses[1])
    table.address("new.example")
    assert [table.name(address) for address in addresses[:4]] == [*names[:2], None, names[3]]


@pytest.mark.parametrize("text", ["198.18.0.0", "198.18.0.255", "198.20.0.1", "192.0.2.1"])
def test_an_address_that_is_never_given_has_no_name(text):
    table = FakeIpTable()
    assert table.name(table.address(FIRST)) == FIRST
    assert table.recover(IPv4Address(text), [FIRST]) is None


def test_an_address_from_before_a_restart_is_recovered_and_kept():
    address, table = FakeIpTable().address(FIRST), FakeIpTable()
    assert table.recover(address, ["other.example"]) is None
    assert table.recover(address, iter(["other.example", FIRST, FIRST])) == FIRST
    assert table.address(SECOND) != address
    assert table.recover(address, [SECOND]) == FIRST


def test_recovery_does_not_guess_between_two_names():
    address = FakeIpTable().address(FIRST)
    assert FakeIpTable().recover(address, [FIRST, SECOND]) is None
    assert FakeIpTable().recover(address, [SECOND]) == SECOND


def test_a_copy_starts_the_same_and_then_goes_its_own_way():
    parent = FakeIpTable()
    parent.address(FIRST)
    probed = parent.address(SECOND)
    child = parent.copy()
    assert child.name(probed) == SECOND
    assert parent.name(child.address("child.example")) is None
    assert child.name(parent.address("parent.example")) is None
