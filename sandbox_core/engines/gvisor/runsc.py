"""Finding a `runsc` that has what the engine uses, and getting one where there is none."""

import hashlib
import os
import re
import stat
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import Config
from sandbox_core.engines.gvisor import runsc_module, runsc_release
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.images.cache import Cache, entry_name
from sandbox_core.system.files import sync_directory
from sandbox_core.system.programs import find_program, run_program

Origin = Literal["installed", "release", "module"]

_SIDECARS = "gvisor-bin"
_NEEDED_SIDECARS = ("gvisor_sentry", "gvisor-sentry-prewarmer")
# By the arguments that make runsc list them.
_NEEDED_FLAGS = {
    ("flags",): ("in-sandbox-cgroup", "tar-timestamp-resolution", "allow-connected-on-save"),
    ("help", "checkpoint"): ("fs-checkpoint-paths",),
}
_RELEASE_VERSION = re.compile(r"release-\d{8}\.\d+")
_ANSWER_TIMEOUT_S = 30
_ELF_HEADERS_BYTES = 4096
_PT_INTERP = 3
_INSTALL_IT = (
    "install a recent gVisor (https://gvisor.dev/docs/user_guide/install/) on PATH, or name its "
    "directory as `gvisor_directory` in config.toml"
)


@dataclass(frozen=True)
class Runsc:
    program: Path
    sidecars: Path
    version: str
    """Differs between any two builds that could not restore each other's memory."""
    origin: Origin


class _Source(NamedTuple):
    origin: Origin
    label: str
    entry: str
    fill: Callable[[Path, Progress], Awaitable[None]]


def _sources() -> tuple[_Source, ...]:
    # The release's entry is named after the pin too, so that a firecell which needs a newer
    # gVisor fetches the latest release again.
    pin = runsc_module.PINNED.version, runsc_module.PINNED.sum
    release, module = entry_name("gvisor-release", *pin), entry_name("gvisor-module", *pin)
    return (
        _Source("release", "gVisor's release", release, runsc_release.fetch),
        _Source("module", "gVisor's Go module", module, runsc_module.build),
    )


async def find(cache: Cache, config: Config) -> Runsc:
    """The first usable one that is on this host. Raises `not_ready` with the way to get one."""
    if config.gvisor_directory is not None:
        try:
            return await _examine(config.gvisor_directory / "runsc", "installed")
        except FirecellError as error:
            raise not_ready(
                f"{error.message} Put a recent gVisor in {config.gvisor_directory}, or remove "
                "`gvisor_directory` from config.toml and run `firecell setup`."
            ) from error
    reasons: list[str] = []
    if found := await _first_usable(cache, reasons):
        return found
    raise not_ready(
        f"{' '.join(reasons) or 'gVisor is not installed.'} To get this fast engine, run `firecell "
        "setup`, which downloads gVisor or, where Go and a C compiler are installed, builds it. "
        f"Or {_INSTALL_IT}."
    )


async def obtain(cache: Cache, config: Config, progress: Progress) -> Runsc:
    """As `find`, or else upstream's release, or else a build of the pinned Go module."""
    if config.gvisor_directory is not None:
        return await find(cache, config)
    reasons: list[str] = []
    if found := await _first_usable(cache, reasons):
        return found
    for source in _sources():
        try:
            entry = await cache.ensure(source.entry, partial(_fill, source, progress), progress)
            return await _examine(entry / "runsc", source.origin)
        except FirecellError as error:
            reasons.append(f"Could not use {source.label}. {error.message}")
            await progress(reasons[-1].splitlines()[0])
    raise not_ready(
        "Could not get gVisor.\n"
        + "".join(f"- {reason}\n" for reason in reasons)
        + "Check the network (HTTPS_PROXY and SSL_CERT_FILE are honoured), or install Go 1.21 or "
        f"later and a C compiler, then run `firecell setup` again. Or {_INSTALL_IT}."
    )


async def _first_usable(cache: Cache, reasons: list[str]) -> Runsc | None:
    """Adds to `reasons` why each one before it was passed over."""
    for program, origin in await to_thread.run_sync(_candidates, cache):
        try:
            return await _examine(program, origin)
        except FirecellError as error:
            remedy = "" if origin == "installed" else f" Delete {program.parent}."
            reasons.append(error.message + remedy)
    return None


def _candidates(cache: Cache) -> list[tuple[Path, Origin]]:
    found: list[tuple[Path, Origin]] = []
    if installed := find_program("runsc"):
        found.append((installed, "installed"))
    for source in _sources():
        if entry := cache.find(source.entry):
            found.append((entry / "runsc", source.origin))
    return found


async def _fill(source: _Source, progress: Progress, directory: Path) -> None:
    (directory / _SIDECARS).mkdir()
    await source.fill(directory, progress)
    await to_thread.run_sync(_seal, directory)
    # Before it is published, so that the next set-up tries again for one that is too old.
    await _examine(directory / "runsc", source.origin, name="Its runsc")


def _seal(directory: Path) -> None:
    """The cache sees to modes and syncing only at an entry's top."""
    for path in directory.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o555)
    sync_directory(directory / _SIDECARS)


async def _examine(path: Path, origin: Origin, name: str | None = None) -> Runsc:
    """Raises `not_ready` with one sentence on why the engine cannot use it."""
    try:
        program = await to_thread.run_sync(partial(path.resolve, strict=True))
        version = await _ask_version(program)
        if missing := await _missing_flags(program):
            raise not_ready(f"it is too old ({version}), and lacks {', '.join(missing)}")
        sidecars = await to_thread.run_sync(_check_files, program)
        # Only a release's label, or the pin's, names one build. Any other may be shared by many.
        if origin != "module" and not _RELEASE_VERSION.fullmatch(version):
            digest = await to_thread.run_sync(_digest, program, sidecars / _NEEDED_SIDECARS[0])
            version = f"{version.replace('VERSION_MISSING', 'unversioned')}+{digest}"
    except FirecellError as error:
        raise not_ready(f"{name or path} cannot be used: {error.message}.") from error
    except OSError as error:
        raise not_ready(f"{name or path} cannot be used: {error.strerror}.") from error
    return Runsc(program, sidecars, version, origin)


async def _ask_version(program: Path) -> str:
    output = await run_program([program, "--version"], timeout_s=_ANSWER_TIMEOUT_S)
    found = re.search(r"^runsc version (\S+)", output, re.MULTILINE)
    if found is None:
        raise not_ready("it is not gVisor's runsc")
    return found[1]


async def _missing_flags(program: Path) -> list[str]:
    missing: list[str] = []

    async def strike_off(line: str) -> None:
        if (flag := f"-{line.split()[0]}") in missing:
            missing.remove(flag)

    for arguments, flags in _NEEDED_FLAGS.items():
        missing += [f"--{flag}" for flag in flags]
        await run_program([program, *arguments], timeout_s=_ANSWER_TIMEOUT_S, on_line=strike_off)
    return missing


def _check_files(program: Path) -> Path:
    """Return the directory of its sidecars, if it and they can work inside a jail."""
    sidecars = Path(os.path.realpath(program.with_name(_SIDECARS)))
    needed = [sidecars / name for name in _NEEDED_SIDECARS]
    for path in needed:
        # A link would lead nowhere in the jail.
        if path.is_symlink() or not path.is_file():
            raise not_ready(f"it has no regular file {_SIDECARS}/{path.name} beside it")
    if any(_needs_loader(path) for path in (program, *needed)):
        raise not_ready("it is linked dynamically (build it with CGO_ENABLED=0)")
    # As root, each jail has a uid of its own.
    access = stat.S_IROTH | stat.S_IXOTH
    for path in (program, sidecars, *needed):
        if os.geteuid() == 0 and path.stat().st_mode & access != access:
            raise not_ready(f"not every user may read and execute {path} (`chmod -R a+rx` it)")
    return sidecars


def _needs_loader(program: Path) -> bool:
    """Whether it is a 64-bit ELF file that names an interpreter. See elf(5)."""
    with program.open("rb") as file:
        head = file.read(_ELF_HEADERS_BYTES).ljust(_ELF_HEADERS_BYTES, b"\0")
    magic, start, size, count = struct.unpack_from("<5s27xQ14xHH", head)
    kinds = (int.from_bytes(head[start + size * index :][:4], "little") for index in range(count))
    return magic == b"\x7fELF\x02" and _PT_INTERP in kinds


def _digest(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
