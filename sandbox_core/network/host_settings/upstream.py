"""Which proxy, if any, the host goes through to reach a server."""

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import httpx2

from sandbox_core.config import Config
from sandbox_core.network.host_settings import urls

_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


@dataclass(frozen=True)
class UpstreamProxy:
    host: str
    port: int
    # The value of a `Proxy-Authorization` header.
    authorization: str | None = field(default=None, repr=False)

    def for_httpx(self) -> httpx2.Proxy:
        headers = {"Proxy-Authorization": self.authorization} if self.authorization else {}
        return httpx2.Proxy(urls.Url(self.host, self.port, tls=False).on_host, headers=headers)


@dataclass(frozen=True)
class Proxies:
    """In place of a proxy, a text says why the host's cannot be used."""

    for_plain_http: UpstreamProxy | str | None = None
    for_the_rest: UpstreamProxy | str | None = None
    exemptions: tuple[str, ...] = ()

    @classmethod
    def unknown(cls, problem: str) -> "Proxies":
        return cls(problem, problem)

    @property
    def problems(self) -> list[str]:
        return [each for each in (self.for_the_rest, self.for_plain_http) if isinstance(each, str)]

    def choose(self, host: str, port: int, *, plain_http: bool) -> UpstreamProxy | None:
        # A proxy's loopback is not ours.
        if urls.is_loopback(host) or any(_exempts(each, host, port) for each in self.exemptions):
            return None
        proxy = self.for_plain_http if plain_http else self.for_the_rest
        # Going direct would slip past whatever the host's proxy is there to enforce.
        if isinstance(proxy, str):
            raise OSError(proxy)
        return proxy


def read_proxies(config: Config, environment: Mapping[str, str]) -> Proxies:
    def first(*names: str) -> tuple[str, str]:
        # Lower case wins, as in curl and Python.
        spellings = (spelling for name in names for spelling in (name, name.upper()))
        values = ((name, environment.get(name, "").strip()) for name in spellings)
        return next(((name, value) for name, value in values if value), ("", ""))

    no_proxy = first("no_proxy")[1] if config.no_proxy is None else config.no_proxy
    exemptions = tuple(no_proxy.lower().replace(",", " ").split())
    if config.upstream_proxy is not None:
        proxy = _parse("upstream_proxy", config.upstream_proxy)
        return Proxies(proxy, proxy, exemptions)
    return Proxies(
        _parse(*first("http_proxy")), _parse(*first("https_proxy", "all_proxy")), exemptions
    )


def _parse(name: str, value: str) -> UpstreamProxy | str | None:
    if not value:
        return None
    with suppress(urls.SettingError):
        url = urls.parse_url(value if "://" in value else f"http://{value}")
        # An @ after the host is a password with a bare slash, whose user would pass for the host.
        if not url.tls and not re.search(r"[/?#].*@", value.split("://", 1)[-1]):
            return UpstreamProxy(url.host, url.port, url.authorization)
    return (
        f"The host's {name} is not of the form http://[user:password@]host:port, the only kind "
        'of proxy that firecell can use. Set `upstream_proxy` in config.toml to one, or to "" '
        "to connect directly."
    )


def _exempts(entry: str, host: str, port: int) -> bool:
    if with_port := _WITH_PORT.fullmatch(entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    if entry == "*":
        return True
    if address := urls.address_of(host):
        try:
            return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
        except ValueError:
            return False
    suffix = entry.removeprefix("*").strip(".")
    return host == suffix or host.endswith(f".{suffix}")
