"""Fetching an OCI image with a jailed `skopeo`. Nothing of the image is parsed outside the jail."""

import itertools
import json
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from policies.output import clean_line
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import (
    ErrorCode,
    FirecellError,
    credential_failed,
    invalid_argument,
    limit_reached,
    not_found,
    not_ready,
)
from sandbox_core.system import architecture
from sandbox_core.system.files import require_room
from sandbox_core.system.jail_users import jail_owner
from sandbox_core.system.jailed import FILE_TOO_LARGE, Jail, jailed
from sandbox_core.system.packages import SKOPEO, describe, unmet
from sandbox_core.system.programs import network_settings, run_program

TAG = "image"
MAX_FILE_BYTES = 32 * 1024**3
_MAX_LAYOUT_ENTRIES = 1000
FETCH_TIMEOUT_S = 3600
_CLEAN_UP_TIMEOUT_S = 600
_MAX_REASON_CHARS = 500

_PLATFORM = f"linux/{architecture.OCI}"
_TARGET = f"oci:/layout:{TAG}"
_SKOPEO = (
    *("skopeo", "--insecure-policy", "--tmpdir=/scratch"),
    *("--override-os=linux", f"--override-arch={architecture.OCI}"),
)
# Not every version of umoci reads zstd.
_COPY = (*_SKOPEO, "copy", "--remove-signatures", "--dest-compress-format=gzip")
_INSPECT = (*_SKOPEO, "inspect", "--format={{.Os}}/{{.Architecture}}", _TARGET)
_NETWORK_FILES = (
    *("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs"),
    *("/etc/pki/tls/certs", "/etc/pki/ca-trust/extracted", "/etc/ca-certificates/extracted"),
)

_PATH_LIKE = re.compile(r"^[/.~]|(/|\.(tar|tgz|gz|xz|zst|oci))$")
_REFERENCE = re.compile(
    r"(?P<name>([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?P<tag>:\w[\w.-]*)?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_OTHER_PLATFORM = f"Machines run {_PLATFORM}: use an image that was built for it."
# skopeo has one status for every failure, so its words choose the remedy. The first match wins.
_REMEDIES: tuple[tuple[str, ErrorCode, str], ...] = (
    ("^bwrap: ", "not_ready", "Run `firecell doctor`."),
    ("no image found in", "invalid_argument", _OTHER_PLATFORM),
    (
        "file too large",
        "limit_reached",
        f"Keep layers and archives under {MAX_FILE_BYTES:,} bytes.",
    ),
    ("more than one image|expected 1 item", "invalid_argument", "Save one image by itself."),
    (
        "HTTP response to HTTPS|x509: ",
        "policy_denied",
        "The registry has no TLS that can be verified. Name its CA in SSL_CERT_FILE or, if you "
        "trust the network, pass `--insecure`.",
    ),
    (
        "unauthorized|authentication required|denied: |invalid username",
        "credential_failed",
        "Check the name. If the image is private, run `skopeo login` for its registry; "
        "credential helpers are not used.",
    ),
    (
        "manifest unknown|name unknown|404 .Not Found",
        "not_found",
        "Check the image's name and tag.",
    ),
)


async def fetch(source: str, layout: Path, progress: Progress, *, insecure: bool = False) -> None:
    """Make the empty directory `layout` an OCI layout of one image for this host, tagged `TAG`.

    `source` is an archive, a layout or a registry reference. `insecure` lets a registry use
    plain HTTP or a certificate that cannot be verified.
    """
    try:
        origin = await to_thread.run_sync(_locate, source)
        if missing := unmet([SKOPEO]):
            raise not_ready(f"Install this, then try again:\n{describe(missing)}")
        # Private, so that nobody else can reach what the jail's user makes in it.
        parent = await anyio.Path(layout).absolute()
        work = Path(await anyio.mkdtemp(prefix=".fetch-", dir=str(parent)))
        try:
            with anyio.move_on_after(FETCH_TIMEOUT_S) as deadline:
                await _fetch(origin, work, progress, insecure)
                await to_thread.run_sync(adopt, work / "layout", layout)
        finally:
            # Unlike `shutil.rmtree`, these cope with any depth and any modes that an archive left.
            with anyio.CancelScope(shield=True):
                for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
                    await run_program([*command, work], timeout_s=_CLEAN_UP_TIMEOUT_S)
    except OSError as error:
        raise not_ready(
            f"Could not fetch the image: {_clean(str(error))}. See that the source is readable "
            f"and that {layout} has room, then try again."
        ) from error
    if deadline.cancelled_caught:
        raise limit_reached(
            f"Fetching the image took over {FETCH_TIMEOUT_S} s. Save it as an archive by other "
            "means, and import that."
        )


def _locate(source: str) -> Path | str:
    """The path of an archive or a layout, or else a reference as skopeo takes it."""
    if os.path.isfile(source) or (source and os.path.isfile(Path(source, "oci-layout"))):
        return Path(source).resolve()
    kinds = "an OCI or `docker save` archive, an OCI layout, or a reference such as python:3.12"
    if _PATH_LIKE.search(source):
        if not os.path.exists(source):
            raise not_found(f"There is no file {_clean(source)}. Check the path.")
    elif match := _REFERENCE.fullmatch(source.removeprefix("docker://")):
        # skopeo refuses a tag beside a digest, where Docker ignores it.
        return match["name"] + (match["digest"] or match["tag"] or "")
    raise invalid_argument(f"`{_clean(source)}` is not an image. Give {kinds}.")


async def _fetch(origin: Path | str, work: Path, progress: Progress, insecure: bool) -> None:
    offline = await to_thread.run_sync(_prepare, work)
    await progress(f"Fetching {_clean(str(origin))}")
    if isinstance(origin, Path):
        jail = replace(offline, readable={"/source": await _readable(origin, work / "source")})
        if await anyio.Path(origin).is_dir():
            reasons = await _copy(jail, progress, "oci:/source")
        else:
            reasons = await _copy_archive(jail, progress)
        if reasons:
            remedy = "Give an intact OCI layout, OCI archive or `docker save` archive."
            raise _failure(reasons, "invalid_argument", remedy)
    else:
        jail = await _online(offline, origin, work)
        verify = f"--src-tls-verify={str(not insecure).lower()}"
        options = (verify, "--src-authfile=/auth.json", "--retry-times=2")
        if reasons := await _copy(jail, progress, *options, f"docker://{origin}"):
            raise _failure(reasons, "not_ready", "Check the reference and the network.")
    # skopeo chooses from an index, but copies a lone image whatever it was built for.
    succeeded, said = await _run(offline, _INSPECT)
    if not succeeded:
        raise _failure([said], "invalid_argument", "Give a container image.")
    if said != _PLATFORM:
        raise invalid_argument(f"The image is for {said}. {_OTHER_PLATFORM}")


async def _copy_archive(jail: Jail, progress: Progress) -> list[str]:
    """skopeo 1.9 cannot gunzip an archive, nor unpack an OCI one without root."""
    gzipped, _ = await _run(jail, ["sh", "-c", "exec gzip -dc </source >/scratch/archive"])
    archive = "/scratch/archive" if gzipped else "/source"
    as_docker = await _copy(jail, progress, f"docker-archive:{archive}")
    if not as_docker:
        return []
    untar = ["tar", "--no-same-owner", "--one-top-level=/scratch/tree", "-xf", archive]
    unpacked, reason = await _run(jail, untar)
    as_oci = await _copy(jail, progress, "oci:/scratch/tree") if unpacked else [reason]
    return as_docker + as_oci if as_oci else []


async def _copy(jail: Jail, progress: Progress, *source: str) -> list[str]:
    """Copy to the layout, and return why that failed, if it did."""
    numbers = itertools.count(1)

    async def report(line: str) -> None:
        if line.startswith("Copying blob"):
            await progress(f"Fetching layer {next(numbers)}")

    succeeded, reason = await _run(jail, [*_COPY, *source, _TARGET], report)
    return [] if succeeded else [reason]


async def _run(
    jail: Jail, command: Sequence[str], on_line: Progress = ignore_progress
) -> tuple[bool, str]:
    """Whether it succeeded, and its last line, made safe to show."""
    async with jailed(jail, command, on_line=on_line) as program:
        status = await program.wait()
    if status != 0:
        await to_thread.run_sync(require_room, jail.writable["/layout"], 0)
    if status == FILE_TOO_LARGE:
        return False, f"{command[0]}: file too large"
    line = program.lines[-1] if program.lines else f"{command[0]} ended with status {status}"
    if logged := re.fullmatch(r'time="[^"]*" level=\w+ msg="(.*?)"?', line):
        line = logged[1].replace('\\"', '"')
    return status == 0, _clean(line)


def _failure(reasons: Sequence[str], code: ErrorCode, remedy: str) -> FirecellError:
    said = "\n".join(reasons)
    matches = (entry[1:] for entry in _REMEDIES if re.search(entry[0], said))
    code, remedy = next(matches, (code, remedy))
    return FirecellError(code, f"The image could not be fetched. {remedy} The cause:\n{said}")


def _clean(text: str) -> str:
    return clean_line(text, _MAX_REASON_CHARS)[0]


def _prepare(work: Path) -> Jail:
    writable = {f"/{name}": work / name for name in ("layout", "scratch")}
    for path in writable.values():
        path.mkdir()
        os.chown(path, *jail_owner())
    environment = dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), "/scratch")
    return Jail(
        MAX_FILE_BYTES, writable=writable, environment={**environment, "PATH": "/usr/bin:/bin"}
    )


async def _readable(path: Path, copy: Path) -> Path:
    """`path`, or a copy if the jail's user may be unable to read it: `docker save` writes 0600."""
    status = await anyio.Path(path).stat()
    if os.geteuid() != 0 or (stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IROTH):
        return path
    # Links within it stay links, so they lead only to what is in the jail.
    await run_program(["cp", "-RH", "--reflink=auto", path, copy], timeout_s=FETCH_TIMEOUT_S)
    await run_program(["chmod", "-R", "a+rX", copy], timeout_s=FETCH_TIMEOUT_S)
    return copy


async def _online(jail: Jail, reference: str, work: Path) -> Jail:
    readable = {name: Path(name) for name in _NETWORK_FILES if await anyio.Path(name).exists()}
    readable["/auth.json"] = await to_thread.run_sync(write_logins, reference, work / "auth.json")
    environment = {**network_settings(), **jail.environment}
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        inside = []
        for index, name in enumerate(environment.pop(variable, "").split(":")):
            if name and await anyio.Path(name).exists():
                inside.append(f"/{variable}-{index}")
                path = Path(await anyio.Path(name).absolute())
                readable[inside[-1]] = await _readable(path, work / f"{variable}-{index}")
        if inside:
            environment[variable] = ":".join(inside)
    return replace(jail, readable=readable, environment=environment, network=True)


def _registry(name: str) -> str:
    """Any registry named by a reference, or by an auth file's key once it ends in a slash."""
    host, slash, _ = re.sub("^https?://", "", name).partition("/")
    named = slash and ("." in host or ":" in host or host == "localhost")
    # Docker files the login of its default registry under this prefix.
    return host.removeprefix("index.") if named else ""


def _auth_files() -> list[Path]:
    if chosen := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(chosen)]
    home, runtime = Path(os.path.expanduser("~")), os.environ.get("XDG_RUNTIME_DIR")
    return [
        Path(f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}", "auth.json"),
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "containers/auth.json"),
        Path(os.environ.get("DOCKER_CONFIG") or home / ".docker", "config.json"),
    ]


def write_logins(reference: str, target: Path) -> Path:
    """Only this registry's, so that one which takes over skopeo learns no other's."""
    logins: dict[str, Any] = {}
    registry = _registry(reference)
    for path in filter(os.path.isfile, _auth_files()):
        try:
            for key, login in json.loads(path.read_bytes()).get("auths", {}).items():
                if login and registry and _registry(f"{key}/") == registry:
                    logins.setdefault(key, login)
        except (OSError, ValueError, AttributeError):
            raise credential_failed(
                f"{path} cannot be read as registry logins. Mend or remove it."
            ) from None
    target.touch(0o600)
    target.write_text(json.dumps({"auths": logins}), encoding="utf-8")
    os.chown(target, *jail_owner())
    return target


def adopt(fetched: Path, layout: Path) -> None:
    """Take what skopeo wrote from its user, unless any of it could mislead whoever reads it."""
    entries = [fetched]
    for path in entries:
        mode = path.lstat().st_mode
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise _malformed("holds a link or a special file")
        os.chown(path, os.geteuid(), os.getegid())
        path.chmod(0o755 if stat.S_ISDIR(mode) else 0o644)
        if stat.S_ISDIR(mode):
            with os.scandir(path) as children:
                for child in children:
                    entries.append(Path(child))
                    if len(entries) > _MAX_LAYOUT_ENTRIES:
                        raise _malformed(f"holds over {_MAX_LAYOUT_ENTRIES} files")
    for name in ("blobs", "index.json", "oci-layout"):
        (fetched / name).rename(layout / name)


def _malformed(why: str) -> FirecellError:
    return invalid_argument(f"The fetched layout {why}. Use another image.")
