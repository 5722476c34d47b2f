"""What a coordinator spends on its directory as that grows. The inventories are made up."""

import secrets
import ssl
import time
from collections.abc import Callable
from functools import partial

from benchmarks.measuring import Measure, Rig, compare
from policies.network.permissions import NetworkPermissions
from sandbox_core.api.base import MODEL
from sandbox_core.api.machines import CreateMachine
from sandbox_core.cluster.connection import NodeDialer
from sandbox_core.cluster.coordinator.directory import Directory
from sandbox_core.cluster.coordinator.remote_node import RemoteNode
from sandbox_core.cluster.inventory import Inventory, InventoryMachine
from sandbox_core.cluster.messages import Contact
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.machines.naming import Wanted
from sandbox_core.tenants.policy_file import shipped_policy

_MACHINES_PER_NODE = 200
_SIZE = Size(vcpus=1, memory_mib=1024, disk_gib=8)
_LIMITS = shipped_policy("standard").limits.model_copy(update={"machines": 10**6})


def _inventory(node: str) -> str:
    manifest = Manifest(image="base", size=_SIZE, backend="firecracker", vmm_version="1", cpu="x")
    machines = [
        InventoryMachine(
            tenant="acme",
            name=f"{node}-{number}",
            id=secrets.token_hex(8),
            ancestors="",
            parent=None,
            manifest=manifest,
            state="running",
            is_awake=True,
            created_at=secrets.randbelow(10**6),
            expires_at=None,
            permissions=NetworkPermissions(allow=("@pip",)),
            networks=[],
            labels=[],
            checkpoints={},
            former_nodes=[],
        )
        for number in range(_MACHINES_PER_NODE)
    ]
    return Inventory(machines=machines).model_dump_json()


def _directory(nodes: int) -> Directory:
    directory, dialer = Directory(), NodeDialer("", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    for name in (f"node-{number}" for number in range(nodes)):
        node = directory.nodes[name] = RemoteNode(
            Contact(name=name, address="", certificate=""), dialer
        )
        node.take(Inventory.model_validate_json(_inventory(name)))
        node.is_reachable = True
    return directory


def _timed(work: Callable[[], object]) -> Measure:
    async def measure() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return measure


async def directory(rig: Rig) -> None:
    few, many, inventory = _directory(5), _directory(50), _inventory("node-0")

    def choose_name(directory: Directory) -> None:
        Wanted.of(CreateMachine(), MODEL).choose(directory.sizes("acme"), _SIZE, _LIMITS)

    def take_inventory(directory: Directory) -> None:
        directory.nodes["node-0"].take(Inventory.model_validate_json(inventory))

    works: dict[str, Callable[[Directory], object]] = {
        "Finding a machine": lambda directory: directory.find("acme", "node-0-0", MODEL),
        "Checking a new one's name and quotas": choose_name,
        "Taking in one node's inventory": take_inventory,
    }
    for title, work in works.items():
        measures = {
            "among 1,000 of one tenant": _timed(partial(work, few)),
            "among 10,000": _timed(partial(work, many)),
        }
        await compare(title, measures, rig.runs)
