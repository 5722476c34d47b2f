"""What the egress proxy costs a guest, and other machines meanwhile."""

import base64
import os
import statistics
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import psutil

from benchmarks.bare_gvisor import BareGvisor
from benchmarks.measuring import REST_S, Measure, NotApplicableError, Rig, compare, p95, timed
from benchmarks.origin import HOST
from benchmarks.product import Product
from benchmarks.world import MIB, SCHEMES, allow_origin, make_keys, open_origin
from policies.names import LOCAL_TENANT
from sandbox_core.guest.agent.protocol import HOST_ADDRESS
from sandbox_core.home import Home

_GUEST_DOWNLOAD_MIB = 64
_SCRUBBED_MIB = 128
_ENDLESS_MIB = 2**30
_EXECS_IN_A_ROW = 10
# As long as a GitHub token, an API key and an AWS session token.
_TOKEN_CHARS = {"short": 40, "medium": 100, "long": 1000}

Exec = Mapping[str, object]
"""The arguments of one call."""


def _entering_network_of(product: Product) -> list[str]:
    """To run a program at the other end of the tap. The product must have one machine."""
    (launcher,) = psutil.Process(product.daemon_pid()).children()
    own = os.readlink("/proc/self/ns/net")
    (vmm,) = (
        child.pid
        for child in launcher.children()
        if child.status() != psutil.STATUS_ZOMBIE
        and os.readlink(f"/proc/{child.pid}/ns/net") != own
    )
    user = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", f"--target={vmm}", *user, "--net"]


async def downloads(rig: Rig) -> None:
    if isinstance(rig.bare, BareGvisor):
        raise NotApplicableError("it compares with a VMM's tap. Set FIRECELL_BACKEND to a VMM.")
    product, (keys, certificate) = rig.unpooled, make_keys(rig)
    async with (
        product.created() as (machine, _),
        open_origin(keys) as ports,
        open_origin(keys, HOST_ADDRESS, _entering_network_of(product)) as tap_ports,
    ):
        allow_origin(product.home, ports, certificate)
        await product.call("set_egress", machine=machine, allow=[HOST])
        # Either way, curl then loads the same authorities.
        trust = "cat >> /etc/ssl/certs/ca-certificates.crt"
        await product.run(machine, trust, stdin=certificate.read_text(), user="root")

        def curl(scheme: str, size_mib: int, *, proxied: bool) -> str:
            around = "" if proxied else f"--connect-to ::{HOST_ADDRESS}:{tap_ports[scheme]}"
            return _curl(scheme, size_mib, around)

        async def download(scheme: str, proxied: bool) -> float:
            command = curl(scheme, _GUEST_DOWNLOAD_MIB, proxied=proxied)
            result = await product.run(machine, command)
            assert ("hosts_reached" in result.get("effects", {})) == proxied
            return float(result["stdout"])

        for scheme in SCHEMES:
            measures: dict[str, Measure] = {
                "straight from the tap": partial(download, scheme, False),
                "through the proxy": partial(download, scheme, True),
            }
            await compare(f"A guest gets {_GUEST_DOWNLOAD_MIB} MiB by {scheme}", measures, rig.runs)

        endless = {
            f"an {scheme} download, {way}": [
                {"machine": machine, "command": curl(scheme, _ENDLESS_MIB, proxied=proxied)}
            ]
            for scheme in SCHEMES
            for way, proxied in (("from the tap", False), ("through the proxy", True))
        }
        await _execs_beside(product, endless, rig.runs)
    product.home.policy(LOCAL_TENANT).write_text('extends = "standard"\n')


async def scrubbing(rig: Rig) -> None:
    product, (keys, certificate) = rig.unpooled, make_keys(rig)
    async with (
        open_origin(keys) as ports,
        product.created() as (one, _),
        product.created() as (two, _),
    ):
        allow_origin(product.home, ports, certificate)
        _offer_tokens(product.home, rig.workspace)
        for machine in (one, two):
            await product.call("set_egress", machine=machine, allow=[HOST])

        def get(machine: str, size_mib: int, credentials: Sequence[str]) -> Exec:
            header = f'-H "Authorization: Bearer ${credentials[0].upper()}"' if credentials else ""
            command = _curl("https", size_mib, header)
            return {"machine": machine, "command": command, "credentials": credentials}

        async def download(credentials: Sequence[str]) -> float:
            result = await product.call("exec", **get(one, _SCRUBBED_MIB, credentials))
            assert result["exit_code"] == 0, result
            assert ("credentials_used" in result["effects"]) == bool(credentials), result
            return float(result["stdout"])

        measures: dict[str, Measure] = {
            "with no credential": partial(download, []),
            **{
                f"with a token of {chars} characters": partial(download, [name])
                for name, chars in _TOKEN_CHARS.items()
            },
            "with all three": partial(download, list(_TOKEN_CHARS)),
        }
        await compare(f"A guest gets {_SCRUBBED_MIB} MiB by https", measures, rig.runs)

        endless = {
            f"two downloads {where}, {how}": [get(m, _ENDLESS_MIB, names) for m in machines]
            for where, machines in (("in one machine", (one, one)), ("in two", (one, two)))
            for how, names in (("no credential", []), ("all three", list(_TOKEN_CHARS)))
        }
        await _execs_beside(product, endless, rig.runs)
    product.home.policy(LOCAL_TENANT).write_text('extends = "standard"\n')


def _offer_tokens(home: Home, directory: Path) -> None:
    with home.policy(LOCAL_TENANT).open("a") as policy:
        for name, chars in _TOKEN_CHARS.items():
            file = directory / f"{name}.token"
            file.write_bytes(base64.b64encode(os.urandom(chars))[:chars])
            policy.write(
                f'[credentials.{name}]\nprovider = "static"\nfrom_file = "{file}"\n'
                f'env = "{name.upper()}"\nhosts = ["{HOST}"]\n'
            )


def _curl(scheme: str, size_mib: int, options: str) -> str:
    url = f"{scheme}://{HOST}/{size_mib * MIB}"
    return f"curl -fsS -o /dev/null -w '%{{time_total}}' {options} {url}"


async def _execs_beside(product: Product, loads: Mapping[str, Sequence[Exec]], runs: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in ("nothing", *loads)}
    async with product.created() as (other, _):
        measure = timed(lambda: product.run(other, "true"))
        for _ in range(runs):
            for name, times_s in samples.items():
                async with AsyncExitStack() as running:
                    for arguments in loads.get(name, ()):
                        await running.enter_async_context(_running(product, arguments))
                    await anyio.sleep(REST_S)
                    times_s += [await measure() for _ in range(_EXECS_IN_A_ROW)]
    title = "A warm `true`, while other machines do"
    print(f"\n{title:<52}{'median ms':>10}{'ratio':>8}{'p95 ms':>10}{'ratio':>8}")
    for name, times_s in samples.items():
        figures = "".join(
            f"{figure(times_s) * 1000:>10.1f}{figure(times_s) / figure(samples['nothing']):>8.2f}"
            for figure in (statistics.median, p95)
        )
        print(f"  {name:<50}{figures}", flush=True)


@asynccontextmanager
async def _running(product: Product, arguments: Exec) -> AsyncIterator[None]:
    started = await product.call("exec", **arguments, wait_s=0)
    job = {"machine": arguments["machine"], "job": started["job"]}
    yield
    state = await product.call("read_job", **job, wait_s=0)
    assert state["status"] == "running", state
    await product.call("send_to_job", **job, signal="KILL")
