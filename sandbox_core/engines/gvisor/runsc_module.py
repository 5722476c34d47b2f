"""Building gVisor from the one version of its Go module that firecell pins."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import not_ready
from sandbox_core.system.programs import (
    capture_program,
    find_program,
    network_settings,
    run_program,
)


@dataclass(frozen=True)
class Module:
    path: str
    version: str
    sum: str
    """As go.sum would have it. It is checked even on a host that turns Go's own check off."""


PINNED = Module(
    path="gvisor.dev/gvisor",
    version="v0.0.0-20261203234649-79e94b173005",
    sum="h1:UB7BjhvxLhMJ5tJnSIZvt4OlcQriSEV1LICkQB7H2yE=",
)

_C_SIDECARS = {
    "gvisor-sentry-prewarmer": "runsc/prewarmer/prewarmer.c",
    "runsc-fd-parking": "runsc/fdparking/fdparking.c",
    "gvisor-proc-umounter": "runsc/procumounter/procumounter.c",
}
# They use no libc. Upstream's flags are in BUILD files, which the module leaves out.
_C_FLAGS = (
    *("-Os", "-static", "-nostdlib", "-ffreestanding", "-fno-pie", "-fno-stack-protector"),
    *("-fno-asynchronous-unwind-tables", "-Wl,--build-id=none,--gc-sections,-s,-n"),
)
# Where Go's own instructions put it. Neither sudo nor a desktop client has that on its PATH.
_USUAL_GO = "/usr/local/go/bin/go"
# Besides the variables that start with GO, these lead Go to its settings, logins and caches.
_GO_INHERITS = ("HOME", "NETRC", "PATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")
_GO_TIMEOUT_S = 1800
_STEP_TIMEOUT_S = 120
_MAX_DESCRIPTION_BYTES = 64 * 1024


async def build(directory: Path, progress: Progress) -> None:
    """Put `runsc` in `directory`, and its sidecars in the `gvisor-bin` that is there."""
    go, compiler = await to_thread.run_sync(_find_compilers)
    directory = await to_thread.run_sync(directory.absolute)
    sidecars, scratch = directory / "gvisor-bin", directory / "scratch"
    scratch.mkdir()
    environment = {
        **network_settings(),
        **{k: v for k, v in os.environ.items() if k.startswith("GO") or k in _GO_INHERITS},
        "CGO_ENABLED": "0",
        "GOBIN": str(directory),
        "GOTMPDIR": str(scratch),
        # The module needs a newer Go than most hosts have. Go fetches and verifies that itself.
        "GOTOOLCHAIN": "auto",
        "GOWORK": "off",
    }
    await progress("Building gVisor from its Go module, which takes a few minutes")
    source = await _download(go, environment)
    for name, path in _C_SIDECARS.items():
        command = [compiler, *_C_FLAGS, "-o", str(sidecars / name), str(source / path)]
        await run_program(command, timeout_s=_STEP_TIMEOUT_S)
    stamp = f"-ldflags=-X {PINNED.path}/runsc/version.version={PINNED.version}"
    packages = [f"{PINNED.path}/{name}@{PINNED.version}" for name in ("runsc", "runsc/cmd/sentry")]
    await run_program(
        [go, "-C", "/", "install", stamp, *packages],
        timeout_s=_GO_TIMEOUT_S,
        environment=environment,
    )
    (directory / "sentry").rename(sidecars / "gvisor_sentry")
    await to_thread.run_sync(shutil.rmtree, scratch)


def _find_compilers() -> tuple[str, str]:
    # The user's own choice first, since a distribution's Go is often the older one.
    go = shutil.which("go") or find_program(_USUAL_GO) or find_program("go")
    if go is None:
        raise not_ready("Go is not installed.")
    compiler = find_program("gcc") or find_program("cc")
    if compiler is None:
        raise not_ready("No C compiler is installed.")
    return str(go), str(compiler)


async def _download(go: str, environment: dict[str, str]) -> Path:
    """The directory of the module's source, once that is known to be the pinned one."""
    # In /, so that no project of the user's has a say, or has its go.sum changed.
    command, module = [go, "-C", "/", "mod", "download"], f"{PINNED.path}@{PINNED.version}"
    await run_program([*command, module], timeout_s=_GO_TIMEOUT_S, environment=environment)
    description = await capture_program(
        [*command, "-json", module],
        environment=environment,
        timeout_s=_STEP_TIMEOUT_S,
        max_bytes=_MAX_DESCRIPTION_BYTES,
    )
    if description is None:
        raise not_ready(f"`go mod download -json {module}` failed.")
    found = json.loads(description)
    if found["Sum"] != PINNED.sum:
        raise not_ready(f"{module} has the sum {found['Sum']}, not the pinned {PINNED.sum}.")
    return Path(found["Dir"])
