from sandbox_core.config import Config
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings.settings import HostSettings


async def read_host_settings(home: Home, cache: Cache, config: Config) -> HostSettings:
    return HostSettings()
