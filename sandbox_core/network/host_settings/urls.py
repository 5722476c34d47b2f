"""The URLs of mirrors and proxies, as the host's settings write them."""

import base64
import ipaddress
import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote_to_bytes, urlsplit

from policies.network.hosts import parse_pattern
from policies.network.path_tokens import hide, tokens_in
from policies.network.presets import HOST_LOOPBACK, Source

MAX_URL_CHARS = 8192

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f]")
# Less than a path may hold: `;`, `#` and quotes mean something in a guest's settings files.
_PLAIN_IN_PATH = "/%+@:,=!&()*$"


class SettingError(Exception):
    """The message never quotes the setting, which may hold a password."""


def basic(user: bytes, password: bytes) -> str:
    return "Basic " + base64.b64encode(user + b":" + password).decode()


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    if address := address_of(host):
        return address.is_loopback
    return host == "localhost" or host.endswith(".localhost")


@dataclass(frozen=True)
class Url:
    # In the form of `parse_host`, or an IPv6 address with no brackets.
    host: str
    port: int
    tls: bool
    # Percent-encoded, so that it is one word in any file.
    path: str = field(default="/", repr=False)
    authorization: str | None = field(default=None, repr=False)
    path_tokens: tuple[str, ...] = field(default=(), repr=False)

    @property
    def origin(self) -> tuple[str, int, bool]:
        return self.host, self.port, self.tls

    @property
    def directory(self) -> str:
        return self.path.rstrip("/") + "/"

    @property
    def parent(self) -> str:
        """An index's files are usually beside it. The rest of its server must not get its token."""
        return self.path.rstrip("/").rpartition("/")[0] + "/"

    @property
    def authority(self) -> str:
        return self._authority(f"[{self.host}]" if ":" in self.host else self.host)

    @property
    def on_host(self) -> str:
        return f"{self._scheme}://{self.authority}{self.path}"

    @property
    def guest_host(self) -> str:
        return HOST_LOOPBACK if is_loopback(self.host) else self.host

    @property
    def guest_authority(self) -> str:
        return self._authority(self.guest_host)

    @property
    def in_guest(self) -> str:
        return f"{self._scheme}://{self.guest_authority}{hide(self.path, self.path_tokens)}"

    def source(self, path_prefix: str) -> Source:
        return Source(
            self.guest_host,
            self.port,
            self.tls,
            hide(path_prefix, self.path_tokens),
            is_mirror=True,
            real_host=self.host if is_loopback(self.host) else None,
            authorization=self.authorization,
            path_tokens=self.path_tokens,
        )

    @property
    def _scheme(self) -> str:
        return "https" if self.tls else "http"

    def _authority(self, host: str) -> str:
        return host if self.port == _DEFAULT_PORTS[self._scheme] else f"{host}:{self.port}"


def parse_url(text: str) -> Url:
    """An http or https URL, less any query. A user and password become `authorization`."""
    text = text.strip()
    # urlsplit would drop a line break, and join what is on either side of it.
    if len(text) > MAX_URL_CHARS or _SPACE_OR_CONTROL.search(text):
        raise SettingError("is too long, or holds a space or a control character")
    try:
        parts = urlsplit(text)
        if parts.scheme not in _DEFAULT_PORTS:
            raise SettingError("is not an http:// or https:// URL")
        port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
        host = parts.hostname or ""
        if "*" in host or port == 0:
            raise ValueError
        host = str(ipaddress.IPv6Address(host)) if ":" in host else parse_pattern(host).host
        path = quote(parts.path or "/", safe=_PLAIN_IN_PATH)
        user, password = (unquote_to_bytes(half or "") for half in (parts.username, parts.password))
    except ValueError:
        raise SettingError("has a bad host or port") from None
    authorization = basic(user, password) if user or password else None
    return Url(host, port, parts.scheme == "https", path, authorization)


def parse_mirror(text: str) -> Url:
    """A URL that a guest can be told of and can reach."""
    url = parse_url(text)
    if "?" in text or "#" in text:
        raise SettingError("has a query, or a password that is not percent-encoded")
    # With a bare slash in a password, the user would pass for a host and the rest for a path.
    if re.search(r"[^/]@[^/]*[.:]", url.path):
        raise SettingError("seems to hold a password that is not percent-encoded")
    if ":" in url.host and not is_loopback(url.host):
        raise SettingError("is at an IPv6 address, and machines have no IPv6")
    return replace(url, path_tokens=tokens_in(url.path))
