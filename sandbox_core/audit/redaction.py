"""What a record may hold of a caller's words."""

import re
from typing import Any

from policies.output import REDACTED, Mask
from sandbox_core.api import Request

MAX_ENV_NAMES = 32
_MAX_ENV_NAME_CHARS = 64

# Any other argument is recorded by its size alone, so that a new one is private by default.
_TEXTS_KEPT = {
    *("allow", "credentials", "cwd", "destination", "egress", "egress_ceiling", "from_snapshot"),
    *("image", "job", "name", "networks", "path", "rollback", "shell", "signal", "since"),
    *("context", "language", "replace_with", "source", "user", "via"),
    *("delegated_credentials", "forwards"),
}
# The fields in which somebody may have typed a key, and those that can hold a guest's words too.
_TYPED = {"command", "path"}
_FREE_TEXT = {*_TYPED, "arguments", "files", "host", "method", "reason"}
# None of these can hide shell syntax.
_TYPED_KEYS = re.compile(
    r"""
      (?P<header> (?i:authorization:\ ?(?:basic|bearer|token))\ ) \w [\w.~+/=-]{7,}
    | (?P<user> ://[\w.%~-]{0,100}: ) [\w.%~+=-]{1,500} (?=@)
    | \b (?: fc_ | firecell_ | gh[opsur]_ | github_pat_ | glpat- | sk- | xox[abpr]- | hvs\. )
      [\w-]{20,}
    """,
    re.VERBOSE | re.ASCII,
)


def arguments_of(request: Request[Any]) -> dict[str, Any]:
    """Those that were given, but for the machine and the command, which have their own fields."""
    kept: dict[str, Any] = {}
    for name in sorted(request.model_fields_set - {"machine", "command", "tool"}):
        value = getattr(request, name)
        if name in _TEXTS_KEPT or isinstance(value, bool | int | float | None):
            kept[name] = value
        else:
            kept[f"{name}_length"] = len(value)
        if name == "env":
            kept["env_names"] = [each[:_MAX_ENV_NAME_CHARS] for each in list(value)[:MAX_ENV_NAMES]]
    return kept


def redacted(fields: dict[str, Any], mask: Mask | None) -> dict[str, Any]:
    """Blocks. `mask` has the secrets that the machine has been given."""
    kept = {name: value for name, value in fields.items() if value is not None}
    for name in _TYPED & kept.keys():
        kept[name] = _TYPED_KEYS.sub(
            lambda m: (m["header"] or m["user"] or "") + REDACTED, kept[name]
        )
    if mask is not None:
        kept |= {name: mask.texts(kept[name]) for name in _FREE_TEXT & kept.keys()}
    return kept
