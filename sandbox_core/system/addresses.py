"""Addresses to listen on."""

import socket
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple

_BACKLOG = 2048


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Raises ValueError. Names are refused: what one stands for could change."""
        host, _, port = text.rpartition(":")
        try:
            address = ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
            is_bare_ipv6 = isinstance(address, IPv6Address) and not host.startswith("[")
            if port.isascii() and port.isdigit() and int(port) < 2**16 and not is_bare_ipv6:
                return cls(str(address), int(port))
        except ValueError:
            pass
        raise ValueError("must be an IP address and a port, as in 127.0.0.1:8080 or [::]:443")

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.host).is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        """Raises OSError. `[::]` takes IPv4 too."""
        listener = socket.create_server(
            self,
            family=socket.AF_INET6 if ":" in self.host else socket.AF_INET,
            backlog=_BACKLOG,
            dualstack_ipv6=self.host == "::",
        )
        listener.setblocking(False)
        return listener
