"""`firecell machine new`, `list` and `remove`."""

import json
from collections.abc import Mapping
from typing import Any

from mcp_server.cli.machine.operator import Operator, tell, tell_notes, tell_progress
from mcp_server.cli.tables import print_table
from mcp_server.cli.terminal import confirm_removal
from sandbox_core.api.machines import (
    CreateMachine,
    CreateService,
    DestroyMachine,
    ExtendMachine,
    ListMachines,
)
from sandbox_core.api.networks import NetworksResult, SetNetworks
from sandbox_core.errors import FirecellError


def create_machine(
    operator: Operator,
    arguments: Mapping[str, Any],
    networks: list[str],
    *,
    service: bool,
    as_json: bool,
) -> None:
    request = (CreateService if service else CreateMachine).parse(arguments)
    # Before the machine has a name, so that a bad name of a network costs no boot.
    networks = SetNetworks.parse({"machine": "new", "networks": networks}).networks
    if request.image is not None:
        from mcp_server.cli.image.keeping import prepare

        prepare(operator.home, request.image, tell_progress)
    created = operator.call(request, tell_progress)
    joined = NetworksResult(machine=created.machine, networks=[], peers=[])
    if networks:
        joined = _join_or_destroy(operator, created.machine, networks)
    tell_notes(created)
    if as_json:
        more = {"service": service, "networks": joined.networks, "peers": joined.peers}
        print(json.dumps(created.model_dump(mode="json") | more))
    else:
        print(created.machine)


def _join_or_destroy(operator: Operator, machine: str, networks: list[str]) -> NetworksResult:
    try:
        return operator.call(SetNetworks(machine=machine, networks=networks))
    except BaseException:
        try:
            operator.call(DestroyMachine(machine=machine))
        except FirecellError:
            tell(f"{machine} is left over. Remove it with `firecell machine remove`.")
        raise


def list_machines(operator: Operator, *, as_json: bool) -> None:
    machines = operator.call(ListMachines()).machines
    if as_json:
        print(json.dumps({"machines": [each.model_dump(mode="json") for each in machines]}))
        return
    if not machines:
        print("There are no machines.")
        return
    rows = [
        (
            each.machine,
            "service" if each.service else "isolated",
            each.image,
            each.state,
            " ".join(each.egress) or "-",
            " ".join(each.networks) or "-",
            f"{each.expires_at:%Y-%m-%d %H:%M} UTC" if each.expires_at else "never",
        )
        for each in machines
    ]
    print_table(("name", "kind", "image", "state", "egress", "networks", "expires"), rows)


def extend_machine(operator: Operator, machine: str, lifetime_s: int) -> None:
    extended = operator.call(ExtendMachine.parse({"machine": machine, "lifetime_s": lifetime_s}))
    tell_notes(extended)
    if extended.expires_at is not None:
        print(f"{machine} expires at {extended.expires_at:%Y-%m-%d %H:%M} UTC.")


def remove_machine(operator: Operator, machine: str, *, ask: bool) -> None:
    request = DestroyMachine.parse({"machine": machine})
    if ask:
        confirm_removal(f"Destroy {machine} with its processes and files?")
    operator.call(request)
    print(f"Removed the machine {machine}.")
