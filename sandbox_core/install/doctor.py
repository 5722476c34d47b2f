"""Whether machines can run on this host, and if not, why. Installs and builds nothing."""

from dataclasses import dataclass, field

from anyio import to_thread

from policies.names import LOCAL_TENANT
from policies.toml_file import BadFileError
from sandbox_core.api.daemon import GetStatus
from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import Config, load_config
from sandbox_core.engines import cgroups
from sandbox_core.engines.catalog import EngineName
from sandbox_core.engines.choosing import certain_requirements, choose, trial
from sandbox_core.engines.engines import open_engines
from sandbox_core.engines.vmm.engine import fuse_obstacle
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home, cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import ensure_kit, is_built
from sandbox_core.install.checks import Check, host_checks
from sandbox_core.install.separation import check_tenant_separation
from sandbox_core.network.host_settings import read_host_settings
from sandbox_core.rpc import control
from sandbox_core.rpc.client import exchange
from sandbox_core.tenants.policy_file import PolicyFile

_RUN_SETUP = "Run `firecell setup`."
_WITHOUT_HARDWARE = {
    "gvisor": "gVisor, which is made for untrusted code but is not a hardware boundary",
    "emulated": "emulated, which is slower and is not a hardware boundary",
}


@dataclass
class Diagnosis:
    """A check that is ok and still has a `fix` is advice."""

    checks: list[Check] = field(default_factory=list)
    backend: EngineName | None = None

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


async def diagnose(home: Home, progress: Progress) -> Diagnosis:
    diagnosis = Diagnosis()
    cache = Cache(cache_directory())
    try:
        config = await to_thread.run_sync(_inspect, home, cache, diagnosis.checks)
        if diagnosis.ok:
            diagnosis.checks += await _check_host_settings(home, cache, config)
            await _try_machine(home, cache, config, diagnosis, progress)
            diagnosis.checks += await _check_daemon(home, diagnosis.backend)
    except FirecellError as error:
        diagnosis.checks.append(Check("set-up", False, "is not complete", error.message))
    return diagnosis


def _inspect(home: Home, cache: Cache, checks: list[Check]) -> Config:
    home.create()
    config = load_config(home)
    checks += host_checks(certain_requirements(config))
    checks.append(check_limits(cgroups.find(home.path, config.disk_mib_per_s)))
    checks.append(_check_policy(PolicyFile(home, LOCAL_TENANT)))
    if is_built(cache, config.debian_mirror):
        checks.append(Check("image", True, f"built, in {cache.path}"))
    else:
        checks.append(Check("image", False, f"not built in {cache.path}", _RUN_SETUP))
    return config


def _check_policy(file: PolicyFile) -> Check:
    try:
        file.check()
    except BadFileError as error:
        return Check("policy", False, "cannot be used", str(error))
    return Check("policy", True, str(file.path) if file.path.exists() else "standard")


def check_limits(found: cgroups.Cgroups) -> Check:
    """Only advice, since a guest is still held to its size."""
    versions = " and ".join(sorted({f"v{place.version}" for place in found.places}))
    detail = f"{', '.join(found.controllers)} of each machine, by cgroup {versions}"
    missing = [name for name in cgroups.CONTROLLERS if name not in found.controllers]
    if not found.disk and "io" in missing:  # No cgroup would help.
        missing.remove("io")
    if not missing:
        return Check("limits", True, detail)
    return Check(
        "limits",
        True,
        detail if found.places else "none: neither cgroup v2 nor v1 can be had",
        f"A daemon started from here cannot limit a machine's {', '.join(missing)}. Start it in a "
        "cgroup of its own with no limit, whose parent it may write: with the unit in deploy/, or "
        "`systemd-run --user --scope -p Delegate=yes firecell daemon start`.",
    )


async def _check_fuse() -> Check:
    """Only advice, since saves can be copies."""
    if (obstacle := await fuse_obstacle()) is None:
        return Check("fuse", True, "saves on Firecracker and QEMU store only what has changed")
    fix = (
        "Each save on Firecracker or QEMU is a whole copy. Run `sudo modprobe fuse`, `sudo chmod "
        "0666 /dev/fuse` and `firecell daemon stop`. A container needs `--device /dev/fuse`."
    )
    return Check("fuse", True, obstacle, fix)


async def _check_host_settings(home: Home, cache: Cache, config: Config) -> list[Check]:
    """Only advice, since machines run without a network."""
    problems = (await read_host_settings(home, cache, config)).problems
    return [Check(name, True, "may not work", problem) for name, problem in problems.items()] or [
        Check("presets", True, "follow this host's settings; see `firecell policy explain`")
    ]


async def _check_daemon(home: Home, backend: EngineName | None) -> list[Check]:
    """It keeps the groups, the settings and the engine that it started with."""
    if backend is None or (stream := await control.connect(home)) is None:
        return []
    async with stream:
        try:
            in_use = (await exchange(stream, home, LOCAL_TENANT, GetStatus())).backend
        except FirecellError as error:
            return [Check("daemon", True, "does not say which engine it uses", error.message)]
    if in_use in (None, backend):
        return []
    fix = f"Run `firecell daemon stop`, then `firecell daemon start` here, to use {backend}."
    return [Check("daemon", True, f"still starts machines on {in_use}", fix)]


async def _try_machine(
    home: Home, cache: Cache, config: Config, diagnosis: Diagnosis, progress: Progress
) -> None:
    kit = await ensure_kit(cache, config.debian_mirror, progress)
    async with open_engines(home, cache, config) as engines:
        choice = await choose(engines, kit, progress, afresh=True, fetch=False)
        engine = await engines.get(choice.engine)
        program = f"{engine.name} {engine.version}"
        if choice.boundary in _WITHOUT_HARDWARE:
            detail = _WITHOUT_HARDWARE[choice.boundary]
            diagnosis.checks.append(Check("boundary", True, detail, choice.reason))
        else:
            diagnosis.checks.append(Check("boundary", True, choice.boundary))
            diagnosis.checks += await to_thread.run_sync(check_tenant_separation)
        diagnosis.checks.append(await _check_fuse())
        if engine.provenance:
            diagnosis.checks.append(Check("engine", True, engine.provenance))
        if not choice.has_passed_trial and (failure := await trial(engine, kit, progress)):
            diagnosis.checks.append(Check("trial", False, f"{program}: {failure}", _RUN_SETUP))
        else:
            diagnosis.checks.append(Check("trial", True, f"{program} booted and restored a guest"))
            diagnosis.backend = engine.name
