"""What the egress proxy costs a guest, and other machines meanwhile."""

import os
import statistics
from collections.abc import Mapping
from functools import partial

import psutil

from benchmarks.bare_gvisor import BareGvisor
from benchmarks.measuring import Measure, NotApplicableError, Rig, compare, p95, timed
from benchmarks.origin import HOST
from benchmarks.product import Product
from benchmarks.world import MIB, SCHEMES, allow_origin, make_keys, open_origin
from policies.names import LOCAL_TENANT
from sandbox_core.guest.agent.protocol import HOST_ADDRESS

_GUEST_DOWNLOAD_MIB = 64
_EXECS_IN_A_ROW = 10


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
            url = f"{scheme}://{HOST}/{size_mib * MIB}"
            return f"curl -fsS -o /dev/null -w '%{{time_total}}' {around} {url}"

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
            f"an {scheme} download, {way}": curl(scheme, 2**30, proxied=proxied)
            for scheme in SCHEMES
            for way, proxied in (("from the tap", False), ("through the proxy", True))
        }
        await _execs_beside(product, machine, endless, rig.runs)
    product.home.policy(LOCAL_TENANT).write_text('extends = "standard"\n')


async def _execs_beside(product: Product, busy: str, loads: Mapping[str, str], runs: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in ("nothing", *loads)}
    async with product.created() as (other, _):
        measure = timed(lambda: product.run(other, "true"))
        for _ in range(runs):
            samples["nothing"] += [await measure() for _ in range(_EXECS_IN_A_ROW)]
            for name, command in loads.items():
                job = (await product.call("exec", machine=busy, command=command, wait_s=1))["job"]
                samples[name] += [await measure() for _ in range(_EXECS_IN_A_ROW)]
                state = await product.call("read_job", machine=busy, job=job, wait_s=0)
                assert state["status"] == "running", state
                await product.call("send_to_job", machine=busy, job=job, signal="KILL")
    title = "A warm `true`, while another machine does"
    print(f"\n{title:<52}{'median ms':>10}{'p95 ms':>10}{'of p95':>8}")
    for name, times_s in samples.items():
        figures = f"{statistics.median(times_s) * 1000:>10.1f}{p95(times_s) * 1000:>10.1f}"
        print(f"  {name:<50}{figures}{p95(times_s) / p95(samples['nothing']):>8.2f}", flush=True)
