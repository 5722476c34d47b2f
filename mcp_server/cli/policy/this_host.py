"""This host's settings, in a form that is safe to print: no password and no token."""

import re

from policies.network.presets import Source
from sandbox_core.concurrency import clock
from sandbox_core.config import load_config
from sandbox_core.home import Home, cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings import HostSettings, UpstreamProxy, read_host_settings

# Some registries take their token as a segment of the path.
_LIKE_A_TOKEN = re.compile(r"(?<=/)(?=[^/]*[0-9A-Z])[^/]{16,}")


def read_settings(home: Home) -> HostSettings:
    return clock.run(read_host_settings, home, Cache(cache_directory()), load_config(home))


def show_source(source: Source) -> str:
    scheme, usual_port = ("https", 443) if source.tls else ("http", 80)
    port = "" if source.port == usual_port else f":{source.port}"
    url = f"{scheme}://{source.host}{port}{_LIKE_A_TOKEN.sub('...', source.path_prefix)}"
    remarks = [
        source.real_host and f"{source.real_host} on this host",
        source.serves_git and "also git fetch",
        source.authorization and "the proxy signs in",
    ]
    return f"{url} ({'; '.join(said)})" if (said := [each for each in remarks if each]) else url


def show_proxy(proxy: UpstreamProxy) -> str:
    host = f"[{proxy.host}]" if ":" in proxy.host else proxy.host
    return f"{host}:{proxy.port}" + (" (firecell signs in)" if proxy.authorization else "")
