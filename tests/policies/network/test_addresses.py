"""These addresses are only classified. Nothing here opens a socket."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.network.addresses import address_class

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("10.0.0.0/8", "private"),
        ("172.16.0.0/12", "private"),
        ("192.168.0.0/16", "private"),
        ("100.64.0.0/10", "private"),
        ("127.0.0.0/8", "loopback"),
        ("169.254.0.0/16", "link-local"),
        ("168.63.129.16/32", "metadata"),
        ("192.0.0.0/24", "reserved"),
        ("192.0.2.0/24", "reserved"),
        ("192.88.99.0/24", "reserved"),
        ("198.18.0.0/15", "reserved"),
        ("198.51.100.0/24", "reserved"),
        ("203.0.113.0/24", "reserved"),
        ("2001::/23", "reserved"),
        ("2001:db8::/32", "reserved"),
        ("2002::/16", "reserved"),
    ],
)
def test_a_range_ends_exactly_where_public_addresses_begin(text, kind):
    first, last = ip_network(text)[0], ip_network(text)[-1]
    edges = [first - 1, first, last, last + 1]
    assert list(map(address_class, edges)) == ["public", kind, kind, "public"]


@pytest.mark.parametrize(
    ("text", "around"),
    [
        ("169.254.169.254", "link-local"),
        ("169.254.170.2", "link-local"),
        ("169.254.170.23", "link-local"),
        ("168.63.129.16", "public"),
        ("100.100.100.200", "private"),
        ("192.0.0.192", "reserved"),
        ("fd20:ce::254", "private"),
        ("fd00:c1::a9fe:a9fe", "private"),
    ],
)
def test_metadata_is_told_from_the_range_it_lies_in(text, around):
    assert address_class(ip_address(text)) == "metadata"
    assert address_class(ip_address(text) + 1) == around


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("public", "1.0.0.0 223.255.255.255 2000:: 2600::1"),
        ("private", "fc00:: fd00:ec3::254 fdff:ffff::1"),
        ("loopback", "::1"),
        ("link-local", "fe80::1 fe80::1%eth0 febf::1"),
        ("metadata", "fd00:ec2::254 fd00:ec2::23 fd00:ec2::254%eth0"),
        ("reserved", "0.0.0.0 0.255.255.255 224.0.0.0 239.255.255.255 240.0.0.0 255.255.255.255"),
        ("reserved", ":: ::2 100::1 1fff::1 3fff::1 4000:: fec0::1 ff02::1 ff0e::1"),
    ],
)
def test_examples_of_each_class(kind, texts):
    found = {text: address_class(ip_address(text)) for text in texts.split()}
    assert found == dict.fromkeys(texts.split(), kind)


@seeded
@given(st.ip_addresses(v=4))
def test_no_ipv4_address_gets_through_inside_an_ipv6_one(address):
    prefixes = ["::ffff:0:0", "::ffff:0:0:0", "64:ff9b::", "64:ff9b:1::", "2001::"]
    forms = [IPv6Address(prefix) + int(address) for prefix in prefixes]
    forms.append(IPv6Address("2002::") + (int(address) << 80))
    assert set(map(address_class, forms)) == {"reserved"}
    assert address_class(IPv6Address(int(address))) in ("reserved", "loopback")


@seeded
@given(st.ip_addresses() | st.integers(0, 2**32 - 1).map(IPv4Address))
def test_what_is_public_is_global_unicast_to_python_too(address):
    if address_class(address) == "public":
        assert address.is_global
        assert not address.is_multicast
