"""What an index may add to its preset by linking or redirecting to it."""

from dataclasses import replace
from urllib.parse import unquote

from policies.network.addresses import address_class, is_internal
from policies.network.presets import HOST_LOOPBACK, Source
from sandbox_core.network.host_settings.pip import index_prefix
from sandbox_core.network.host_settings.urls import Url, address_of, is_loopback

_METADATA_NAMES = ("instance-data", "metadata", "metadata.goog", "metadata.google.internal")


def source_for_link(index: Url, link: Url) -> Source | None:
    """None if the link may be neither added nor followed."""
    if link.origin != index.origin:
        # A guest must not be able to have the token sent where the index does not send it.
        tokens = tuple(token for token in index.path_tokens if token in link.path)
        source = replace(link.source("/"), authorization=None, is_linked=True, path_tokens=tokens)
        return None if _is_off_limits(link.host) else source
    segments = unquote(link.path).split("/")
    # With these, a path is not under the prefix that it seems to be.
    if ".." in segments or "." in segments:
        return None
    if link.path.startswith(index_prefix(index)):
        return index.source(index_prefix(index))
    # Down to the first directory in which it leaves the index's path, and no wider.
    shared = index_prefix(index)
    while not link.path.startswith(shared):
        shared = shared[:-1].rpartition("/")[0] + "/"
    turn, slash, _ = link.path.removeprefix(shared).partition("/")
    return index.source(f"{shared}{turn}{slash}") if turn else None


def _is_off_limits(host: str) -> bool:
    if address := address_of(host):
        # Machines have no IPv6.
        return address.version == 6 or not (
            is_internal(address) or address_class(address) == "public"
        )
    return is_loopback(host) or host in (HOST_LOOPBACK, *_METADATA_NAMES)
