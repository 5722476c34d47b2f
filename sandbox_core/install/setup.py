"""Everything between a fresh host and one that runs machines. Each step is safe to repeat."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from anyio import from_thread, to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.config import STARTER_FILE, Config, load_config
from sandbox_core.engines.choosing import Choice, certain_requirements, choose, lacks_kvm, trial
from sandbox_core.engines.engines import open_engines
from sandbox_core.engines.gvisor import runsc
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import Home, cache_directory, link_usual_places
from sandbox_core.images import base, extra
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit
from sandbox_core.install.checks import host_checks
from sandbox_core.network.host_settings import record_environment
from sandbox_core.system.packages import Requirement, install, missing_packages


async def set_up(home: Home, progress: Progress, *, image: str = base.NAME) -> Choice:
    config = await to_thread.run_sync(_prepare_home, home)
    await _install_packages(home, await to_thread.run_sync(certain_requirements, config), progress)
    await to_thread.run_sync(_check_host)
    cache = Cache(cache_directory())
    get_gvisor = _GvisorFetch(cache, config, progress)

    async def fetch() -> None:
        if config.backend != "qemu" and await to_thread.run_sync(lacks_kvm, config):
            await get_gvisor()

    async def build() -> None:
        await ensure_kit(cache, config.debian_mirror, progress)
        if image in extra.RECIPES:
            await extra.ensure(image, cache, config.debian_mirror, progress)

    await all_of(fetch, build)
    kit = await ensure_kit(cache, config.debian_mirror, progress)
    async with open_engines(home, cache, config) as engines:
        choice = await choose(engines, kit, progress, afresh=True, get_gvisor=get_gvisor)
        await _install_packages(home, choice.requirements, progress)
        if not choice.has_passed_trial and (
            failure := await trial(await engines.get(choice.engine), kit, progress)
        ):
            raise not_ready(f"A trial machine failed: {failure}. Run `firecell doctor`.")
    return choice


@dataclass
class _GvisorFetch:
    """Tries once, however often it is called. Returns why that failed."""

    cache: Cache
    config: Config
    progress: Progress
    has_tried: bool = False
    failure: str | None = None

    async def __call__(self) -> str | None:
        if not self.has_tried:
            self.has_tried = True
            try:
                await runsc.obtain(self.cache, self.config, self.progress)
            except FirecellError as error:
                self.failure = error.message
        return self.failure


def _prepare_home(home: Home) -> Config:
    home.create()
    link_usual_places(home)
    with suppress(FileExistsError), home.config.open("x", encoding="utf-8") as file:
        file.write(STARTER_FILE)
    record_environment(home)
    return load_config(home)


async def _install_packages(home: Home, also: Sequence[Requirement], progress: Progress) -> None:
    async def say(message: str) -> None:
        await progress(message)

    missing = await to_thread.run_sync(missing_packages, also)
    await to_thread.run_sync(
        install, missing, lambda text: from_thread.run(say, text), home.setup_log
    )


def _check_host() -> None:
    if faults := [check for check in host_checks() if not check.ok]:
        lines = [f"{check.name}: {check.detail} {check.fix}" for check in faults]
        raise not_ready("\n".join(["This host needs a change first.", *lines]))
