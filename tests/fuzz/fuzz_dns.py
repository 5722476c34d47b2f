"""Fuzzes the answers to a guest's DNS. Run it with scripts/soak.

Nothing is raised, dnspython reads every reply, only the clean name that was asked for is resolved,
and the table of fake IPs stays one-to-one.
"""

import re
import struct
import sys
from ipaddress import IPv4Address

import atheris
import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype

with atheris.instrument_imports(include=["sandbox_core.network.dns", "policies.network.hosts"]):
    from sandbox_core.network import dns as guest_dns

ADDRESS = IPv4Address("198.18.0.1")
CLEAN = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
LABELS = [b"a", b"Example", b"com", b"_x", b"a.b", b"com.", b"-", b"1", b"0x7f", b"arpa", b"LOCAL"]
LABELS += [b"a" * 61, b"a" * 63, b"a" * 64, b"denied"]
ENDINGS = [b"\0", b"\0", b"\0", b"\0", b"", b"\xc0\x0c", b"\xc0\x04", b"\xc0\x00"]
# The first two have the same first choice, and the small table makes names come and go.
NAMES = ["h259.example", "h332.example", "a.example", "b.example", "c.example"]
HOME = {name: guest_dns.FakeIpTable().address(name) for name in NAMES}
guest_dns.MAX_FAKE_IPS = 3


def noise(source):
    return source.ConsumeBytes(source.ConsumeIntInRange(0, 24))


def usually(source, *values):
    return (
        source.PickValueInList([*values])
        if source.ConsumeIntInRange(0, 7)
        else source.ConsumeUInt(2)
    )


def query(source):
    header = struct.pack(">HHH", source.ConsumeUInt(2), usually(source, 0x100), usually(source, 1))
    labels = [
        source.PickValueInList(LABELS) if source.ConsumeIntInRange(0, 3) else noise(source)
        for _ in range(source.ConsumeIntInRange(0, 6))
    ]
    name = b"".join(bytes([len(label)]) + label for label in labels)
    kind = struct.pack(">HH", usually(source, 1, 28, 65), usually(source, 1))
    rest = noise(source) * source.PickValueInList([0, 1, 20])
    return header + bytes(6) + name + source.PickValueInList(ENDINGS) + kind + rest


def check_answer(packet):
    asked = []

    def resolve(name):
        asked.append(name)
        return None if "denied" in name else ADDRESS

    wire = guest_dns.answer(packet, resolve)
    if not 12 <= len(packet) <= guest_dns.MAX_PACKET_BYTES or packet[2] & 0x80:
        assert (wire, asked) == (None, [])
        return
    assert wire[:2] == packet[:2]
    assert len(wire) <= min(len(packet) + 16, guest_dns.MAX_PACKET_BYTES)
    assert guest_dns.answer(wire, resolve) is None
    if packet[2] & 0x78:
        assert (wire[3] & 0xF, asked) == (dns.rcode.NOTIMP, [])
        return

    reply = dns.message.from_wire(wire)
    assert reply.flags & dns.flags.RA
    is_known = bool(asked) and "denied" not in asked[0]
    assert (reply.rcode() == dns.rcode.NOERROR) == is_known
    if asked:
        (question,) = dns.message.from_wire(packet, question_only=True).question
        assert reply.question == [question]
        assert reply.question[0].name.labels == question.name.labels
        assert asked == [question.name.to_text(omit_final_dot=True).lower()]
        assert CLEAN.fullmatch(asked[0])
        assert not re.fullmatch(r"[0-9]+", asked[0].rpartition(".")[2])
    wants_address = is_known and reply.question[0].rdtype == dns.rdatatype.A
    addresses = [record.address for records in reply.answer for record in records]
    assert addresses == [str(ADDRESS)] * wants_address


def check_table(source):
    table = guest_dns.FakeIpTable()
    for _ in range(source.ConsumeIntInRange(0, 8)):
        name = source.PickValueInList(NAMES)
        match source.ConsumeIntInRange(0, 2):
            case 0:
                assert table.name(table.address(name)) == name
            case 1:
                assert table.recover(HOME[name], [name]) is not None
            case 2:
                table = table.copy()
        assert len(table._slots) == len(table._names) <= guest_dns.MAX_FAKE_IPS
        assert table._names == {slot: name for name, slot in table._slots.items()}


def check(data):
    source = atheris.FuzzedDataProvider(data)
    check_answer(data)
    check_answer(query(source))
    check_table(source)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
