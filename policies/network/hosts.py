"""Host names and the patterns that match them.

A name is brought to one form where it enters, and that same value is matched and dialled. What
people type is read leniently, by `parse_pattern`. What a guest sends is read strictly, by
`parse_host`.
"""

import ipaddress
import re
from dataclasses import dataclass

import idna

WEB_PORTS = frozenset({80, 443})
MAIL_PORTS = frozenset({25, 465, 587, 2525})
MAX_NAME_CHARS = 253
MAX_PATTERN_CHARS = 1024

_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
# Resolvers take a name that ends like this for an address, in decimal, octal or hex.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORT = re.compile(r"[1-9][0-9]{0,4}")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_WEB_SCHEMES = ("http", "https", "ws", "wss")
_FORMS = "Write a name such as example.com, *.example.com or db.example.com:5432"


class BadHostError(ValueError):
    """Neither part quotes the input, which may hold a password or come from a guest."""

    def __init__(self, cause: str, remedy: str = _FORMS) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause
        self.remedy = remedy


def parse_host(raw: str | bytes) -> str:
    """A lower-case ASCII name with no trailing dot, or a dotted-decimal IPv4 address."""
    # Before lower(), which turns the Kelvin sign into a plain k.
    if not raw.isascii():
        raise BadHostError("is not ASCII")
    host = (raw.decode() if isinstance(raw, bytes) else raw).lower().removesuffix(".")
    if len(host) > MAX_NAME_CHARS:
        raise BadHostError(f"is over {MAX_NAME_CHARS} characters")
    labels = host.split(".")
    if not all(_LABEL.fullmatch(label) for label in labels):
        raise BadHostError("is not a host name")
    if is_address(host):
        try:
            ipaddress.IPv4Address(host)
        except ValueError:
            raise BadHostError(
                "is not a plain IPv4 address", "Write four decimal numbers with no leading zeros"
            ) from None
    return host


def is_address(host: str) -> bool:
    """For a host from `parse_host`."""
    return _NUMBER.fullmatch(host.rpartition(".")[2]) is not None


def parse_authority(raw: bytes) -> tuple[str, int | None]:
    """The host and any port of a `Host` header."""
    host, colon, port = raw.partition(b":")
    return parse_host(host), _port(port.decode("latin-1")) if colon else None


def _port(text: str) -> int:
    if not _PORT.fullmatch(text) or int(text) > 65535:
        raise BadHostError("has a bad port", "Write a number from 1 to 65535 after the colon")
    return int(text)


@dataclass(frozen=True)
class Pattern:
    """`host` is a name, an address, `*.` and a name, or `*`."""

    host: str
    port: int | None = None

    def __str__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"

    @classmethod
    def of(cls, host: str, port: int | None) -> "Pattern":
        """The entry that a person would write to allow this."""
        return cls(host, None if port in WEB_PORTS else port)

    @property
    def is_any_host(self) -> bool:
        return self.host == "*"

    @property
    def specificity(self) -> tuple[bool, int, bool]:
        """Orders patterns that match one host: a name, then the longer wildcard, then a port."""
        return not self.host.startswith("*"), len(self.host), self.port is not None

    def matches_host(self, host: str) -> bool:
        """A wildcard stands for one or more whole labels, and never for an address."""
        if self.host.startswith("*"):
            return host.endswith(self.host[1:]) and not is_address(host)
        return host == self.host

    def matches_port(self, port: int) -> bool:
        if self.port is not None:
            return port == self.port
        return port not in MAIL_PORTS if self.is_any_host else port in WEB_PORTS

    def matches(self, host: str, port: int) -> bool:
        return self.matches_host(host) and self.matches_port(port)

    def covers(self, other: "Pattern") -> bool:
        """Whether, as a ceiling, it lets `other` be chosen. Under `*` an address can be named."""
        if not (self.is_any_host or self.matches_host(other.host)):
            return False
        if other.port is not None:
            return self.matches_port(other.port)
        return self.port is None


def parse_pattern(text: str) -> Pattern:
    """Read an entry as people type or paste it."""
    if len(text) > MAX_PATTERN_CHARS:
        raise BadHostError("is too long")
    text = text.strip()
    scheme = _SCHEME.match(text)
    authority, _, path = text[scheme.end() if scheme else 0 :].partition("/")
    if "@" in authority:
        raise BadHostError("holds a user name or password", "Give only the host")
    # Dropping a path would allow more than was written.
    if path or "?" in authority or "#" in authority:
        raise BadHostError(
            "has a path, a query or a prefix length",
            "Give one host alone; the policy's [[egress.rules]] can limit its paths",
        )
    if re.search(r"[\s,;]", authority):
        raise BadHostError("holds a space or a comma", "Make each host an entry of its own")
    if authority.count(":") > 1 or "[" in authority:
        raise BadHostError("is not a name or an IPv4 address", "Machines have no IPv6. Use a name")
    host, colon, port = authority.partition(":")
    if scheme and scheme[1].lower() not in _WEB_SCHEMES and not colon:
        raise BadHostError("has no port for its protocol", "Write host:port")
    pattern = Pattern(_host_pattern(host), _port(port) if colon else None)
    # Without its scheme, https://* would open every port and not only the web's.
    if pattern.is_any_host and scheme and not colon:
        raise BadHostError("puts a protocol before *", "Write *:443 for one port, or * for all")
    if pattern.is_any_host and pattern.port in MAIL_PORTS:
        raise BadHostError("would open a mail port on every host", "Name the mail server")
    return pattern


def _host_pattern(text: str) -> str:
    if text == "*":
        return text
    wildcard = "*." if text.startswith("*.") else ""
    name = text.removeprefix(wildcard)
    if "*" in name:
        raise BadHostError("has a * that is not the whole first label")
    if name.startswith("."):
        raise BadHostError("starts with a dot", "For subdomains, write *.example.com")
    if not name.isascii():
        try:
            # Python's own codec follows the rules of 2003, and turns faß into fass.
            name = idna.encode(name, uts46=True).decode()
        except (idna.IDNAError, ValueError):
            raise BadHostError("is not a valid international name") from None
    name = parse_host(name)
    if wildcard and is_address(name):
        raise BadHostError("puts a wildcard before an address")
    return wildcard + name
