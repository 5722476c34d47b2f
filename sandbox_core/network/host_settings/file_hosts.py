from sandbox_core.network.host_settings.settings import HostSettings


async def with_file_hosts(settings: HostSettings) -> HostSettings:
    return settings
