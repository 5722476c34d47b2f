"""What a record may hold of a caller's words."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from policies.output import REDACTED, Mask
from sandbox_core.api import Request

MAX_COMMAND_CHARS = 8192

# Any other argument is recorded by its size alone, so that a new one is private by default.
_TEXTS_KEPT = {
    *("allow", "credentials", "cwd", "destination", "egress", "egress_ceiling", "from_snapshot"),
    *("image", "job", "name", "networks", "path", "rollback", "shell", "signal", "since"),
    *("source", "user", "via"),
}
# Keys that somebody typed into a command. None of these can hide shell syntax.
_TYPED_KEYS = re.compile(
    r"""
      (?P<before> (?i:bearer|authorization:\ ?(?:basic|token))\ ) [\w.~+/=-]{8,}
    | (?P<user> ://[\w.%~-]{0,100}: ) [\w.%~+=-]{1,500} (?=@)
    | \b (?: fc_ | firecell_ | gh[opsur]_ | github_pat_ | glpat- | sk- | xox[abpr]- | hvs\. )
      [\w-]{20,}
    """,
    re.VERBOSE | re.ASCII,
)


def command_fields(command: str) -> dict[str, Any]:
    if len(command) <= MAX_COMMAND_CHARS:
        return {"command": command}
    return {
        "command": command[:MAX_COMMAND_CHARS],
        "command_chars": len(command),
        "command_sha256": hashlib.sha256(command.encode()).hexdigest(),
    }


def arguments_of(request: Request[Any]) -> dict[str, Any]:
    """Those that were given, but for the machine and the command, which have their own fields."""
    kept: dict[str, Any] = {}
    for name in sorted(request.model_fields_set - {"machine", "command", "tool"}):
        value = getattr(request, name)
        if name in _TEXTS_KEPT or isinstance(value, bool | int | float | None):
            kept[name] = value
        elif name == "env":
            kept["env_names"] = list(value)
        else:
            kept[f"{name}_length"] = len(value)
    return kept


def redacted(fields: dict[str, Any], secrets: Sequence[str]) -> dict[str, Any]:
    """Blocks. `secrets` are those that the machine has been given."""
    mask = Mask(secrets) if secrets else None

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: clean(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [clean(each) for each in value]
        if not isinstance(value, str):
            return value
        if mask is not None:
            value = mask.whole(value.encode(errors="replace")).decode(errors="replace")
        return _TYPED_KEYS.sub(lambda m: (m["before"] or m["user"] or "") + REDACTED, value)

    return {name: clean(value) for name, value in fields.items() if value is not None}
