"""How `firecell policy explain` shows things, with no password and no token."""

import re
from collections.abc import Iterable, Mapping

from policies.credentials.tables import Credential
from policies.network.presets import Source
from policies.network.tables import Rule
from sandbox_core.network.host_settings import UpstreamProxy

# Some registries take their token as a segment of the path.
_LIKE_A_TOKEN = re.compile(r"(?<=/)(?=[^/]*[0-9A-Z])[^/]{16,}")


def print_rows(rows: Mapping[str, Iterable[str | None]]) -> None:
    """A label, and its lines beside it. A label with none is left out."""
    width = max(map(len, rows)) + 2
    for label, lines in rows.items():
        for number, line in enumerate(filter(None, lines)):
            print(f"{'' if number else label:<{width}}{line}")


def show_rule(rule: Rule) -> str:
    if rule.passthrough:
        return f"{rule.host}: passed through unread"
    methods = "any method" if rule.methods is None else " ".join(rule.methods) or "no method"
    paths = "any path" if rule.paths is None else " ".join(rule.paths) or "no path"
    return f"{rule.host}: {methods} on {paths}" + (", with WebSocket" if rule.websocket else "")


def show_credential(name: str, credential: Credential) -> str:
    hosts = f" for {' '.join(credential.hosts)}" if credential.hosts else ""
    variables = " ".join(credential.variables)
    return f"{name}: {credential.provider}{hosts}, in {variables}, by {credential.delivery}"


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


def show_proxy(proxy: object) -> str | None:
    if not isinstance(proxy, UpstreamProxy):
        return None
    host = f"[{proxy.host}]" if ":" in proxy.host else proxy.host
    return f"{host}:{proxy.port}" + (" (firecell signs in)" if proxy.authorization else "")
