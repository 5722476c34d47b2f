"""Answers a guest's DNS with fake IP addresses. Nothing here does I/O.

No query is ever forwarded, so a name cannot carry data out. The real name is resolved later, on
the host, and only for a connection that has been allowed.
"""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.name
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype

from policies.network.hosts import BadHostError, is_address, parse_host

MAX_PACKET_BYTES = 512
TTL_S = 30
FAKE_IP_RANGE = IPv4Network("198.18.0.0/15")
MAX_FAKE_IPS = 4096

# ID, flags, and the counts of questions and answers. The other two sections are never used.
_HEADER = struct.Struct(">HHHH4x")
_TYPE_AND_CLASS = struct.Struct(">HH")
# All of an A record but its address. Its name is a pointer to the question's.
_A_RECORD_START = struct.pack(
    ">HHHIH", 0xC000 | _HEADER.size, dns.rdatatype.A, dns.rdataclass.IN, TTL_S, 4
)
_OPCODE_BITS = 0x7800
_ECHOED_FLAGS = _OPCODE_BITS | dns.flags.RD.value | dns.flags.CD.value
# Go takes an empty answer without RA for a lame referral, and glibc tries the next server.
_REPLY_FLAGS = dns.flags.QR.value | dns.flags.RA.value
# Reverse lookups, which programs try by themselves and nobody could allow.
_UNSERVED_DOMAINS = (".in-addr.arpa", ".ip6.arpa")

# Some programs take an address that ends in .0 or .255 for a network or a broadcast.
_UNUSED_ENDINGS = (0, 255)


class _Question(NamedTuple):
    encoded: bytes
    name: dns.name.Name
    rdtype: int
    rdclass: int


def answer(packet: bytes, resolve: Callable[[str], IPv4Address | None]) -> bytes | None:
    """The reply to a packet, or None to drop it. `resolve` sees only names from `parse_host`.

    Nothing after the question is read. That ignores EDNS, as a server may, and no reply needs it.
    """
    if not _HEADER.size <= len(packet) <= MAX_PACKET_BYTES:
        return None
    query_id, flags, questions, _ = _HEADER.unpack_from(packet)
    if flags & dns.flags.QR.value:
        return None
    question = _question(packet) if questions == 1 else None
    rcode, address = _decide(flags, question, resolve)

    echo = b"" if question is None else question.encoded
    record = b"" if address is None else _A_RECORD_START + address.packed
    reply_flags = flags & _ECHOED_FLAGS | _REPLY_FLAGS | rcode
    return _HEADER.pack(query_id, reply_flags, bool(echo), bool(record)) + echo + record


def _question(packet: bytes) -> _Question | None:
    try:
        name, name_bytes = dns.name.from_wire(packet, _HEADER.size)
        rdtype, rdclass = _TYPE_AND_CLASS.unpack_from(packet, _HEADER.size + name_bytes)
    except (dns.exception.DNSException, struct.error):
        return None
    # The first name in a packet has nothing but the header to point back to.
    if name_bytes != sum(len(label) + 1 for label in name.labels):
        return None
    end = _HEADER.size + name_bytes + _TYPE_AND_CLASS.size
    return _Question(packet[_HEADER.size : end], name, rdtype, rdclass)


def _decide(
    flags: int, question: _Question | None, resolve: Callable[[str], IPv4Address | None]
) -> tuple[dns.rcode.Rcode, IPv4Address | None]:
    if dns.opcode.from_flags(flags) != dns.opcode.QUERY:
        return dns.rcode.NOTIMP, None
    if question is None:
        return dns.rcode.FORMERR, None
    if question.rdclass != dns.rdataclass.IN:
        return dns.rcode.REFUSED, None
    host = _host(question.name)
    address = None if host is None else resolve(host)
    if address is None:
        return dns.rcode.NXDOMAIN, None
    # NXDOMAIN for AAAA would deny the whole name. An HTTPS record would invite ECH and QUIC.
    return dns.rcode.NOERROR, address if question.rdtype == dns.rdatatype.A else None


def _host(name: dns.name.Name) -> str | None:
    if any(b"." in label for label in name.labels):
        return None
    try:
        host = parse_host(b".".join(name.labels))
    except BadHostError:
        return None
    return None if is_address(host) or host.endswith(_UNSERVED_DOMAINS) else host


class FakeIpTable:
    """One machine's table of the addresses it has been given for names.

    It tells which name a guest meant, and never whether the guest may reach it.
    """

    def __init__(self) -> None:
        # An address is kept as its offset in the range.
        self._offsets: OrderedDict[str, int] = OrderedDict()
        self._names: dict[int, str] = {}

    def address(self, name: str) -> IPv4Address:
        if name not in self._offsets:
            offset = _first_choice(name)
            while offset in self._names or offset % 256 in _UNUSED_ENDINGS:
                offset = (offset + 1) % FAKE_IP_RANGE.num_addresses
            self._offsets[name], self._names[offset] = offset, name
            if len(self._offsets) > MAX_FAKE_IPS:
                del self._names[self._offsets.popitem(last=False)[1]]
        self._offsets.move_to_end(name)
        return FAKE_IP_RANGE[self._offsets[name]]

    def name(self, address: IPv4Address) -> str | None:
        if name := self._names.get(int(address) - int(FAKE_IP_RANGE.network_address)):
            self._offsets.move_to_end(name)
        return name

    def recover(self, address: IPv4Address, candidates: Iterable[str]) -> str | None:
        """Like `name`, also for an address that a guest has kept for longer than the table has.

        If two candidates fit, neither is taken: a guess could send one's password to the other.
        """
        if name := self.name(address):
            return name
        fitting = {each for each in candidates if FAKE_IP_RANGE[_first_choice(each)] == address}
        if len(fitting) != 1:
            return None
        name = fitting.pop()
        # Entering it keeps the address from going to another name while the guest still uses it.
        self.address(name)
        return name

    def copy(self) -> "FakeIpTable":
        other = FakeIpTable()
        other._offsets, other._names = self._offsets.copy(), self._names.copy()
        return other


def _first_choice(name: str) -> int:
    """Saved guests hold addresses made this way, so it must never change."""
    number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")
    block, place = divmod(number, 256 - len(_UNUSED_ENDINGS))
    return (block * 256 + place + 1) % FAKE_IP_RANGE.num_addresses
