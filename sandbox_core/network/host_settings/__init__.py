"""This host's own package-manager, proxy and CA settings, and the presets that follow from them.

No registry is named here: the host's tools and the base image say which they use. Passwords and
tokens end up in `authorization` fields, and in nothing that is printed or given to a guest.
"""

from sandbox_core.network.host_settings.cache import SettingsCache
from sandbox_core.network.host_settings.file_hosts import with_file_hosts
from sandbox_core.network.host_settings.reading import read_host_settings, record_environment
from sandbox_core.network.host_settings.settings import HostSettings, UpstreamProxy

__all__ = [
    "HostSettings",
    "SettingsCache",
    "UpstreamProxy",
    "read_host_settings",
    "record_environment",
    "with_file_hosts",
]
