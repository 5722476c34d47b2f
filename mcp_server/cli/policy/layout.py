"""How `firecell policy explain` lays out its text."""

from collections.abc import Iterable, Mapping

from policies.credentials.tables import Credential
from policies.network.tables import Rule


def print_rows(rows: Mapping[str, Iterable[str | None]]) -> None:
    """A label, and its lines beside it. A label with none is left out."""
    width = max(map(len, rows)) + 2
    for label, lines in rows.items():
        for number, line in enumerate(filter(None, lines)):
            print(f"{'' if number else label:<{width}}{line}")


def show_rule(rule: Rule) -> str:
    if rule.passthrough:
        return f"{rule.host}: passed through unread"
    methods = "any method" if rule.methods is None else " ".join(rule.methods) or "no method"
    paths = "any path" if rule.paths is None else " ".join(rule.paths) or "no path"
    return f"{rule.host}: {methods} on {paths}" + (", with WebSocket" if rule.websocket else "")


def show_credential(name: str, credential: Credential) -> str:
    hosts = f" for {' '.join(credential.hosts)}" if credential.hosts else ""
    variables = " ".join(credential.variables)
    return f"{name}: {credential.provider}{hosts}, in {variables}, by {credential.delivery}"
