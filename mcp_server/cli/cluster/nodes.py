"""What `firecell cluster` does."""

from mcp_server.cli.machine.operator import Operator, tell, tell_notes, tell_progress
from mcp_server.cli.tables import print_table
from mcp_server.cli.terminal import confirm_removal
from policies.names import LOCAL_TENANT
from sandbox_core.api import cluster as api
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home

_HEADINGS = ("node", "address", "state", "backend", "machines", "snapshots", "awake MiB")


def _coordinator(home: Home) -> Operator:
    if not home.is_coordinator():
        raise FirecellError(
            "not_ready",
            f"{home.path} is not the home of a coordinator. Run this where `firecell serve "
            "--cluster ADDRESS` runs, with the same FIRECELL_HOME.",
        )
    return Operator(home, LOCAL_TENANT)


def print_status(home: Home, *, as_json: bool) -> bool:
    status = _coordinator(home).call(api.GetCluster())
    if as_json:
        print(status.model_dump_json())
    else:
        rows = [
            (
                *(each.node, each.address, each.state, each.backend or ""),
                *(str(len(each.machines)), str(len(each.snapshots))),
                f"{each.awake_memory_mib} of {each.max_awake_memory_mib}",
            )
            for each in status.nodes
        ]
        if rows:
            print_table(_HEADINGS, rows)
        else:
            print("There are no nodes. Run `firecell daemon start` on each of Ray's hosts.")
        tell_notes(status)
    return status.ray_is_reachable and all(each.state != "unreachable" for each in status.nodes)


def drain(home: Home, node: str, *, as_json: bool) -> bool:
    drained = _coordinator(home).call(api.DrainNode(name=node), tell_progress)
    if as_json:
        print(drained.model_dump_json())
    else:
        tell_notes(drained)
        for name, why in drained.left.items():
            tell(f"{name} is still there. {why}")
        print(
            f"{node} takes no new machines. Moved: {len(drained.moved)}. Left: {len(drained.left)}."
        )
    return not drained.left


def undrain(home: Home, node: str) -> None:
    _coordinator(home).call(api.UndrainNode(name=node))
    print(f"{node} takes new machines again.")


def forget(home: Home, node: str, *, ask: bool) -> None:
    coordinator = _coordinator(home)
    for each in coordinator.call(api.GetCluster()).nodes:
        if ask and each.node == node and each.state == "unreachable":
            confirm_removal(f"Forget {node}, with its {len(each.machines)} machine(s)?")
    coordinator.call(api.ForgetNode(name=node))
    print(f"Forgot the node {node}.")
