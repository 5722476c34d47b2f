"""Which URLs may be trusted with a token, or for a key."""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit


def is_safe_url(url: str) -> bool:
    """Whether it has TLS, or stays on this host."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.port != 0:
            return parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback
        return parts.scheme == "https" and bool(parts.hostname) and parts.port != 0
    return False
