"""Everything between a fresh host and one that runs machines. Each step is safe to repeat."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from anyio import from_thread, to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import STARTER_FILE, Config, load_config
from sandbox_core.engines.backends import Backends, Choice
from sandbox_core.engines.launcher import Launcher
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home, cache_directory, link_usual_places
from sandbox_core.images import full
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit
from sandbox_core.install import packages
from sandbox_core.install.checks import host_checks, kvm_obstacle
from sandbox_core.network.host_settings import record_environment


def expects_qemu(config: Config) -> bool:
    """Whether emulation is already certain, before any trial. Blocks."""
    return config.backend == "qemu" or (config.backend == "auto" and kvm_obstacle() is not None)


@asynccontextmanager
async def open_backends(home: Home, cache: Cache, config: Config) -> AsyncIterator[Backends]:
    async with aclosing(Launcher()) as launcher:
        yield Backends(home, cache, config, launcher)


async def set_up(home: Home, progress: Progress, *, with_full_image: bool = False) -> Choice:
    config = await to_thread.run_sync(_prepare_home, home)
    await _install_packages(await to_thread.run_sync(expects_qemu, config), progress)
    await to_thread.run_sync(_check_host)
    cache = Cache(cache_directory())
    kit = await ensure_kit(cache, config.debian_mirror, progress)
    if with_full_image:
        await full.ensure(cache, config.debian_mirror, progress)
    async with open_backends(home, cache, config) as backends:
        choice = await backends.choose(kit, progress, afresh=True)
        if choice.backend == "qemu":
            await _install_packages(True, progress)
            if failure := await backends.trial("qemu", kit, progress):
                raise FirecellError(
                    "not_ready", f"A trial machine failed: {failure}. Run `firecell doctor`."
                )
    return choice


def _prepare_home(home: Home) -> Config:
    home.create()
    link_usual_places(home)
    with suppress(FileExistsError), home.config.open("x", encoding="utf-8") as file:
        file.write(STARTER_FILE)
    record_environment(home)
    return load_config(home)


async def _install_packages(need_qemu: bool, progress: Progress) -> None:
    async def say(message: str) -> None:
        await progress(message)

    def install() -> None:
        missing = packages.missing_packages(need_qemu=need_qemu)
        packages.install(missing, lambda message: from_thread.run(say, message))

    await to_thread.run_sync(install)


def _check_host() -> None:
    if faults := [check for check in host_checks(need_qemu=False) if not check.ok]:
        lines = [f"{check.name}: {check.detail} {check.fix}" for check in faults]
        raise FirecellError("not_ready", "\n".join(["This host needs a change first.", *lines]))
