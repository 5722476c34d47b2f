"""The lines that tell a person how a run ended."""

from collections.abc import Collection

from mcp_server.cli.run.traffic import Traffic
from sandbox_core.api.jobs import JobResult

_MAX_LISTED = 30


def listed(title: str, items: Collection[str], more: int = 0, separator: str = ", ") -> list[str]:
    """One line, or none if there are no items."""
    shown = list(items)[:_MAX_LISTED]
    if more := more + len(items) - len(shown):
        shown.append(f"{more} more")
    return [f"{title}: {separator.join(shown)}"] if shown else []


def of_agent(name: str, result: JobResult) -> list[str]:
    if result.status == "exited":
        first = f"The run {name} has ended with code {result.exit_code}."
    else:
        first = f"The run {name} has ended, and its agent's status is {result.status}."
    # The rest of the summary says what was refused.
    notes = [each for each in result.notes if "effects.denials" not in each]
    return [first, *(notes if (result.status, result.exit_code) != ("exited", 0) else ())]


def of_traffic(traffic: Traffic) -> list[str]:
    """Blocks."""
    traffic.catch_up()
    lists = {
        "Hosts reached": traffic.reached,
        "Hosts refused": traffic.refused,
        "Credentials used": traffic.credentials,
    }
    return [line for title, items in lists.items() for line in listed(title, items or ["none"])]
