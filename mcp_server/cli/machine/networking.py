"""`firecell machine egress` and `networks`. Each prints the list in force, one item to a line."""

from mcp_server.cli.machine.operator import Operator, tell, tell_notes
from sandbox_core.api.networks import SetEgress, SetNetworks


def set_or_show_egress(operator: Operator, machine: str, wanted: list[str] | None) -> None:
    if wanted is None:
        egress = operator.find(machine).egress
    else:
        result = operator.call(SetEgress.parse({"machine": machine, "allow": wanted}))
        tell_notes(result)
        egress = result.egress
    _print_list(egress, f"{machine} has no egress.")


def set_or_show_networks(operator: Operator, machine: str, wanted: list[str] | None) -> None:
    result = (
        operator.find(machine)
        if wanted is None
        else operator.call(SetNetworks.parse({"machine": machine, "networks": wanted}))
    )
    _print_list(result.networks, f"{machine} is on no network.")
    if result.peers:
        tell(f"{machine} can reach {', '.join(result.peers)}.")


def _print_list(items: list[str], when_empty: str) -> None:
    if items:
        print(*items, sep="\n", flush=True)
    else:
        tell(when_empty)
