"""`firecell machine egress`, `networks` and `expose`. Each prints what is in force."""

from mcp_server.cli.machine.operator import Operator, print_list, tell, tell_notes
from sandbox_core.api.networks import ExposePort, SetEgress, SetNetworks


def set_or_show_egress(operator: Operator, machine: str, wanted: list[str] | None) -> None:
    if wanted is None:
        egress = operator.find(machine).egress
    else:
        result = operator.call(SetEgress.parse({"machine": machine, "allow": wanted}))
        tell_notes(result)
        egress = result.egress
    print_list(egress, f"{machine} has no egress.")


def set_or_show_networks(operator: Operator, machine: str, wanted: list[str] | None) -> None:
    result = (
        operator.find(machine)
        if wanted is None
        else operator.call(SetNetworks.parse({"machine": machine, "networks": wanted}))
    )
    print_list(result.networks, f"{machine} is on no network.")
    if result.peers:
        tell(f"{machine} can reach {', '.join(result.peers)}.")


def expose(operator: Operator, machine: str, port: int | None, *, close: bool) -> None:
    if port is None:
        lines = [f"{number} {url}" for number, url in operator.find(machine).ports.items()]
        print_list(lines, f"{machine} has no exposed port.")
    else:
        request = ExposePort.parse({"machine": machine, "port": port, "close": close})
        print(operator.call(request).url or f"Port {port} of {machine} is not exposed.")
