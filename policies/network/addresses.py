"""What kind of place an address leads to.

The ranges are spelt out because `is_global` differs between releases of Python, and calls
multicast, NAT64 and Azure's platform address global.
"""

from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Literal

AddressClass = Literal["public", "private", "loopback", "link-local", "metadata", "reserved"]

# Reserved, and so never routed on the internet, which is why some networks use them inside.
_BORROWED = (
    "192.0.2.0/24",  # Documentation
    "198.18.0.0/15",  # Benchmarking, and the fake IPs that guests are given
    "198.51.100.0/24",  # Documentation
    "203.0.113.0/24",  # Documentation
    "240.0.0.0/4",  # Unassigned, and broadcast
)
# The first match wins, so each range comes before any that holds it.
_TABLE: dict[AddressClass, tuple[str, ...]] = {
    "metadata": (
        "169.254.169.254/32",  # AWS, Azure, Google, Oracle and most others
        "169.254.170.2/32",  # AWS ECS
        "169.254.170.23/32",  # AWS EKS
        "169.254.0.23/32",  # Tencent
        "169.254.42.42/32",  # Scaleway
        "168.63.129.16/32",  # Azure's platform address
        "100.100.100.200/32",  # Alibaba
        "192.0.0.192/32",  # Oracle's older cloud
        "fd00:ec2::/32",  # AWS: instance metadata, EKS and its other local services
        "fd20:ce::254/128",  # Google
        "fd00:c1::a9fe:a9fe/128",  # Oracle
        "fd00:100::100:200/128",  # Alibaba
        "fd00:a9fe:a9fe::1/128",  # Akamai
        "fd00:42::42/128",  # Scaleway
        "fe80::a9fe:a9fe/128",  # OpenStack
    ),
    "loopback": ("127.0.0.0/8", "::1/128"),
    "link-local": ("169.254.0.0/16", "fe80::/10"),
    "private": (
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "100.64.0.0/10",  # Carrier-grade NAT, which overlay networks use too
        "fc00::/7",
    ),
    "reserved": (
        *_BORROWED,
        "0.0.0.0/8",  # Linux takes 0.0.0.0 for the host itself
        "192.0.0.0/24",  # Protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "224.0.0.0/4",  # Multicast
        "2001::/23",  # Protocol assignments, with Teredo and benchmarking
        "2001:db8::/32",  # Documentation
        "2002::/16",  # 6to4
        "3ffe::/16",  # The former 6bone, with Teredo's first prefix
        "3fff::/20",  # Documentation
    ),
    "public": ("0.0.0.0/0", "2000::/3"),
}
_RANGES = [(ip_network(text), kind) for kind, texts in _TABLE.items() for text in texts]


def address_class(address: IPv4Address | IPv6Address) -> AddressClass:
    """An IPv4 address inside an IPv6 one (mapped, NAT64, 6to4) is reserved, whichever it is."""
    return next((kind for network, kind in _RANGES if address in network), "reserved")


def is_internal(address: IPv4Address | IPv6Address) -> bool:
    """Whether it is of a kind that a company's own servers have."""
    is_borrowed = any(address in ip_network(text) for text in _BORROWED)
    return is_borrowed or address_class(address) == "private"
