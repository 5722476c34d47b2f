"""The inside of an engine's network namespace. This runs in children of the launcher.

The namespace has one interface, a tap or one end of a veth, and nothing is routed out of it. Every
address counts as its own, and every TCP connection to one is handed to a single listener, which the
daemon holds. With no daemon there is no listener, and the kernel refuses each connection.
"""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from pyroute2 import IPRoute
from pyroute2.netlink.nfnetlink.nftsocket import Cmp, Regs
from pyroute2.nftables.expressions import genex, ipv4addr
from pyroute2.nftables.main import NFTables

from sandbox_core.engines.launch_plan import GUEST_MAC, TAP, TAP_MAC
from sandbox_core.guest.agent import libc
from sandbox_core.guest.agent.protocol import (
    GATEWAY_PORT,
    GUEST_ADDRESS,
    HOST_ADDRESS,
    PREFIX_LENGTH,
)

_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR
_GUESTS_END = "eth0"
_DNS_PORT = 53
_BACKLOG = 512
_PROTOCOL_OFFSET = 9  # In the IPv4 header.
_NETWORK_HEADER = 1


def make_tap() -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _TAP_FLAGS))
    fcntl.ioctl(tap, _TUNSETPERSIST, 1)
    with IPRoute(groups=0) as netlink:
        _raise_link(netlink)
    return tap


def make_veth(inner: int) -> int:
    """Put the guest's end in the namespace `inner`, and return the one that we are in."""
    outer = os.open("/proc/self/ns/net", os.O_RDONLY)
    peer = {"ifname": _GUESTS_END, "address": GUEST_MAC, "net_ns_fd": inner}
    with IPRoute(groups=0) as netlink:
        netlink.link("add", ifname=TAP, kind="veth", peer=peer)
        _raise_link(netlink)
    libc.setns(inner, libc.CLONE_NEWNET)
    _turn_on(f"ipv6/conf/{_GUESTS_END}/disable_ipv6")
    index = socket.if_nametoindex(_GUESTS_END)
    with IPRoute(groups=0) as netlink:  # gVisor copies all this, and then takes the link over.
        netlink.link("set", index=socket.if_nametoindex("lo"), state="up")
        netlink.link("set", index=index, state="up")
        netlink.addr("add", index=index, address=GUEST_ADDRESS, prefixlen=PREFIX_LENGTH)
        netlink.route("add", dst="0.0.0.0/0", gateway=HOST_ADDRESS)
    libc.setns(outer, libc.CLONE_NEWNET)
    return outer


def _raise_link(netlink: IPRoute) -> None:
    _turn_on(f"ipv6/conf/{TAP}/disable_ipv6")  # Its announcements would wake an idle guest.
    _turn_on("ipv4/icmp_echo_ignore_all")  # Or every address in the world would answer a ping.
    index = socket.if_nametoindex(TAP)
    netlink.link("set", index=index, address=TAP_MAC, state="up")
    netlink.addr("add", index=index, address=HOST_ADDRESS, prefixlen=PREFIX_LENGTH)
    # In the main table, where the link's own narrower route still leads to the guest.
    netlink.route("add", dst="0.0.0.0/0", type="local", scope="host", oif=index, table=254)


def _turn_on(setting: str) -> None:
    with suppress(OSError):
        Path("/proc/sys/net", setting).write_text("1", encoding="ascii")


def catch_connections(rules: NFTables) -> None:
    """As `ip daddr != HOST_ADDRESS ip protocol tcp tproxy to :GATEWAY_PORT`."""

    def data(value: bytes) -> dict[str, object]:
        return {"attrs": [("NFTA_DATA_VALUE", value)]}

    register = Regs.NFT_REG_1
    protocol = {"dreg": register, "base": _NETWORK_HEADER, "offset": _PROTOCOL_OFFSET, "len": 1}
    tcp = data(bytes([socket.IPPROTO_TCP]))
    steps = [
        *ipv4addr(dst=HOST_ADDRESS, op=Cmp.NFT_CMP_NEQ),
        genex("payload", protocol),
        genex("cmp", {"sreg": register, "op": Cmp.NFT_CMP_EQ, "data": tcp}),
        genex("immediate", {"dreg": register, "data": data(GATEWAY_PORT.to_bytes(2, "big"))}),
        # pyroute2 takes the family for a register, which is written the same way.
        genex("tproxy", {"family": int(socket.AF_INET), "reg_port": register}),
    ]
    rules.table("add", name="firecell")
    rules.chain("add", table="firecell", name="catch", hook="prerouting")
    rules.rule("add", table="firecell", chain="catch", expressions=[steps])


def send_listeners(connection: socket.socket) -> None:
    with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as dns:
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        tcp.bind((HOST_ADDRESS, GATEWAY_PORT))
        tcp.listen(_BACKLOG)
        dns.bind((HOST_ADDRESS, _DNS_PORT))
        socket.send_fds(connection, [b"."], [tcp.fileno(), dns.fileno()])
